"""What each result of a step does."""

import asyncio
import pickle
from datetime import timedelta
from decimal import Decimal

import pytest

from orchestrator import Flow, step
from orchestrator.errors import RunCancelled, RunFailed, RunPaused


def two_steps(flows, first, calls):
    @flows.register
    class Pair(Flow):
        n: int = 0

        @step
        def one(self, ctx):
            calls.append((ctx.visit, ctx.attempt, ctx.step_no, ctx.idempotency_key))
            self.n += 1
            return first(self, ctx)

        @step
        def two(self, ctx):
            self.n += 10

    return flows.start(Pair())


@pytest.mark.parametrize(
    ("result", "history"),
    [
        (lambda flow, ctx: None, ["one done", "two done"]),
        (lambda flow, ctx: ctx.done(), ["one done", "two done"]),
        (lambda flow, ctx: ctx.skip(), ["one skipped", "two done"]),
        (lambda flow, ctx: ctx.goto("two"), ["one goto", "two done"]),
        (lambda flow, ctx: ctx.goto(flow.two), ["one goto", "two done"]),
    ],
)
def test_going_on(flows, h, calls, outcomes, result, history):
    run = two_steps(flows, result, calls)
    assert h.drain() == 2
    assert flows.result(run.id) == {"n": 11}
    assert outcomes(run) == history


@pytest.mark.parametrize(("value", "stored"), [(None, None), (0, 0), ({"sum": Decimal("1.10")}, {"sum": "1.10"})])
def test_finish_gives_the_result(flows, h, calls, value, stored):
    run = two_steps(flows, lambda flow, ctx: ctx.finish(value), calls)
    h.drain()
    assert flows.result(run.id) == stored
    assert flows.get(run.id).state == {"n": 1}


@pytest.mark.parametrize(("kind", "error"), [("fail", RunFailed), ("cancel", RunCancelled), ("pause", RunPaused)])
def test_stopping_keeps_the_state_and_the_reason(flows, h, calls, kind, error):
    run = two_steps(flows, lambda flow, ctx: getattr(ctx, kind)("out of stock"), calls)
    h.drain()
    with pytest.raises(error, match="out of stock") as raised:
        flows.result(run.id)
    assert (raised.value.run.step, raised.value.run.state) == ("one", {"n": 1})
    assert pickle.loads(pickle.dumps(raised.value)).run == raised.value.run


def test_resuming_a_pause_runs_the_step_again_with_the_same_key(flows, h, calls):
    run = two_steps(flows, lambda flow, ctx: ctx.pause("check") if flow.n == 1 else None, calls)
    h.drain()
    flows.resume(run.id)
    h.drain()
    assert flows.result(run.id) == {"n": 12}
    assert calls[0][3] == calls[1][3]


def test_stay_ticks_again_in_the_same_visit_with_its_cursor(flows, h, calls):
    def poll(flow, ctx):
        ctx.step_no += 5
        return ctx.stay(60) if ctx.step_no < 15 else None

    began = h.now
    h.speedrun(two_steps(flows, poll, calls).id)
    assert [call[:3] for call in calls] == [(1, 1, 0), (1, 1, 5), (1, 1, 10)]
    assert len({call[3] for call in calls}) == 3
    assert h.now - began == timedelta(minutes=2)


def test_repeat_is_a_new_visit(flows, h, calls):
    def again(flow, ctx):
        ctx.step_no = 7
        return ctx.repeat(30) if flow.n < 2 else None

    h.speedrun(two_steps(flows, again, calls).id)
    assert [call[:3] for call in calls] == [(1, 1, 0), (2, 1, 0)]
    assert calls[0][3] != calls[1][3]


def test_reattempt_keeps_the_key_and_spends_no_retry(flows, h, calls):
    run = h.speedrun(two_steps(flows, lambda flow, ctx: ctx.reattempt(1) if flow.n < 5 else None, calls).id)
    assert run.result == {"n": 15}
    assert [call[1] for call in calls] == [1, 2, 3, 4, 5]
    assert len({call[3] for call in calls}) == 1


def test_polling_that_changes_nothing_adds_no_history(flows, h, calls, outcomes):
    @flows.register
    class Polling(Flow):
        @step
        def poll(self, ctx):
            calls.append(ctx.now)
            return ctx.stay() if len(calls) < 50 else None

    assert outcomes(h.speedrun(flows.start(Polling()).id)) == ["poll stay", "poll done"]
    assert len(calls) == 50


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda flow, ctx: ctx.fail("no") and None, r"Pair.one made ctx.fail() but did not return it"),
        (lambda flow, ctx: ctx.goto("two") and ctx.done(), "Pair.one made ctx.goto() but did not return it"),
        (lambda flow, ctx: False, "Pair.one returned bool"),
        (lambda flow, ctx: ctx.done, "Pair.one returned method"),
        (lambda flow, ctx: {"total": 1}, "Pair.one returned dict"),
        (lambda flow, ctx: ctx.goto("tow"), "Did you mean 'two'"),
        (lambda flow, ctx: ctx.wait(), "wait_for"),
        (lambda flow, ctx: ctx.stay("soon"), "number of seconds"),
        (lambda flow, ctx: ctx.finish(object()), "The result of Pair.one cannot be saved"),
        (lambda flow, ctx: ctx.results, "no earlier step has spawned"),
        (lambda flow, ctx: ctx.undoing, "only a compensate hook"),
    ],
)
def test_a_misused_result_pauses_the_run_without_a_retry(flows, h, calls, result, message):
    run = h.speedrun(two_steps(flows, result, calls).id)
    assert (run.status, run.state, len(calls)) == ("paused", {"n": 0}, 1)
    assert message in run.reason


@pytest.mark.parametrize(("jump", "ending"), [(False, "finished"), (True, "paused")])
def test_a_branch_is_reached_only_by_a_jump_and_must_return_a_result(flows, h, calls, jump, ending):
    @flows.register
    class Branching(Flow):
        @step
        def decide(self, ctx):
            return ctx.goto("aside") if jump else None

        @step(branch=True)
        def aside(self, ctx):
            calls.append("aside")

        @step
        def last(self, ctx):
            calls.append("last")

    assert h.speedrun(flows.start(Branching()).id).status == ending
    assert calls == ["aside" if jump else "last"]


def test_async_steps_work_like_plain_ones(flows, h):
    @flows.register
    class Mixed(Flow):
        n: int = 0

        @step
        async def one(self, ctx):
            await asyncio.sleep(0)
            self.n = 1

        @step
        async def two(self, ctx):
            return ctx.finish(self.n + 1)

    assert h.speedrun(flows.start(Mixed()).id).result == 2


def test_skip_if_sees_the_latest_state(flows, h, outcomes):
    @flows.register
    class Optional(Flow):
        free: bool = False

        @step
        def price(self, ctx):
            self.free = True

        @step(skip_if=lambda flow: flow.free)
        def charge(self, ctx):
            return ctx.fail("charged")

    assert outcomes(h.speedrun(flows.start(Optional()).id)) == ["price done", "charge.skip_if skipped"]


def test_progress_context_and_output_are_readable(flows, h, calls):
    @flows.register
    class Reporting(Flow):
        @step
        def only(self, ctx):
            ctx.progress(3, 10)
            calls.append((flows.get(ctx.run_id).progress, dict(ctx.context)))
            ctx.record({"rows": 3})

    run = h.speedrun(flows.start(Reporting(), context={"tenant": "a"}).id)
    assert calls == [((3, 10), {"tenant": "a"})]
    assert flows.history(run.id)[0].output == {"rows": 3}


def test_an_express_step_is_checkpointed_before_the_next_begins(flows, h, calls, outcomes):
    @flows.register
    class Quick(Flow, express=True):
        @step
        def one(self, ctx): ...

        @step
        def two(self, ctx):
            calls.append(flows.get(ctx.run_id).step)

        @step(queue="other")
        def elsewhere(self, ctx): ...

        @step(queue="other", timeout=60)
        def timed(self, ctx): ...

    run = flows.start(Quick())
    assert h.drain() >= 3
    assert calls == ["two"]
    assert outcomes(run) == ["one done", "two done", "elsewhere done", "timed done"]
    assert len({entry.task_id for entry in flows.history(run.id)}) == 4
