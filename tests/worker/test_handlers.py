"""`@on` handlers, `ctx.reply`, `Rejected` and `flows.ask`."""

from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import BaseModel

from orchestrator import Event, Flow, Limit, Redacted, Rejected, Retry, Signal, on, step
from orchestrator.errors import DefinitionError, InvalidInput, StaleSignal, StateError, UnknownSignal
from orchestrator.maintenance import deployed_events
from orchestrator.runtime import delivery
from orchestrator.runtime.current import outside_steps


class Card(BaseModel):
    token: Annotated[str, Redacted]
    expired: bool = False


PAID = Event("paid", key=lambda flow: flow.invoice)
CARD = Signal("card", Card)
DAY = timedelta(days=1)


class Hearing(Flow):
    """Its handlers do what the payload of "do" says."""

    notes: list[str] = []

    @on("do", retry=Retry(max_retries=1, delay=5))
    def do(self, ctx):
        verb, *arguments = ctx.signal.payload
        self.notes.append(verb)
        ctx.reply(self.notes)
        if verb == "raise":
            raise ValueError("no")
        if verb == "reject":
            raise Rejected("Not this one.")
        if verb != "note":
            return getattr(ctx, verb)(*arguments)


@pytest.fixture
def dunning(flows, calls):
    @flows.register
    class Dunning(Flow):
        invoice: int | None = 7
        token: Annotated[str, Redacted] = "first"

        @step(delay=3 * DAY)
        def charge(self, ctx):
            calls.append(self.token)

        @on(PAID)
        def paid(self, ctx):
            return ctx.finish("paid")

        @on(CARD)
        def change_card(self, ctx):
            card = ctx.received(CARD)
            self.token = card.token
            if card.expired:
                raise Rejected(f"{card.token} has expired.")
            ctx.reply({"key": ctx.idempotency_key})

    return Dunning


def test_a_handler_changes_the_state_and_the_delay_goes_on(each, flows, dunning, calls):
    run = flows.start(dunning())
    each.advance(DAY)
    first, second = (flows.ask(run.id, CARD, Card(token=token)) for token in ("second", "third"))
    assert first["key"] != second["key"]
    now = flows.get(run.id)
    assert (now.status, now.step, now.visit, now.due_at) == ("ready", "charge", 1, run.due_at)
    each.advance(2 * DAY - timedelta(seconds=1))
    assert calls == []
    each.advance(1)
    assert calls == ["third"]


def test_an_event_ends_the_run_in_its_delay(each, flows, dunning, calls, rows):
    run, other = flows.start(dunning()), flows.start(dunning(invoice=8))
    flows.publish(PAID, key=7)
    each.drain()
    assert (flows.get(run.id).result, flows.get(other.id).status) == ("paid", "ready")
    each.advance(4 * DAY)
    assert calls == ["first"] and rows("subscriptions") == 0


def test_an_event_from_before_the_start_is_heard(h, flows, dunning):
    flows.publish("paid", key=7)
    run = flows.start(dunning())
    h.drain()
    assert flows.get(run.id).result == "paid"


def test_no_step_begins_after_an_event_whose_publisher_died_before_routing_it(each, flows, dunning, calls, monkeypatch):
    run = flows.start(dunning())
    each.advance(3 * DAY - timedelta(seconds=1))
    each.jump(1)
    monkeypatch.setattr(delivery, "broadcast", lambda *args, **options: None)
    flows.publish("paid", key=7)
    each.deliver(each.messages[0])
    each.drain()
    assert (flows.get(run.id).result, calls) == ("paid", [])


def test_rejected_discards_the_changes_and_is_raised_in_the_asker(each, flows, dunning, outcomes):
    run = flows.start(dunning())
    for _ in range(2):
        with pytest.raises(Rejected, match=r"^\[redacted\] has expired"):
            flows.ask(run.id, "card", {"token": "tok_old", "expired": True}, dedupe="form-1")
    assert (flows.get(run.id).state["token"], flows.get(run.id).due_at) == ("first", run.due_at)
    assert outcomes(run) == ["charge.handler rejected"] and not each.errors
    assert "tok_old" not in repr(flows.history(run.id))


def test_asking_again_gives_the_same_reply_even_after_the_end(h, flows, dunning, outcomes):
    run = flows.start(dunning())
    reply = flows.ask(run.id, "card", {"token": "new"}, dedupe=1)
    h.advance(4 * DAY)
    assert flows.ask(run.id, "card", {"token": "other"}, dedupe=1) == reply
    assert outcomes(run) == ["charge.handler done", "charge done"]
    with pytest.raises(StaleSignal):
        flows.ask(run.id, "card", {"token": "late"})


def test_wrong_messages_are_refused_at_the_call(h, flows, dunning):
    run = flows.start(dunning())
    with pytest.raises(StateError, match="token"):
        flows.ask(run.id, "card", {})
    with pytest.raises(UnknownSignal, match="use publish"):
        flows.signal(run.id, "paid")
    with pytest.raises(InvalidInput, match="use publish"):
        flows.signal(run.id, PAID)
    with pytest.raises(InvalidInput, match="without key"):
        flows.publish(PAID)


def test_a_step_replies_and_rejects_and_keeps_its_deadline(h, flows):
    @flows.register
    class Review(Flow):
        seen: int = 0

        @step(wait_for="verdict", deadline=DAY)
        def review(self, ctx):
            self.seen += 1
            if ctx.signal.payload != "yes":
                raise Rejected("Say yes.")
            ctx.reply(self.seen)

    run = flows.start(Review())
    h.drain()
    deadline = flows.get(run.id).deadline_at
    for _ in range(3):
        with pytest.raises(Rejected, match="Say yes"):
            flows.ask(run.id, "verdict", "no")
    assert (flows.get(run.id).status, flows.get(run.id).deadline_at) == ("waiting", deadline)
    flows.signal(run.id, "verdict", "yes")
    with pytest.raises(StaleSignal, match="before it took"):
        flows.ask(run.id, "verdict", "yes")
    assert flows.get(run.id).state == {"seen": 1}


@pytest.fixture(params=["delay", "retry", "stay", "signal", "children", "line"])
def resting(request, h, flows, calls):
    """A run at rest in the step `here`, in each way that it can be."""
    kind = request.param

    @flows.register
    class Child(Flow):
        @step(delay=100)
        def sleep(self, ctx): ...

    options = {
        "delay": {"delay": 100},
        "retry": {"retry": Retry(delay=100)},
        "signal": {"wait_for": "go", "deadline": 100, "on_deadline": "after"},
        "line": {"limit": Limit(rate="1/100s")},
    }

    @flows.register
    class Resting(Hearing):
        @step(**options.get(kind, {}))
        def here(self, ctx):
            if kind == "retry" and ctx.attempt == 1:
                raise ValueError
            if kind == "stay" and ctx.step_no == 0:
                ctx.step_no = 1
                return ctx.stay(100)
            if kind == "children":
                return ctx.spawn([Child()])

        @here.on_exit
        def left(self, ctx):
            calls.append(ctx.run_id)

        @step(branch=False)
        def after(self, ctx):
            self.notes.append("after")

        @step(branch=True)
        def aside(self, ctx):
            return ctx.finish("aside")

    if kind == "line":
        flows.start(Resting())
    run = flows.start(Resting())
    h.advance(10)
    return flows.get(run.id)


def test_returning_nothing_leaves_the_run_where_it_was(h, flows, resting):
    assert flows.ask(resting.id, "do", ["note"]) == ["note"]
    h.drain()
    kept = ("status", "step", "visit", "attempt", "due_at", "deadline_at", "reason", "error_type", "waiting_for")
    now = flows.get(resting.id)
    assert [getattr(now, name) for name in kept] == [getattr(resting, name) for name in kept]
    h.advance(89)
    assert flows.get(resting.id).step == "here"
    h.advance(1)
    assert flows.get(resting.id).result == {"notes": ["note", "after"]}


@pytest.mark.parametrize(
    ("order", "status", "result"),
    [
        (["goto", "aside"], "finished", "aside"),
        (["finish", 1], "finished", 1),
        (["fail"], "failed", None),
        (["cancel"], "cancelled", None),
    ],
)
def test_a_result_leaves_the_step_as_an_operator_would(h, flows, resting, calls, order, status, result, request):
    flows.signal(resting.id, "do", order)
    h.drain()
    assert (flows.get(resting.id).status, flows.get(resting.id).result) == (status, result)
    assert all(child.status == "cancelled" for child in flows.runs(parent=resting.id))
    was_entered = request.node.callspec.params["resting"] not in ("delay", "line")
    assert (resting.id in calls) == was_entered


def test_a_handler_pauses_the_run_with_its_times(h, flows, resting):
    flows.ask(resting.id, "do", ["pause", "Hold on."])
    assert (flows.get(resting.id).status, flows.get(resting.id).reason) == ("paused", "Hold on.")
    flows.signal(resting.id, "do", ["note"])
    h.advance(10)
    assert flows.get(resting.id).state["notes"] == ["pause"]
    flows.resume(resting.id)
    h.advance(79)
    assert (flows.get(resting.id).step, flows.get(resting.id).state["notes"]) == ("here", ["pause", "note"])
    h.advance(102)
    assert flows.get(resting.id).status == "finished"


@pytest.fixture
def sleeper(flows, calls):
    @flows.register
    class Sleeper(Hearing):
        @step(delay=3)
        def work(self, ctx):
            self.notes.append("work")

        @on("a", "b", Event("c"), timeout=7)
        def letters(self, ctx):
            calls.append(ctx.idempotency_key)
            self.notes.append(f"{ctx.signal.name}{ctx.signal.payload}")

    return Sleeper


def test_handlers_run_in_order_of_arrival_and_before_what_is_due(each, flows, sleeper):
    run = flows.start(sleeper())
    flows.pause(run.id)
    each.advance(10)
    for number, name in enumerate("bacab"):
        flows.publish(name, number) if name == "c" else flows.signal(run.id, name, number)
    flows.resume(run.id)
    each.drain()
    assert flows.get(run.id).result["notes"] == ["b0", "a1", "c2", "a3", "b4", "work"]


def test_a_handler_has_its_own_label_and_timeout(h, flows, sleeper):
    flows.signal(flows.start(sleeper()).id, "a")
    assert (h.messages[0].label, h.messages[0].timeout) == ("Sleeper.letters", 7)


def test_a_crashed_handler_runs_again_with_the_same_key(h, flows, sleeper, calls):
    run = flows.start(sleeper())
    flows.signal(run.id, "a", 1)
    h.crash_next_step()
    h.advance(60)
    assert len(calls) == 2 and calls[0] == calls[1]
    assert flows.get(run.id).result["notes"] == ["a1", "work"]


def test_a_failing_handler_holds_the_step_back_until_it_is_skipped(h, flows, sleeper, outcomes):
    run = flows.start(sleeper())
    flows.signal(run.id, "do", ["raise"], dedupe=1)
    flows.signal(run.id, "a", 1)
    h.advance(60)
    assert flows.get(run.id).reason.startswith("The handler of 'do' raised ValueError")
    assert outcomes(run) == ["work.handler error"] * 2
    flows.skip(run.id)
    with pytest.raises(Rejected, match="was skipped"):
        flows.ask(run.id, "do", ["raise"], dedupe=1)
    h.drain()
    assert flows.get(run.id).result["notes"] == ["a1", "work"]


def test_a_skip_that_meets_a_healthy_handler_is_for_the_step(h, flows, sleeper):
    run = flows.start(sleeper())
    flows.signal(run.id, "a", 1)
    flows.skip(run.id)
    h.drain()
    assert flows.get(run.id).result["notes"] == ["a1"]


def test_a_cancel_and_a_handlers_ending_leave_later_messages_unused(h, flows, sleeper):
    cancelled, finished = flows.start(sleeper()), flows.start(sleeper())
    flows.signal(finished.id, "do", ["finish", "first"])
    for run in (cancelled, finished):
        flows.signal(run.id, "do", ["fail"], dedupe=1)
    flows.cancel(cancelled.id)
    h.drain()
    assert (flows.get(cancelled.id).status, flows.get(finished.id).result) == ("cancelled", "first")
    for run in (cancelled, finished):
        with pytest.raises(StaleSignal):
            flows.ask(run.id, "do", ["fail"], dedupe=1)


@pytest.mark.parametrize("result", [["done"], ["goto", "work"], ["pause", "why"], ["finish"]])
def test_a_cancel_during_a_handler_leaves_later_messages_unused(h, flows, calls, result):
    @flows.register
    class Interrupted(Flow):
        @step(delay=DAY)
        def work(self, ctx): ...

        @on("do")
        def do(self, ctx):
            calls.append(ctx.signal.payload)
            verb, *arguments = ctx.signal.payload
            if len(calls) == 1:
                with outside_steps():
                    flows.cancel(ctx.run_id)
            return getattr(ctx, verb)(*arguments)

    run = flows.start(Interrupted())
    flows.signal(run.id, "do", result)
    flows.signal(run.id, "do", ["done"])
    h.drain()
    assert (flows.get(run.id).status, calls) == ("cancelled", [result])


@pytest.mark.parametrize(("ending", "status"), [("done", "cancelled"), ("fail", "failed")])
def test_what_comes_during_the_last_step_is_handled_before_the_end(h, flows, ending, status):
    @flows.register
    class Last(Hearing):
        @step
        def work(self, ctx):
            with outside_steps():
                flows.signal(ctx.run_id, "do", ["cancel"])
            return getattr(ctx, ending)()

    run = flows.start(Last())
    h.drain()
    assert (flows.get(run.id).status, flows.get(run.id).state["notes"]) == (status, ["cancel"])


def test_a_handler_does_not_carry_a_run_past_the_crash_of_an_at_most_once_step(h, flows):
    @flows.register
    class Once(Hearing):
        @step(recovery="pause")
        def pay(self, ctx): ...

    run = flows.start(Once())
    h.crash_next_step()
    h.drain()
    flows.signal(run.id, "do", ["finish"])
    h.advance(60)
    assert "runs at most once" in flows.get(run.id).reason


def test_the_key_of_a_handlers_event_follows_the_state(each, flows):
    @flows.register
    class Later(Flow):
        invoice: int | None = None

        @step
        def issue(self, ctx):
            self.invoice = 7

        @step(wait_for=Event("sent"))
        def send(self, ctx): ...

        @step(delay=DAY)
        def remind(self, ctx): ...

        @on(PAID)
        def paid(self, ctx):
            return ctx.finish(self.invoice)

    early, patched, plain = (flows.start(Later()) for _ in range(3))
    each.drain()
    flows.patch(patched.id, {"invoice": 8})
    flows.publish("sent")
    each.drain()
    flows.publish("paid", key=8)
    each.drain()
    assert [flows.get(run.id).result for run in (early, patched, plain)] == [None, 8, None]
    flows.publish("paid", key=7)
    each.drain()
    assert [flows.get(run.id).result for run in (early, plain)] == [7, 7]


def test_a_key_that_raises_is_refused_at_the_start(h, flows):
    @flows.register
    class Broken(Flow):
        @step
        def work(self, ctx): ...

        @on(PAID)
        def paid(self, ctx): ...

    with pytest.raises(InvalidInput, match=r"key of 'paid' in Broken\.paid raised AttributeError"):
        flows.start(Broken())


def test_a_deploy_gives_sleeping_runs_its_handlers_and_an_older_worker_leaves_them_alone(h, flows, calls):
    class Old(Flow, name="Bill"):
        invoice: int = 7

        @step(delay=DAY)
        def charge(self, ctx):
            calls.append("charge")

    class New(Old, name="Bill"):
        @on(PAID)
        def paid(self, ctx):
            return ctx.finish("paid")

    def deploy(flow):
        flows.engine.registry.flows.clear()
        flows.register(flow)

    deploy(Old)
    run = flows.start(Old())
    deploy(New)
    assert deployed_events.wake_outdated(flows.engine) == 1
    h.drain()
    assert deployed_events.wake_outdated(flows.engine) == 0 and flows.get(run.id).due_at == run.due_at
    deploy(Old)
    flows.publish("paid", key=7)
    h.advance(60)
    assert "has no handler for 'paid'" in flows.get(run.id).reason
    deploy(New)
    h.advance(2 * DAY)
    assert (flows.get(run.id).result, calls) == ("paid", [])


def test_misuse_in_a_handler_pauses_the_run(h, flows, sleeper):
    run = flows.start(sleeper())
    with pytest.raises(TimeoutError, match=r"Sleeper\.do cannot return ctx\.stay"):
        flows.ask(run.id, "do", ["stay"])


@pytest.mark.parametrize(("dedupe", "advice"), [(None, "would send a second"), ("a", "would wait for it again")])
def test_an_ask_that_times_out_says_whether_it_can_be_repeated(h, flows, sleeper, dedupe, advice):
    run = flows.pause(flows.start(sleeper()))
    with pytest.raises(TimeoutError, match=advice):
        flows.ask(run, "do", ["stay"], dedupe=dedupe)


def test_register_refuses_a_name_that_is_both_handled_and_waited_for(flows):
    class Both(Hearing):
        @step(wait_for="do")
        def wait(self, ctx): ...

    class Twice(Hearing):
        @step
        def work(self, ctx): ...

        @on("do")
        def other(self, ctx): ...

    with pytest.raises(DefinitionError, match="never both"):
        flows.register(Both)
    with pytest.raises(DefinitionError, match="two handlers for 'do'"):
        flows.register(Twice)
    with pytest.raises(DefinitionError, match="@on takes signal names"):
        on(lambda self, ctx: None)


@pytest.fixture
def meter(flows):
    @flows.register
    class Meter(Flow):
        seen: list[int] = []

        @step(delay=DAY)
        def bill(self, ctx): ...

        @on(Event("used", key=lambda flow: "account"))
        def used(self, ctx):
            self.seen.append(ctx.signal.payload)

    return Meter


@pytest.mark.parametrize("each", ["postgres", "mysql"], indirect=True)
def test_an_event_that_commits_after_later_ones_is_still_handled(each, flows, meter, callers_session):
    run = flows.start(meter())
    flows.publish("used", 0, key="account", session=callers_session)
    for number in (1, 2):
        flows.publish("used", number, key="account")
        each.drain()
    callers_session.commit()
    flows.publish("used", 3, key="account")
    each.drain()
    assert flows.get(run.id).state["seen"] == [1, 2, 0, 3]


def test_many_events_from_before_the_start_are_each_handled_once(each, flows, meter):
    for number in range(45):
        flows.publish("used", number, key="account")
    run = flows.start(meter())
    each.drain()
    assert flows.get(run.id).state["seen"] == list(range(45))
