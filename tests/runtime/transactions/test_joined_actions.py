"""Actions, reads and a start's `dedupe` in the caller's transaction."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.orm import Session

from orchestrator import Flow, Signal, step
from orchestrator.client import actions, bulk_actions
from orchestrator.errors import DuplicateRun, InvalidTransition, RunNotFound, StaleSignal
from orchestrator.runtime import delivery
from orchestrator_stores.runs import checkpoints

only = lambda *kinds: pytest.mark.parametrize("kind", kinds)  # noqa: E731


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


@pytest.mark.parametrize(("action", "after"), [("cancel", "cancelled"), ("pause", "paused"), ("skip", "finished")])
def test_an_action_takes_effect_with_the_commit_and_not_without_it(flows, shop, session, action, after):
    run = shop.waiting()
    for end, expected in [(session.rollback, "waiting"), (session.commit, after)]:
        assert getattr(flows, action)(run.id, session=session, by="clerk").status == after
        assert (flows.get(run.id, session=session).status, flows.get(run.id).status) == (after, "waiting")
        end()
        assert shop.status(run) == expected
    assert [entry.by for entry in flows.history(run.id) if entry.kind == "operator"] == ["clerk"]


@pytest.fixture
def leave_undelivered(flows, session, monkeypatch):
    def leave(action, run):
        with monkeypatch.context() as patch:
            patch.setattr(delivery, "deliver", lambda *arguments: None)  # its caller dies after the commit
            getattr(flows, action)(run.id, session=session)
            session.commit()

    return leave


@pytest.mark.parametrize("dedupe", [None, "evt_1"])
@pytest.mark.parametrize(("action", "after"), [("cancel", "cancelled"), ("skip", "finished")])
def test_a_signal_behind_an_undelivered_action_is_refused(flows, shop, leave_undelivered, action, after, dedupe):
    run = shop.waiting()
    leave_undelivered(action, run)
    with pytest.raises(StaleSignal, match="moved on just before 'paid'"):
        flows.signal(run.id, "paid", dedupe=dedupe)
    assert flows.get(run.id).status == after
    assert [entry for entry in flows.history(run.id) if entry.kind == "signal"] == []


@only("sqlite")
def test_a_signal_for_one_visit_does_not_follow_an_undelivered_skip(flows, h, leave_undelivered):
    @flows.register
    class Mailbox(Flow):
        @step(wait_for=Signal("note", queue=True))
        def first(self, ctx):
            pass

        @step(wait_for=Signal("note", queue=True))
        def second(self, ctx):
            pass

    run = flows.start(Mailbox())
    h.drain()
    leave_undelivered("skip", run)
    with pytest.raises(StaleSignal):
        flows.signal(run.id, "note", visit=1)
    h.drain()
    assert (flows.get(run.id).status, flows.get(run.id).step) == ("waiting", "second")


def test_a_run_that_is_started_and_cancelled_in_one_transaction_never_runs(flows, h, shop, session):
    run = flows.start(shop.Checkout(), session=session)
    assert flows.cancel(run.id, session=session).status == "cancelled"
    assert [found.status for found in flows.runs(session=session)] == ["cancelled"]
    assert flows.count(session=session) == [{"count": 1}]
    assert [entry.outcome for entry in flows.history(run.id, session=session)] == ["cancelled"]
    with pytest.raises(RunNotFound):
        flows.get(run.id)
    session.commit()
    assert shop.status(run) == "cancelled"
    assert [event.kind for event in h.events] == ["run_started", "run_ended"]


def test_each_action_sees_the_ones_before_it(flows, shop, session):
    run = shop.waiting()
    flows.pause(run.id, session=session)
    with pytest.raises(InvalidTransition, match="already paused"):
        flows.pause(run.id, session=session)
    flows.resume(run.id, session=session)
    session.commit()
    assert shop.status(run) == "waiting"
    assert [entry.outcome for entry in flows.history(run.id) if entry.kind == "operator"] == ["paused", "resumed"]


def test_a_restart_and_a_bulk_action_join_too(flows, shop, session):
    ended, live = shop.waiting(), shop.waiting()
    flows.cancel(ended.id)
    again = flows.restart(ended.id, session=session)
    assert flows.bulk("cancel", flow="Checkout", session=session).done == [live.id, again.id]
    session.rollback()
    assert [run.status for run in flows.runs()] == ["waiting", "cancelled"]


@only("postgres", "mysql")
def test_an_action_locks_no_run_and_one_that_is_overtaken_is_recorded_as_refused(flows, h, engine, shop, session):
    @flows.register
    class Twice(Flow):
        @step(wait_for="first")
        def first(self, ctx): ...

        @step(wait_for="second")
        def second(self, ctx): ...

    run = h.speedrun(flows.start(Twice()).id)
    flows.skip(run.id, session=session)
    with engine.begin() as other:
        assert checkpoints.lock(other, run.id, wait=False)
    flows.signal(run.id, "first")
    h.drain()
    session.commit()
    assert (shop.status(run), flows.get(run.id).step) == ("waiting", "second")
    assert flows.history(run.id)[-1].outcome == "refused"


@only("postgres", "mysql")
@pytest.mark.parametrize("paused_by", ["the same transaction", "another caller", "an earlier attempt"])
def test_a_resume_does_not_undo_a_pause_that_the_step_made_before_the_commit(flows, h, session, paused_by):
    sent = []

    @flows.register
    class Wire(Flow):
        @step(recovery="pause", delay=10)
        def send(self, ctx):
            sent.append(ctx.attempt)
            raise ConnectionError

    run = flows.start(Wire())
    if paused_by == "an earlier attempt":
        h.advance(10)
    else:
        flows.pause(run.id, session=session if paused_by == "the same transaction" else None)
    flows.resume(run.id, session=session)
    if paused_by != "the same transaction":
        flows.resume(run.id)
    h.advance(10)
    attempts = list(sent)
    session.commit()
    h.drain()
    assert sent == attempts == ([1, 2] if paused_by == "an earlier attempt" else [1])
    assert (flows.get(run.id).status, flows.history(run.id)[-1].outcome) == ("paused", "refused")


def test_a_steps_action_on_another_run_commits_with_its_checkpoint(flows, h, shop):
    other = shop.waiting()

    @flows.register
    class Stop(Flow):
        @step
        def stop(self, ctx):
            flows.cancel(other.id)
            started = flows.start(shop.Checkout())
            if ctx.attempt == 1:
                raise OSError
            return ctx.finish(flows.get(started.id).status)

    run = flows.start(Stop())
    assert shop.status(other) == "waiting"
    assert (h.speedrun(run.id).result, shop.status(other)) == ("ready", "cancelled")


def test_a_repeated_dedupe_returns_the_first_run_until_that_is_pruned(flows, shop):
    first = shop.waiting(dedupe="evt_1")
    flows.signal(first.id, "paid")
    assert shop.status(first) == "finished"
    again = shop.waiting(dedupe="evt_1")
    assert (again.id, again.status) == (first.id, "finished")
    assert shop.waiting(dedupe="EVT_1").id != first.id
    flows.prune(0)
    assert shop.waiting(dedupe="evt_1").id != first.id


def test_a_dedupe_remembers_the_live_run_that_it_was_given_and_not_a_refusal(flows, shop, session):
    live = shop.waiting(key=1)
    assert shop.waiting(key=1, dedupe="ignored", on_duplicate="ignore").id == live.id
    with pytest.raises(DuplicateRun):
        flows.start(shop.Checkout(), key=1, dedupe="refused", session=session)
    session.commit()
    flows.start(shop.Checkout(), dedupe="undone", session=session)
    session.rollback()
    flows.cancel(live.id)
    assert shop.waiting(key=1, dedupe="ignored").id == live.id
    assert len({live.id, shop.waiting(key=1, dedupe="refused").id, shop.waiting(dedupe="undone").id}) == 3


def test_racing_deliveries_start_one_run(flows, h, shop):
    together = threading.Barrier(6)

    def deliver(_):
        together.wait()
        return flows.start(shop.Checkout(), dedupe="evt").id

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(deliver, range(6)))) == len(flows.runs()) == 1


@pytest.mark.parametrize("policy", ["reject", "ignore"])
def test_a_cancel_frees_its_key_for_a_start_in_the_same_transaction(flows, shop, session, policy):
    old = shop.waiting(key=1)
    flows.cancel(old.id, "changed", session=session)
    new = flows.start(shop.Checkout(), key=1, on_duplicate=policy, session=session)
    assert flows.start(shop.Checkout(), key=1, on_duplicate="ignore", session=session).id == new.id
    session.commit()
    assert (shop.status(old), flows.get(old.id).reason, shop.status(new)) == ("cancelled", "changed", "waiting")


def test_a_restart_says_that_the_cancel_before_it_must_commit_first(flows, shop, session):
    run = shop.waiting()
    flows.cancel(run.id, session=session)
    with pytest.raises(InvalidTransition, match="after the commit"):
        flows.restart(run.id, session=session)


@only("mysql")
def test_a_bulk_restart_from_an_old_snapshot_restarts_no_run_twice(flows, shop, session):
    flows.cancel(shop.waiting().id)
    session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
    assert len(flows.runs(session=session)) == 1
    assert len(flows.bulk("restart", status="cancelled").done) == 1
    assert flows.bulk("restart", status="cancelled", session=session).done == []
    session.commit()
    assert len(flows.runs()) == 2


@only("postgres", "mysql")
def test_bulk_restarts_in_two_transactions_restart_a_run_once(flows, engine, shop):
    flows.cancel(shop.waiting().id)
    together = threading.Barrier(2)

    def restart(_):
        with Session(engine) as session, session.begin():
            targets = bulk_actions.select(flows.engine, "restart", {"status": "cancelled"}, session)
            together.wait()
            return len(bulk_actions.perform_many(flows.engine, actions.Restart(), targets, session=session).done)

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(restart, range(2))) == [0, 1]
