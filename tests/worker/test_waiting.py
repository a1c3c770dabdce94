"""Delays, signals, events, deadlines and reminders."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from pydantic import BaseModel

from orchestrator import Event, Flow, Signal, step
from orchestrator.errors import InvalidInput, InvalidTransition, RunNotFound, StaleSignal, UnknownSignal
from orchestrator_stores.db.schema import subscriptions

DAY = timedelta(days=1)


class Verdict(BaseModel):
    ok: bool


@pytest.fixture
def approval(flows, calls):
    @flows.register
    class Approval(Flow):
        @step(delay=60)
        def prepare(self, ctx): ...

        @step(wait_for=Signal("verdict", Verdict), deadline=2 * DAY, on_deadline="escalate")
        def review(self, ctx):
            calls.append(("review", ctx.signal.payload))

        @review.after(DAY)
        def remind(self, ctx):
            calls.append(("remind", ctx.now))

        @step(delay=60)
        def between(self, ctx): ...

        @step(wait_for=Signal("verdict", Verdict))
        def second_review(self, ctx):
            return ctx.finish(ctx.signal.payload.ok)

        @step(branch=True)
        def escalate(self, ctx):
            return ctx.finish("escalated")

    return Approval


def signal_log(flows, run):
    return [entry.outcome for entry in flows.history(run.id) if entry.kind == "signal"]


def test_a_waiting_run_holds_no_message(flows, each, approval):
    run = each.speedrun(flows.start(approval()).id)
    assert (run.status, run.step, run.waiting_for) == ("waiting", "review", ["verdict"])
    assert each.messages == []


def test_an_early_signal_is_kept_and_arrives_typed(flows, each, approval, calls):
    run = flows.start(approval())
    flows.signal(run.id, "verdict", {"ok": "true"})
    assert each.speedrun(run.id).step == "second_review"
    assert calls == [("review", Verdict(ok=True))]


def test_a_repeated_dedupe_is_ignored_even_after_the_run_has_ended(flows, each, approval):
    h, run = each, flows.start(approval())
    assert flows.signal(run.id, "verdict", {"ok": True}, dedupe="a") is True
    h.speedrun(run.id)
    assert flows.signal(run.id, "verdict", {"ok": True}, dedupe="a") is False
    assert flows.signal(run.id, "verdict", {"ok": False}, dedupe="A") is True
    assert h.speedrun(run.id).result is False
    assert flows.signal(run.id, "verdict", {"ok": False}, dedupe="A") is False


def test_a_second_click_does_not_approve_the_next_thing(flows, each, approval):
    h, run = each, flows.start(approval())
    h.speedrun(run.id)
    flows.signal(run.id, "verdict", {"ok": True})
    flows.signal(run.id, "verdict", {"ok": True})
    h.drain()
    with pytest.raises(StaleSignal):
        flows.signal(run.id, "verdict", {"ok": True})
    assert h.speedrun(run.id).status == "waiting"
    assert signal_log(flows, run) == ["received", "received", "unused"]


def test_a_signal_for_another_visit_is_stale(flows, h, approval):
    seen = h.speedrun(flows.start(approval()).id)
    flows.signal(seen.id, "verdict", {"ok": True}, visit=seen.visit)
    h.speedrun(seen.id)
    with pytest.raises(StaleSignal, match="second_review"):
        flows.signal(seen.id, "verdict", {"ok": True}, visit=seen.visit)


def test_wrong_signals_are_refused_when_sent(flows, h, approval):
    run = flows.start(approval())
    with pytest.raises(UnknownSignal, match="Did you mean 'verdict'"):
        flows.signal(run.id, "verdikt")
    with pytest.raises(InvalidInput, match="ok: Field required"):
        flows.signal(run.id, "verdict", {})
    with pytest.raises(RunNotFound):
        flows.signal("order-17", "verdict", {"ok": True})
    flows.cancel(run.id)
    with pytest.raises(InvalidTransition, match="cancelled"):
        flows.signal(run.id, "verdict", {"ok": True})
    assert signal_log(flows, run) == []


def test_a_reminder_and_then_the_deadline(flows, h, approval, calls):
    run, entered = h.speedrun(flows.start(approval()).id), h.now
    h.advance(2 * DAY - timedelta(seconds=1))
    assert (calls, flows.get(run.id).status) == ([("remind", entered + DAY)], "waiting")
    h.advance(1)
    assert flows.result(run.id) == "escalated"


def test_a_signal_committed_before_the_deadline_is_processed_wins(flows, h, approval, calls):
    run = h.speedrun(flows.start(approval()).id)
    h.jump(3 * DAY)
    flows.signal(run.id, "verdict", {"ok": True})
    assert h.speedrun(run.id).step == "second_review"
    assert calls == [("review", Verdict(ok=True))]


def test_a_pause_moves_no_deadline_and_keeps_signals(flows, h, approval):
    late, signalled = (h.speedrun(flows.start(approval()).id) for _ in range(2))
    for run in (late, signalled):
        flows.pause(run.id)
    flows.signal(signalled.id, "verdict", {"ok": True})
    h.advance(3 * DAY)
    for run in (late, signalled):
        assert flows.get(run.id).status == "paused"
        flows.resume(run.id)
    h.drain()
    assert (flows.get(late.id).result, flows.get(signalled.id).step) == ("escalated", "between")


def test_a_deadline_covers_polling_and_fails_by_default(flows, h, calls):
    @flows.register
    class Polling(Flow):
        @step(deadline=25)
        def poll(self, ctx):
            calls.append(ctx.now)
            return ctx.stay(10)

    began = h.now
    run = h.speedrun(flows.start(Polling()).id)
    assert (run.status, run.error_type, len(calls)) == ("failed", "DeadlineExceeded", 3)
    assert run.ended_at == began + timedelta(seconds=25)


def test_a_signal_is_consumed_with_the_checkpoint(flows, h, calls):
    @flows.register
    class Flaky(Flow):
        @step(wait_for=["yes", "no"])
        def answer(self, ctx):
            calls.append((ctx.signal.name, ctx.signal.payload))
            if len(calls) == 1:
                raise OSError
            if len(calls) == 2:
                h.crash_next_step()

    run = flows.start(Flaky())
    flows.signal(run.id, "no", [1])
    assert h.speedrun(run.id).status == "finished"
    assert calls == [("no", [1])] * 3


def test_a_mailbox_keeps_every_signal_in_order_across_visits(flows, each):
    @flows.register
    class Mailbox(Flow):
        got: list[int] = []

        @step(wait_for=Signal("item", int, queue=True))
        def collect(self, ctx):
            self.got.append(ctx.signal.payload)
            return ctx.wait() if len(self.got) % 2 else ctx.repeat(5)

    run = flows.start(Mailbox())
    for number in range(7):
        flows.signal(run.id, "item", number)
        each.tick()
    assert each.speedrun(run.id).state == {"got": list(range(7))}


@pytest.fixture
def payment(flows, calls):
    @flows.register
    class Payment(Flow):
        charge: str

        @step(wait_for=[Event("settled", key=lambda flow: flow.charge), Event("closed")], deadline=30 * DAY)
        def settle(self, ctx):
            return ctx.finish([ctx.signal.name, ctx.signal.payload])

    return Payment


def test_a_keyed_event_reaches_every_run_with_its_key(flows, each, payment):
    runs = [flows.start(payment(charge=charge)) for charge in ("a", "a", "A", "a ")]
    each.drain()
    assert flows.publish("settled", 5, key="a", dedupe="evt") is True
    assert flows.publish("settled", 6, key="a", dedupe="evt") is False
    each.drain()
    assert [flows.get(run.id).result for run in runs] == [["settled", 5], ["settled", 5], None, None]


def test_a_broadcast_reaches_those_who_wait_now_and_is_not_kept(flows, each, payment):
    waiting = [flows.start(payment(charge=charge)) for charge in "ab"]
    each.drain()
    flows.publish("closed")
    later = flows.start(payment(charge="c"))
    each.advance(60)
    assert [flows.get(run.id).status for run in (*waiting, later)] == ["finished", "finished", "waiting"]


@pytest.mark.parametrize(("hours", "finished"), [(23, 1), (25, 0)])
def test_an_unclaimed_keyed_event_is_kept_a_day_for_the_first_run(flows, each, payment, hours, finished):
    flows.publish("settled", key="a")
    each.advance(timedelta(hours=hours))
    for _ in range(2):
        flows.start(payment(charge="a"))
    each.drain()
    assert len(flows.runs(status="finished")) == finished


def test_subscriptions_exist_before_on_enter_and_end_with_the_visit(flows, h):
    def subscribed():
        with flows.engine.database.connect() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(subscriptions))

    @flows.register
    class Asking(Flow):
        @step(wait_for=Event("answer"))
        def listen(self, ctx): ...

        @listen.on_enter
        def ask(self, ctx):
            flows.publish("answer", subscribed())

        @step(wait_for="never")
        def rest(self, ctx): ...

    assert h.speedrun(flows.start(Asking()).id).step == "rest"
    assert subscribed() == 0


@pytest.mark.parametrize(
    ("delay", "seconds"),
    [
        (10, 10),
        (DAY, 86400),
        (lambda flow: timedelta(hours=flow.hours), 7200),
        (lambda flow, now: now + timedelta(hours=flow.hours), 7200),
        (lambda flow: datetime(2000, 1, 1, tzinfo=UTC), 0),
    ],
)
def test_a_delay_is_a_countdown_within_the_horizon_and_a_row_beyond(flows, h, calls, delay, seconds):
    @flows.register
    class Delayed(Flow):
        hours: int = 0

        @step
        def plan(self, ctx):
            self.hours = 2

        @step(delay=delay)
        def act(self, ctx):
            calls.append(ctx.now)

    began, run = h.now, flows.start(Delayed())
    h.tick()
    assert [message.countdown for message in h.messages] == ([seconds] if seconds <= 30 else [])
    h.speedrun(run.id)
    assert calls == [began + timedelta(seconds=seconds)]


def test_a_naive_time_pauses_the_run_at_its_own_step(flows, h):
    @flows.register
    class Naive(Flow):
        @step
        def plan(self, ctx): ...

        @step(delay=lambda flow: datetime(2040, 1, 1))
        def act(self, ctx): ...

    run = h.speedrun(flows.start(Naive()).id)
    assert (run.status, run.step) == ("paused", "act")
    assert "without a time zone" in run.reason


def test_thirty_days_take_one_message_a_step(flows, h, calls, monkeypatch):
    @flows.register
    class Trial(Flow):
        @step(delay=DAY)
        def daily(self, ctx):
            calls.append(ctx.now)
            return ctx.repeat(DAY) if len(calls) < 30 else None

    delivered, deliver = [], h.deliver
    monkeypatch.setattr(h, "deliver", lambda message: (delivered.append(message), deliver(message)))
    began = h.now
    assert h.speedrun(flows.start(Trial()).id).ended_at == began + 30 * DAY
    assert len(delivered) == 30


def test_a_signal_wins_over_the_deadline_of_a_step_that_is_between_ticks(flows, h):
    @flows.register
    class Polling(Flow):
        @step(wait_for=["begin", "end"], deadline=60)
        def poll(self, ctx):
            return ctx.finish("ended") if ctx.signal.name == "end" else ctx.stay(100)

    ended, late = flows.start(Polling()), flows.start(Polling())
    for run, second in ((ended, "end"), (late, "begin")):
        flows.signal(run.id, "begin")
        flows.signal(run.id, second)
    h.advance(60)
    assert (flows.get(ended.id).result, flows.get(late.id).error_type) == ("ended", "DeadlineExceeded")
