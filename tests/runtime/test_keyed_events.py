"""A keyed event that is published while a run is alive reaches it, once, when it next waits for that name and key."""

import logging
from datetime import timedelta

import pytest
import sqlalchemy as sa

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.errors import StaleSignal
from orchestrator.maintenance.retention import delete_expired
from orchestrator.runtime import delivery
from orchestrator.testing import Harness
from orchestrator_stores.db import schema
from orchestrator_stores.messages import events, keyed_events

DAY = timedelta(days=1)
CARD = Event("card", key=lambda flow: flow.invoice)
PAID = Event("paid", key=lambda flow: flow.invoice)


@pytest.fixture
def dunning(flows, calls):
    @flows.register
    class Dunning(Flow):
        invoice: int = 7
        pause: int = 0

        @step(delay=lambda flow: flow.pause)
        def charge(self, ctx):
            calls.append(ctx.run_id)

        @step(wait_for=[CARD, PAID], deadline=30 * DAY)
        def collect(self, ctx):
            return ctx.finish(ctx.signal.payload) if ctx.signal.name == "paid" else ctx.goto("charge")

    return Dunning


@pytest.fixture
def counter(flows):
    @flows.register
    class Counter(Flow):
        invoice: int = 7
        pause: int = 0
        heard: list[int] = []

        @step(wait_for=PAID, delay=lambda flow: flow.pause)
        def count(self, ctx):
            self.heard.append(ctx.signal.payload)
            if ctx.signal.payload < 0:
                return ctx.fail("negative")
            return ctx.wait() if len(self.heard) % 3 else ctx.repeat()

    return Counter


def signal_log(flows, run):
    return [(entry.outcome, entry.detail) for entry in flows.history(run.id) if entry.kind == "signal"]


def test_an_event_that_a_visit_left_over_is_heard_at_the_next_wait(flows, each, dunning, calls):
    run = each.speedrun(flows.start(dunning()).id)
    flows.publish("card", key=7)
    flows.publish("paid", "in full", key=7)
    each.drain()
    assert (flows.get(run.id).result, len(calls)) == ("in full", 2)
    assert signal_log(flows, run)[2:] == [("kept", "paid"), ("received", "paid")]


def test_a_run_in_another_step_hears_what_a_waiting_one_has_used(flows, each, dunning):
    waiting, busy = flows.start(dunning()), flows.start(dunning(pause=3600))
    each.drain()
    flows.publish("paid", 1, key=7)
    each.drain()
    later = flows.start(dunning())
    each.advance(3600)
    assert [flows.get(run.id).result for run in (waiting, busy, later)] == [1, 1, None]


def test_an_event_outlasts_a_long_pause_and_pruning(flows, each, dunning):
    run = flows.start(dunning())
    flows.pause(run.id)
    assert flows.publish("paid", 1, key=7, dedupe="evt")
    each.advance(10 * DAY)
    delete_expired(flows.engine)
    flows.prune(0)
    flows.publish("paid", 2, key=7, dedupe="evt")
    flows.resume(run.id)
    assert each.speedrun(run.id).result == 1
    assert signal_log(flows, run) == [("received", "paid")]


def test_an_event_that_expired_unheard_can_be_sent_again(flows, h, dunning):
    flows.publish("paid", 1, key=7, dedupe="evt")
    h.advance(2 * DAY)
    delete_expired(flows.engine)
    run = flows.start(dunning())
    assert flows.publish("paid", 2, key=7, dedupe="evt")
    assert h.speedrun(run.id).result == 2
    h.advance(2 * DAY)
    delete_expired(flows.engine)
    assert not flows.publish("paid", 3, key=7, dedupe="evt")


def test_an_event_from_just_before_the_start_waits_as_long_as_the_run_takes(flows, h, dunning):
    flows.publish("paid", 1, key=7)
    h.advance(60)
    run = flows.start(dunning(pause=5 * 86400))
    h.advance(3 * DAY)
    delete_expired(flows.engine)
    assert h.speedrun(run.id).result == 1


def test_many_events_are_each_heard_once_and_in_order(flows, each, counter):
    run = flows.start(counter(pause=5))
    for number in range(25):
        flows.publish("paid", number, key=7)
    each.advance(5)
    flows.publish("paid", 25, key=7)
    assert each.speedrun(run.id).state["heard"] == list(range(26))


def test_an_event_that_all_its_subscribers_left_unused_goes_to_a_later_run(flows, each, dunning):
    h = each
    leaving = [h.speedrun(flows.start(dunning()).id) for _ in range(2)]
    for run in leaving:
        flows.pause(run.id)
    flows.publish("paid", 1, key=7)
    h.advance(1)
    later = h.speedrun(flows.start(dunning()).id)
    assert later.status == "waiting"
    for run in leaving:
        flows.cancel(run.id)
    assert h.speedrun(later.id).result == 1


def test_a_restart_hears_what_came_in_between_and_not_what_was_used(flows, h, counter):
    failed, other = flows.start(counter()), flows.start(counter())
    h.drain()
    for payload in (1, -1):
        flows.publish("paid", payload, key=7)
    h.drain()
    flows.cancel(flows.restart(other.id).id)
    listener = flows.start(counter())
    flows.publish("paid", 2, key=7)
    assert h.speedrun(listener.id).state["heard"] == [2]
    assert h.speedrun(flows.restart(failed.id).id).state["heard"] == [1, -1, 2]


def test_the_key_follows_the_state_within_a_visit(flows, h):
    @flows.register
    class Charge(Flow):
        invoice: int | None = 0
        heard: list[str] = []

        @step(wait_for=[PAID, "note"])
        def settle(self, ctx):
            self.heard.append(ctx.signal.payload)
            self.invoice = 2 if ctx.signal.payload == "first" else None
            return ctx.wait()

        @settle.on_enter
        def create(self, ctx):
            self.invoice = 1

    run = flows.start(Charge())
    for key, payload in [(0, "none"), (1, "first"), (1, "stale"), (2, "second"), (2, "third")]:
        flows.publish("paid", payload, key=key)
    assert h.speedrun(run.id).state["heard"] == ["first", "second", "third"]


def deployed(wait_for):
    flows = Orchestrator()

    @flows.register
    class Invoice(Flow):
        invoice: int = 7
        order: int = 8

        @step(wait_for="go")
        def begin(self, ctx): ...

        @step(wait_for=wait_for, deadline=DAY)
        def collect(self, ctx):
            return ctx.finish(ctx.signal.name)

    return flows, Invoice


@pytest.mark.parametrize("before", ["cancel", CARD, Event("paid", key=lambda flow: flow.order)])
@pytest.mark.parametrize("paused", [False, True])
def test_an_event_or_a_key_from_a_deploy_reaches_runs_that_already_wait(sqlite_url, before, paused):
    (old, flow), (new, _) = deployed(before), deployed(PAID)
    with Harness(old, sqlite_url) as h:
        run = old.start(flow())
        old.signal(run.id, "go")
        deadline = h.speedrun(run.id).deadline_at
        if paused:
            old.pause(run.id)
    with Harness(new, sqlite_url) as h:
        if paused:
            new.resume(run.id)
        assert h.speedrun(run.id).deadline_at == deadline
        new.publish("paid", key=7)
        assert h.speedrun(run.id).result == "paid"


def test_a_signal_from_a_deploy_is_taken_though_an_earlier_step_had_its_name(sqlite_url):
    (old, flow), (new, _) = deployed("cancel"), deployed(["cancel", "go"])
    with Harness(old, sqlite_url) as h:
        run = old.start(flow())
        old.signal(run.id, "go")
        h.drain()
        with pytest.raises(StaleSignal, match="has stopped waiting for 'go'"):
            old.signal(run.id, "go")
    with Harness(new, sqlite_url) as h:
        new.signal(run.id, "go")
        assert h.speedrun(run.id).result == "go"


@pytest.mark.parametrize(("name", "hint"), [("payed", "Did you mean 'paid'?"), ("go", "That is a signal")])
def test_an_event_that_no_flow_waits_for_is_logged_once_with_a_hint(caplog, name, hint):
    flows, _ = deployed(PAID)
    with Harness(flows), caplog.at_level(logging.WARNING):
        for each in (name, name, "paid"):
            flows.publish(each, key=7)
    assert [hint in record.getMessage() for record in caplog.records] == [True]


def test_an_expired_event_can_be_sent_again_while_an_older_run_keeps_it_stored(flows, each, dunning):
    h = each
    older = flows.start(dunning(pause=5 * 86400))
    flows.publish("paid", 1, key=7, dedupe="evt")
    h.advance(2 * DAY)
    delete_expired(flows.engine)
    later = flows.start(dunning())
    assert [flows.publish("paid", 1, key=7, dedupe="evt") for _ in range(2)] == [True, False]
    h.advance(4 * DAY)
    assert [signal_log(flows, run) for run in (older, later)] == [[("received", "paid")]] * 2
    assert not flows.publish("paid", 1, key=7, dedupe="evt")


def test_a_restart_days_later_hears_what_its_run_was_owed(flows, h, dunning):
    run = flows.start(dunning(pause=60))
    flows.publish("paid", 1, key=7)
    flows.cancel(run.id)
    h.advance(3 * DAY)
    delete_expired(flows.engine)
    assert h.speedrun(flows.restart(run.id).id).result == 1


def test_tidying_waits_for_no_young_event_on_mysql(flows, mysql_url):
    with Harness(flows, mysql_url):
        flows.publish("paid", key=7)
        database = flows.engine.database
        with database.transaction() as taking, database.transaction() as tidying:
            taking.execute(schema.events.update().values(takers=1))
            tidying.exec_driver_sql("SET innodb_lock_wait_timeout = 1")
            events.forget(tidying, database.now() - DAY)
            assert len(tidying.execute(schema.events.select()).all()) == 1


def test_a_delivery_locks_the_events_that_it_gives_back_and_takes_in_one_order(flows, h, monkeypatch):
    @flows.register
    class Both(Flow):
        invoice: int = 7

        @step(wait_for=CARD)
        def card(self, ctx): ...

        @step(wait_for=PAID)
        def paid(self, ctx): ...

    run = h.speedrun(flows.start(Both()).id)
    flows.pause(run.id)
    flows.publish("paid", key=7)
    flows.publish("card", key=7)
    locks = []

    def note(connection, statement, multiparams, params, options):
        if statement is keyed_events._LOCK:
            locks.append(set(params["ids"]))

    # The notice that gives "card" back is still there when the run begins to wait for "paid".
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *args, **options: None)
        flows.skip(run.id)
        h.tick()
    sa.event.listen(sa.Engine, "before_execute", note)
    try:
        delivery.deliver(flows.engine, [run.id])
    finally:
        sa.event.remove(sa.Engine, "before_execute", note)
    assert len(locks[0]) == 2
    assert h.speedrun(run.id).status == "finished"
