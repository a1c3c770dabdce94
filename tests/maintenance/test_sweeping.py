"""The sweeper's and `repair`'s decisions, without a running worker."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from celery import Celery
from celery.concurrency import prefork

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.client import actions
from orchestrator.maintenance import recovery
from orchestrator.runtime.current import active_step
from orchestrator.testing import Harness
from orchestrator_stores.db.schema import runs
from orchestrator_stores.messages import events
from orchestrator_tasks.worker import Worker


@pytest.fixture
def flows(sqlite_url):
    with Celery("sweeping", broker="memory://", set_as_current=False) as app:
        yield Orchestrator(app, sqlite_url, unknown_code_patience=1)


@pytest.fixture
def h(flows):
    with Harness(flows) as harness:
        yield harness


@pytest.fixture
def wired(flows):
    calls = []

    @flows.register
    class Wire(Flow):
        @step(recovery="pause")
        def wire(self, ctx):
            calls.append(ctx.run_id)
            raise ConnectionError

    return calls


def park(flows, h, count):
    """Runs that paused while no worker had their flow, which is now back."""
    ids = [flows.start("Wire").id for _ in range(count)]
    definition = flows.engine.registry.flows.pop("Wire")
    h.advance(10)
    flows.engine.registry.add(definition)
    assert [flows.get(run).error_type for run in ids] == ["UnknownCode"] * count
    return ids


def damage(flows, run_id):
    with flows.engine.database.connect() as connection:
        connection.execute(runs.update().where(runs.c.id == run_id).values(memo="[1]"))


def test_a_slower_worker_does_not_resume_what_has_paused_again_for_a_person(flows, h, wired, monkeypatch):
    (run,) = park(flows, h, 1)

    def after_a_quicker_worker(*args, **options):
        monkeypatch.undo()
        recovery.resume_parked(flows.engine, None, "quick")
        h.drain()
        actions.perform(*args, **options)

    monkeypatch.setattr(actions, "perform", after_a_quicker_worker)
    recovery.resume_parked(flows.engine, None, "slow")
    h.drain()

    assert wired == [run]
    assert "Check whether its effect happened" in flows.get(run).reason


def test_a_bad_paused_row_stops_neither_repair_nor_the_resuming_of_others(flows, h, wired, monkeypatch):
    first, bad, last = park(flows, h, 3)
    damage(flows, bad)
    monkeypatch.setattr(recovery, "BATCH", 1)

    assert {finding.run_id for finding in flows.repair().unfixable} == {first, last}
    recovery.resume_parked(flows.engine, None, "worker")
    h.drain()

    assert sorted(wired) == [first, last]


def test_repair_blames_the_broker_only_for_the_messages_that_were_not_sent(flows, wired):
    flows.app.conf.task_create_missing_queues = False
    stray, good = flows.start("Wire", queue="undefined").id, flows.start("Wire").id

    report = flows.repair()

    assert [finding.run_id for finding in report.repaired] == [good]
    assert [finding.run_id for finding in report.unfixable if "did not take" in finding.why] == [stray]


@pytest.mark.parametrize(("autoscaler", "free"), [(None, 3), (SimpleNamespace(max_concurrency=8), 8)])
def test_free_slots_follow_a_pool_that_has_grown_or_may(flows, autoscaler, free):
    pool = SimpleNamespace(limit=1, num_processes=3)
    controller = SimpleNamespace(hostname="elastic", app=flows.app, pool=pool, autoscaler=autoscaler)

    assert Worker(controller).free_slots() == free


def test_a_heartbeat_can_describe_a_worker_whose_pool_is_not_running(flows):
    controller = SimpleNamespace(hostname="leaving", app=flows.app, pool=prefork.TaskPool(3), prefetch_multiplier=4)
    worker = Worker(controller)

    assert (worker.capacity(), worker.free_slots(), worker.task_ids(), worker.kill_grace()) == (15, 3, [], 0)


def test_an_express_step_is_never_claimed_before_its_task_came(flows, h, monkeypatch):
    monkeypatch.setattr("orchestrator.worker.handoff.BUDGET", 60)
    claims = []

    @flows.register
    class Quick(Flow, express=True):
        @step
        def one(self, ctx):
            claims.append(active_step().run.claimed_at)
            h.now -= timedelta(seconds=0.5)  # as when another thread stores an older reading of the clock

        @step
        def two(self, ctx):
            claims.append(active_step().run.claimed_at)

    flows.start(Quick())
    h.drain()
    assert claims[1] == claims[0]


def test_an_old_event_is_tidied_once_and_its_dedupe_still_counts(flows, h):
    @flows.register
    class Invoice(Flow):
        @step(wait_for=Event("paid", key=lambda flow: "a"))
        def wait(self, ctx):
            pass

    flows.start(Invoice())
    assert flows.publish("paid", {"card": "4242"}, key="a", dedupe="once")
    h.drain()
    database = flows.engine.database
    with database.connect() as connection:
        events.forget(connection, h.now + timedelta(seconds=1))
        assert connection.execute(sa.select(events.events.c.state, events.events.c.payload)).all() == [("old", None)]
    assert not flows.publish("paid", {"card": "4242"}, key="a", dedupe="once")
