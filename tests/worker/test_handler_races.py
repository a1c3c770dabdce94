"""Handlers that meet an ending, an operator, a lost worker or other code at an awkward moment."""

from datetime import timedelta
from typing import Annotated

import pytest
import sqlalchemy as sa

from orchestrator import Event, Flow, Redacted, Retry, Signal, on, step
from orchestrator.client import actions, bulk_actions
from orchestrator.errors import InvalidTransition, StaleSignal
from orchestrator.machine.inputs import Lost
from orchestrator.runtime import delivery
from orchestrator.runtime.current import outside_steps
from orchestrator.worker import bookkeeping
from orchestrator.worker.attempt import ProcessDeath
from orchestrator_stores.runs import checkpoints
from tests.worker.test_handlers import DAY, PAID, Hearing


@pytest.fixture
def deploy(flows):
    def replace(*classes):
        flows.engine.registry.flows.clear()
        for flow in classes:
            flows.register(flow)

    return replace


def test_a_handler_that_gives_up_does_not_change_a_steps_ending(h, flows):
    @flows.register
    class Last(Flow):
        @step
        def work(self, ctx):
            with outside_steps():
                flows.signal(ctx.run_id, "poke")
            return ctx.fail("Declined.")

        @on("poke", retry=Retry(max_retries=0, then="cancel"))
        def poke(self, ctx):
            raise ValueError

    run = h.speedrun(flows.start(Last()).id)
    assert (run.status, run.reason) == ("failed", "Declined.")


@pytest.fixture
def untold_parent(h, flows, monkeypatch):
    """A run that waits for a child whose failure has not been delivered."""

    @flows.register
    class Child(Flow):
        @step
        def work(self, ctx):
            return ctx.fail("Declined.")

    @flows.register
    class Parent(Hearing):
        @step
        def fan(self, ctx):
            return ctx.spawn([Child()])

        @step(wait_for="go")
        def after(self, ctx):
            pass

    run = flows.start(Parent())
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *arguments, **options: None)
        patch.setattr(delivery, "catch_up", lambda *arguments: 0)
        h.drain()
    assert flows.get(run.id).status == "waiting"
    return run


def test_a_handlers_signal_behind_a_childs_undelivered_failure_is_handled(h, flows, untold_parent):
    assert flows.signal(untold_parent.id, "do", ["note"])
    run = h.speedrun(untold_parent.id)
    assert (run.status, run.state["notes"]) == ("failed", ["note"])


def test_a_later_steps_signal_behind_a_childs_undelivered_failure_is_refused(flows, untold_parent):
    with pytest.raises(StaleSignal, match="moved on just before"):
        flows.signal(untold_parent.id, "go")
    assert flows.get(untold_parent.id).status == "failed"


def test_a_restart_after_a_handlers_failure_does_not_repeat_a_completed_step(h, flows, calls):
    @flows.register
    class Last(Hearing):
        @step
        def work(self, ctx):
            calls.append("work")
            if len(calls) == 1:
                with outside_steps():
                    flows.signal(ctx.run_id, "do", ["fail"])
            return ctx.finish("charged")

    run = h.speedrun(flows.start(Last()).id)
    assert run.status == "failed"
    assert (h.speedrun(flows.restart(run.id).id).result, calls) == ("charged", ["work"])


@pytest.mark.parametrize("writes", [False, True])
def test_what_is_committed_during_the_last_step_is_handled_though_nobody_delivered_it(each, flows, monkeypatch, writes):
    @flows.register
    class Last(Flow):
        @step
        def work(self, ctx):
            with outside_steps(), monkeypatch.context() as patch:
                patch.setattr(delivery, "broadcast", lambda *args, **options: None)
                flows.publish("waived")
            if writes:
                ctx.session.execute(sa.select(1))

        @on(Event("waived"))
        def waived(self, ctx):
            return ctx.finish("waived")

    assert each.speedrun(flows.start(Last()).id).result == "waived"


def test_a_run_that_is_replaced_before_it_begins_runs_no_handler(h, flows, monkeypatch):
    @flows.register
    class Sleeper(Hearing):
        @step(delay=DAY)
        def work(self, ctx): ...

    flows.start(Sleeper(), key=1)
    second = flows.start(Sleeper(), key=1, on_duplicate="replace")
    flows.signal(second.id, "do", ["note"], dedupe=1)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *args, **options: None)
        flows.start(Sleeper(), key=1, on_duplicate="replace")
    h.drain()
    assert (flows.get(second.id).status, flows.get(second.id).state["notes"]) == ("cancelled", [])
    with pytest.raises(StaleSignal):
        flows.ask(second.id, "do", ["note"], dedupe=1)


def test_a_run_that_is_resumed_at_a_step_after_a_handlers_finish_listens_again(h, flows, calls):
    @flows.register
    class Bill(Hearing):
        invoice: int = 7

        @step(wait_for="go")
        def wait(self, ctx): ...

        @wait.on_exit
        def left(self, ctx):
            calls.append("left")
            return ctx.pause() if len(calls) == 1 else None

        @step(delay=DAY)
        def charge(self, ctx):
            calls.append("charge")

        @on(PAID)
        def paid(self, ctx):
            return ctx.finish("paid")

    run = flows.start(Bill())
    h.drain()
    flows.signal(run.id, "do", ["finish"])
    h.drain()
    flows.resume(run.id, step="charge")
    assert flows.ask(run.id, "do", ["note"]) == ["finish", "note"]
    flows.publish(PAID, key=7)
    assert h.speedrun(run.id).result == "paid" and "charge" not in calls


def test_a_message_does_not_hide_the_crash_of_an_at_most_once_reminder(h, flows, calls):
    @flows.register
    class Once(Hearing):
        @step(wait_for="go", recovery="pause")
        def wait(self, ctx): ...

        @wait.after(10)
        def remind(self, ctx):
            calls.append("remind")

    run = flows.start(Once())
    h.drain()
    h.crash_next_step()
    h.advance(10)
    flows.signal(run.id, "do", ["note"])
    h.advance(60)
    assert calls == ["remind"] and "runs at most once" in flows.get(run.id).reason


@pytest.mark.parametrize("signal_first", [True, False])
@pytest.mark.parametrize("held_back_by", ["nothing", "a worker without the code", "a clock that lags"])
def test_a_handler_does_not_bring_back_a_skipped_reminder(h, flows, calls, deploy, held_back_by, signal_first):
    class Once(Hearing):
        @step(wait_for="go", recovery="pause")
        def wait(self, ctx): ...

        @wait.after(10)
        def remind(self, ctx):
            calls.append("remind")
            raise ConnectionError

    deploy(Once)
    run = flows.start(Once())
    h.advance(10)
    if signal_first:
        flows.signal(run.id, "do", ["note"])
    flows.skip(run.id)
    if held_back_by == "a worker without the code":
        deploy()
        h.drain()
        deploy(Once)
    with pytest.MonkeyPatch.context() as patch:
        if held_back_by == "a clock that lags":
            patch.setattr(flows.engine.database, "clock", lambda: h.now - timedelta(milliseconds=1))
        flows.signal(run.id, "do", ["note"])
    h.advance(60)

    after = flows.get(run.id)
    assert (calls, after.status) == (["remind"], "waiting")
    assert after.state["notes"] == ["note"] * (1 + signal_first)


def test_a_wake_that_meets_a_running_handler_is_for_the_step(h, flows):
    @flows.register
    class Sleeper(Flow):
        @step(delay=DAY)
        def work(self, ctx): ...

        @on("poke")
        def poke(self, ctx):
            with outside_steps():
                flows.wake(ctx.run_id)

    run = flows.start(Sleeper())
    flows.signal(run.id, "poke")
    h.drain()
    assert flows.get(run.id).status == "finished"


@pytest.fixture
def flaky(flows, calls):
    @flows.register
    class Flaky(Hearing):
        @step(delay=DAY)
        def work(self, ctx): ...

        @on("poke", retry=Retry(delay=5))
        def poke(self, ctx):
            if ctx.attempt == 1:
                raise ValueError

    return flows.start(Flaky())


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
def test_a_deferred_skip_of_a_failing_handler_never_skips_the_step(each, flows, flaky, callers_session):
    flows.signal(flaky.id, "poke")
    each.drain()
    flows.skip(flaky.id, session=callers_session)
    each.advance(10)
    flows.signal(flaky.id, "do", ["note"])
    callers_session.commit()
    each.drain()
    assert (flows.get(flaky.id).status, flows.get(flaky.id).due_at) == ("ready", flaky.due_at)


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
def test_a_deferred_skip_of_the_step_passes_a_healthy_handler(each, flows, flaky, callers_session):
    flows.skip(flaky.id, session=callers_session)
    flows.signal(flaky.id, "do", ["note"])
    callers_session.commit()
    each.drain()
    assert flows.get(flaky.id).result == {"notes": ["note"]}


def test_a_skip_that_was_chosen_for_the_step_never_drops_a_message(h, flows, flaky):
    flows.signal(flaky.id, "poke")
    (target,) = bulk_actions.select(flows.engine, "skip", {"step": "work"})
    h.drain()
    with pytest.raises(InvalidTransition, match="has moved on"):
        actions.perform(flows.engine, actions.Skip(), target)


@pytest.fixture
def failing_reminders(flows):
    @flows.register
    class Nagging(Flow):
        @step(wait_for="go", retry=Retry(delay=5, max_retries=1))
        def wait(self, ctx): ...

        @wait.after(10)
        def first(self, ctx):
            if ctx.attempt == 1:
                raise ConnectionError

        @wait.after(20)
        def second(self, ctx):
            raise ConnectionError

    return flows.start(Nagging())


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
@pytest.mark.parametrize(("meanwhile", "status", "outcome"), [(0, "waiting", "skipped"), (60, "paused", "refused")])
def test_a_deferred_skip_of_a_reminder_never_skips_a_later_one(
    each, flows, failing_reminders, callers_session, meanwhile, status, outcome
):
    each.advance(10)
    flows.skip(failing_reminders.id, session=callers_session)
    each.advance(meanwhile)
    callers_session.commit()
    each.drain()
    assert flows.get(failing_reminders.id).status == status
    assert [entry.outcome for entry in flows.history(failing_reminders.id) if entry.kind == "operator"] == [outcome]


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
@pytest.mark.parametrize("before", [["pause"], ["wake"], ["wake", "pause"]], ids="-".join)
@pytest.mark.parametrize(("hook", "status"), [("after", "waiting"), ("handler", "ready")])
def test_a_deferred_skip_is_not_refused_for_the_actions_of_its_own_transaction(
    each, flows, request, callers_session, hook, status, before
):
    if hook == "after":
        run = request.getfixturevalue("failing_reminders")
        each.advance(10)
    else:
        run = request.getfixturevalue("flaky")
        flows.signal(run.id, "poke")
        each.drain()
    for action in [*before, "skip"]:
        getattr(flows, action)(run.id, session=callers_session)
    callers_session.commit()
    each.drain()
    actions_taken = [(entry.outcome, entry.hook) for entry in flows.history(run.id) if entry.kind == "operator"]
    assert actions_taken[len(before) :] == [("skipped", hook)]
    assert flows.get(run.id).status == status


def test_a_skip_that_was_chosen_for_a_reminder_never_skips_a_later_one(h, flows, failing_reminders):
    h.advance(10)
    (target,) = bulk_actions.select(flows.engine, "skip", {"status": ["ready", "paused"]})
    h.advance(60)
    with pytest.raises(InvalidTransition, match="has run again"):
        actions.perform(flows.engine, actions.Skip(), target)


def test_a_handlers_error_names_its_signal_in_the_history(h, flows, flaky):
    flows.signal(flaky.id, "poke")
    h.drain()
    assert [entry.detail for entry in flows.history(flaky.id) if entry.outcome == "error"] == ["poke"]


def test_a_bulk_wake_chooses_only_runs_that_time_holds_back(h, flows, flaky):
    @flows.register
    class Prompt(Flow):
        @step
        def work(self, ctx): ...

    flows.start(Prompt())
    flows.signal(flaky.id, "do", ["note"])
    assert [target.run_id for target in bulk_actions.select(flows.engine, "wake", {"step": "work"})] == [flaky.id]


class Old(Flow, name="Bill"):
    invoice: int = 7

    @step(delay=DAY, timeout=1)
    def charge(self, ctx):
        return ctx.finish("charged")


class New(Old, name="Bill"):
    @on(PAID, Event("waived"))
    def paid(self, ctx):
        return ctx.finish("paid")


def test_an_older_worker_begins_no_step_after_an_undelivered_event(h, flows, deploy, monkeypatch):
    deploy(New)
    run = flows.start(New())
    h.advance(DAY.total_seconds() - 1)
    h.jump(1)
    monkeypatch.setattr(delivery, "broadcast", lambda *args, **options: None)
    flows.publish(PAID, key=7)
    monkeypatch.undo()
    deploy(Old)
    h.deliver(h.messages[0])
    deploy(New)
    assert h.speedrun(run.id).result == "paid"


def test_a_handler_that_is_woken_without_the_code_does_not_get_the_steps_timeout(h, flows, deploy):
    class Slow(Old, name="Bill"):
        @on(Event("waived"))
        def waived(self, ctx):
            h.jump(2)
            return ctx.finish("waived")

    deploy(Slow)
    run = flows.start(Slow())
    h.drain()
    deploy()
    flows.publish("waived")
    deploy(Slow)
    h.drain()
    assert flows.get(run.id).result == "waived"


@pytest.mark.parametrize("has_code", [True, False])
def test_a_run_with_a_message_can_be_resumed_past_a_step_that_is_gone(h, flows, deploy, has_code):
    class Before(Hearing, name="Moved"):
        @step(wait_for="go")
        def gone(self, ctx): ...

        @step
        def kept(self, ctx): ...

    class After(Hearing, name="Moved"):
        @step
        def kept(self, ctx): ...

    deploy(Before)
    run = flows.start(Before())
    h.drain()
    if has_code:
        flows.signal(run.id, "do", ["note"])
    deploy(After)
    if not has_code:
        flows.signal(run.id, "do", ["note"])
    h.advance(DAY)
    assert "has no step 'gone'" in flows.get(run.id).reason
    flows.resume(run.id, step="kept")
    assert h.speedrun(run.id).result == {"notes": ["note"]}


def test_a_key_is_not_read_once_the_run_is_ending(h, flows):
    @flows.register
    class Tidy(Flow):
        order: dict = {"invoice": 7}

        @step
        def work(self, ctx): ...

        @on(Event("paid", key=lambda flow: flow.order["invoice"]))
        def paid(self, ctx): ...

        def finalize(self, ctx):
            self.order = {}

    assert h.speedrun(flows.start(Tidy()).id).status == "finished"


@pytest.mark.parametrize("model", [Annotated[str, Redacted], list[Annotated[str, Redacted]]])
def test_a_payload_that_is_redacted_as_a_whole_is_masked(h, flows, model):
    @flows.register
    class Door(Flow):
        @step(delay=DAY)
        def work(self, ctx): ...

        @on(Signal("pin", model))
        def pin(self, ctx):
            raise ValueError(f"Wrong: {ctx.signal.payload}")

    run = flows.start(Door())
    flows.signal(run.id, "pin", "sesame" if model == Annotated[str, Redacted] else ["sesame"])
    h.drain()
    shown = repr([flows.history(run.id), flows.get(run.id), h.errors])
    assert "Wrong" in shown and "sesame" not in shown


@pytest.mark.parametrize("then", ["skip", "fail", "cancel"])
@pytest.mark.parametrize("hangs_in", ["FIND_MESSAGE", "CONTINUE", "ACQUIRE_KEY"])
def test_a_steps_retry_does_not_judge_a_timeout_in_which_no_code_ran(h, flows, calls, monkeypatch, hangs_in, then):
    @flows.register
    class Strict(Flow):
        @step(timeout=1, retry=Retry(max_retries=0, then=then))
        def work(self, ctx):
            calls.append("work")
            with outside_steps():
                flows.signal(ctx.run_id, "a")
                flows.signal(ctx.run_id, "b")
            return ctx.finish("done")

        @on("a", "b")
        def hear(self, ctx):
            calls.append(ctx.signal.name)

    perform, hung = bookkeeping.perform, []

    def hang_once(action, database, run, definition):
        if action.name == hangs_in and not hung:
            hung.append(action)
            with database.transaction() as connection:
                late = Lost("timeout", "it ran past its timeout of 1 s")
                taken = delivery.move(flows.engine, connection, checkpoints.lock(connection, run.id), late)
            delivery.dispatch(flows.engine, taken)
            raise ProcessDeath
        return perform(action, database, run, definition)

    monkeypatch.setattr(bookkeeping, "perform", hang_once)
    run = h.speedrun(flows.start(Strict(), key="one", debounce=1).id)
    assert hung
    assert (run.status, run.result, calls) == ("finished", "done", ["work", "a", "b"])


@pytest.mark.parametrize("then", ["skip", "resume"])
def test_a_skipped_message_stays_skipped_when_the_step_is_left_too(h, flows, calls, then):
    @flows.register
    class Refunds(Flow):
        @step(delay=DAY)
        def one(self, ctx): ...

        @step(delay=DAY)
        def two(self, ctx): ...

        @on("refund", retry=Retry(max_retries=0))
        def refund(self, ctx):
            calls.append(ctx.signal.payload)
            if len(calls) == 1:
                raise ValueError

    run = flows.start(Refunds())
    flows.signal(run.id, "refund", "skipped")
    flows.signal(run.id, "refund", "next")
    h.drain()
    flows.skip(run.id)
    if then == "skip":
        flows.skip(run.id)
    else:
        flows.pause(run.id)
        flows.resume(run.id, "two")
    h.drain()
    assert (flows.get(run.id).step, calls) == ("two", ["skipped", "next"])


@pytest.mark.parametrize("operator_skips", [False, True])
def test_a_failure_to_read_the_keys_again_is_no_failure_of_a_handler(h, flows, calls, operator_skips):
    errors = []

    @flows.register
    class Meter(Flow):
        number: int = 0

        def cancel_if(self, ctx):
            if errors:
                raise errors.pop()

        @step(delay=DAY, retry=Retry(delay=5))
        def one(self, ctx): ...

        @on(Event("read", key=lambda flow: flow.number), retry=Retry(max_retries=1, delay=1, then="skip"))
        def read(self, ctx):
            calls.append(ctx.attempt)
            if len(calls) == 1:
                raise ValueError

    run = flows.start(Meter())
    h.drain()
    errors.append(ValueError())
    flows.patch(run.id, {"number": 0})
    h.drain()
    assert not errors
    flows.publish("read", key=0)
    if operator_skips:
        flows.skip(run.id)
    h.advance(100)
    assert calls == [1, 2]
