"""The order of hooks, as docs/reference/flows.md gives it."""

from datetime import timedelta

import pytest

from orchestrator import Flow, Retry, step


def hooked(flows, calls, results, guarding=lambda ctx: None, **options):
    """A flow whose step `work` has every hook, and returns `results` in turn."""
    results = iter(results)

    @flows.register
    class Hooked(Flow):
        @step(**options)
        def work(self, ctx):
            calls.append("body")
            return next(results, lambda ctx: None)(ctx)

        @work.guard
        def check(self, ctx):
            calls.append("guard")
            return guarding(ctx)

        @work.on_enter
        def opening(self, ctx):
            calls.append("on_enter")

        @work.on_exit
        def closing(self, ctx):
            calls.append("on_exit")

        @work.on_reset
        def resetting(self, ctx):
            calls.append("on_reset")

        @work.on_resume
        def resuming(self, ctx):
            calls.append("on_resume")

        @work.compensate
        def undo(self, ctx):
            calls.append("compensate")

        @step
        def following(self, ctx):
            calls.append("next")

        def finalize(self, ctx):
            calls.append(f"finalize:{ctx.ending.status}")

    return flows.start(Hooked())


def raises(ctx):
    raise OSError


ENTRY = "guard on_enter guard body"
ONWARD = "on_exit next finalize:finished"


@pytest.mark.parametrize(
    ("result", "then"),
    [
        (lambda ctx: ctx.done(), ONWARD),
        (lambda ctx: ctx.skip(), ONWARD),
        (lambda ctx: ctx.goto("following"), ONWARD),
        (lambda ctx: ctx.spawn([]), ONWARD),
        (lambda ctx: ctx.goto("work"), f"on_exit {ENTRY} {ONWARD}"),
        (lambda ctx: ctx.stay(), f"guard body {ONWARD}"),
        (lambda ctx: ctx.reattempt(), f"guard body {ONWARD}"),
        (raises, f"guard body {ONWARD}"),
        (lambda ctx: ctx.repeat(), f"on_reset {ENTRY} {ONWARD}"),
        (lambda ctx: ctx.pause("why"), ""),
        (lambda ctx: ctx.finish(), "on_exit finalize:finished"),
        (lambda ctx: ctx.fail("why"), "on_exit compensate finalize:failed"),
        (lambda ctx: ctx.cancel("why"), "on_exit compensate finalize:cancelled"),
    ],
)
def test_the_order_after_each_result(flows, h, calls, result, then):
    h.speedrun(hooked(flows, calls, [result]).id)
    assert calls == f"{ENTRY} {then}".split()


def test_the_order_around_a_wait(flows, h, calls):
    run = hooked(flows, calls, [lambda ctx: ctx.wait()], wait_for="go")
    h.drain()
    assert calls == ["guard", "on_enter"]
    for _ in range(2):
        flows.signal(run.id, "go")
        h.drain()
    assert calls == f"{ENTRY} guard body {ONWARD}".split()


def test_the_order_after_a_deadline(flows, h, calls):
    hooked(flows, calls, [], wait_for="go", deadline=60)
    h.advance(60)
    assert calls == ["guard", "on_enter", "on_exit", "compensate", "finalize:failed"]


def test_the_order_after_a_crash(flows, h, calls):
    h.speedrun(hooked(flows, calls, [lambda ctx: h.crash_next_step()]).id)
    assert calls == f"{ENTRY} guard on_resume body {ONWARD}".split()


@pytest.mark.parametrize(
    ("act", "then"),
    [
        (lambda flows, id: flows.resume(id), f"guard body {ONWARD}"),
        (lambda flows, id: flows.resume(id, "following"), ONWARD),
        (lambda flows, id: flows.skip(id), ONWARD),
        (lambda flows, id: flows.cancel(id), "on_exit compensate finalize:cancelled"),
        (lambda flows, id: flows.cancel(id, force=True), ""),
    ],
)
def test_the_order_after_an_operators_action(flows, h, calls, act, then):
    run = h.speedrun(hooked(flows, calls, [lambda ctx: ctx.pause()]).id)
    act(flows, run.id)
    h.drain()
    assert calls == f"{ENTRY} {then}".split()


def test_a_step_that_was_never_entered_runs_no_other_hook(flows, h, calls):
    h.speedrun(hooked(flows, calls, [], guarding=lambda ctx: ctx.skip()).id)
    assert calls == ["guard", "next", "finalize:finished"]


def test_skip_if_comes_before_the_guard(flows, h, calls):
    h.speedrun(hooked(flows, calls, [], skip_if=lambda flow: True).id)
    assert calls == ["next", "finalize:finished"]


def test_a_guard_holds_the_step_back(flows, h, calls):
    opens = h.now + timedelta(seconds=100)
    h.speedrun(hooked(flows, calls, [], guarding=lambda ctx: ctx.stay(50) if ctx.now < opens else None).id)
    assert calls == f"guard guard {ENTRY} {ONWARD}".split()


def test_on_enter_is_checkpointed_before_the_first_tick(flows, h, calls):
    @flows.register
    class Job(Flow):
        job_id: int = 0

        @step
        def poll(self, ctx):
            calls.append(ctx.idempotency_key)
            if ctx.attempt == 1:
                h.crash_next_step()

        @poll.on_enter
        def submit(self, ctx):
            calls.append(ctx.idempotency_key)
            self.job_id += 7

    assert h.speedrun(flows.start(Job()).id).result == {"job_id": 7}
    submit, first, second = calls
    assert submit != first == second


def test_on_resume_can_stand_in_for_the_rerun(flows, h):
    charged = []

    @flows.register
    class Payment(Flow):
        @step
        def charge(self, ctx):
            charged.append(ctx.idempotency_key)

        @charge.on_resume
        def look_first(self, ctx):
            return ctx.done() if ctx.step_key in charged else None

    run = flows.start(Payment())
    h.crash_next_step()
    assert (h.speedrun(run.id).status, len(charged)) == ("finished", 1)


def test_cancel_if_is_checked_at_every_wake(flows, h, calls):
    unsubscribed = []

    @flows.register
    class Series(Flow):
        def cancel_if(self, ctx):
            return "Unsubscribed." if unsubscribed else False

        @step(delay=3600)
        def mail(self, ctx):
            calls.append("mail")
            return ctx.repeat(3600)

    run = flows.start(Series())
    h.advance(7200)
    unsubscribed.append(True)
    run = h.speedrun(run.id)
    assert (run.status, run.reason, calls) == ("cancelled", "Unsubscribed.", ["mail"] * 2)


def test_finalize_is_durable_and_the_run_ends_after_it(flows, h, calls):
    @flows.register
    class Tidy(Flow, retry=Retry(max_retries=0, then="fail")):
        @step
        def work(self, ctx):
            return ctx.fail("declined")

        def finalize(self, ctx):
            calls.append(ctx.ending.reason)
            if len(calls) == 1:
                raise OSError

    run = h.speedrun(flows.start(Tidy()).id)
    assert (run.status, run.step) == ("paused", "finalize")
    flows.resume(run.id)
    h.crash_next_step()
    run = h.speedrun(run.id)
    assert (run.status, run.step, run.reason, calls) == ("failed", "work", "declined", ["declined"] * 3)


def test_listeners_hear_each_commit_and_cannot_harm_the_run(flows, h, calls, caplog):
    @flows.listen
    def broken(event):
        calls.append(event.kind)
        raise SystemExit

    run = h.speedrun(hooked(flows, [], [lambda ctx: ctx.pause()]).id)
    flows.resume(run.id)
    assert h.speedrun(run.id).status == "finished"
    assert [f"{event.kind} {event.step}" for event in h.events] == [
        "run_started work",
        "step_entered work",
        "run_paused work",
        "step_left work",
        "step_entered following",
        "step_left following",
        "step_entered finalize",
        "step_left finalize",
        "run_ended following",
    ]
    assert calls == [event.kind for event in h.events]
    assert "A listener failed" in caplog.text


def test_on_exit_follows_a_body_that_never_reported(flows, h, outcomes):
    @flows.register
    class Holding(Flow):
        @step
        def hold(self, ctx): ...

        @hold.on_exit
        def release(self, ctx): ...

    run = flows.start(Holding())
    h.crash_next_step()
    h.tick()
    flows.cancel(run.id)
    assert h.speedrun(run.id).status == "cancelled"
    assert outcomes(run) == ["hold crashed", "hold.on_exit done"]


def test_a_coroutine_from_skip_if_is_not_taken_for_true(flows, h):
    @flows.register
    class Charging(Flow):
        async def is_free(self):
            return False

        @step(skip_if=lambda flow: flow.is_free())
        def charge(self, ctx): ...

    run = h.speedrun(flows.start(Charging()).id)
    assert (run.status, run.error_type) == ("paused", "StepMisuse")


@pytest.mark.parametrize(
    ("held_by", "then", "expected"),
    [
        ("skip_if", "cancel", ["body", "on_exit"]),
        ("guard", "cancel", ["body", "on_exit"]),
        ("guard", "guard skips", ["body", "on_exit"]),
        ("skip_if is true", "cancel", []),
        ("skip_if is true", "rerun", []),
    ],
)
def test_a_lost_first_attempt_is_owed_its_on_exit(flows, h, calls, held_by, then, expected):
    @flows.register
    class Lock(Flow):
        @step(skip_if=None if held_by == "guard" else lambda flow: held_by == "skip_if is true")
        def work(self, ctx):
            calls.append("body")

        if held_by == "guard":

            @work.guard
            def check(self, ctx):
                return ctx.skip() if calls else None

        @work.on_exit
        def unlock(self, ctx):
            calls.append("on_exit")

    run = flows.start(Lock())
    h.crash_next_step()
    h.tick()
    if then == "cancel":
        flows.cancel(run.id)
    assert h.speedrun(run.id).status.ended
    assert calls == expected
