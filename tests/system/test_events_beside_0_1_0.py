"""A process on 0.1.0, whose code comes from the git history, acts at the worst moment of an event's delivery."""

import os
import subprocess
import sys

import pytest
import sqlalchemy as sa

from orchestrator.maintenance import deployed_events
from orchestrator.runtime import delivery
from orchestrator.testing import Harness
from tests.compatibility import billing, release

# What its sweeper does, and its publisher right after the commit.
SWEEP = """
from orchestrator import courier
flows = build("memory://", sys.argv[1])
flows.engine.unclassified = lambda doing, error: sys.exit(f"Could not {doing}: {error!r}")
courier.broadcast(flows.engine, 1)
courier.catch_up(flows.engine, flows.engine.database.now())
"""


@pytest.fixture
def h(sqlite_url):
    billing.metadata.create_all(sa.create_engine(sqlite_url, poolclass=sa.NullPool))
    with Harness(billing.build("memory://", sqlite_url), sqlite_url) as harness:
        yield harness


@pytest.fixture
def old_process_sweeps(tmp_path, sqlite_url):
    folder = release.unpack(tmp_path)
    program = f"from tests.compatibility.billing import *\nassert VERSION == 'old'\n{SWEEP}"
    env = {**os.environ, "PYTHONPATH": release.python_path(folder)}
    return lambda: subprocess.run([sys.executable, "-c", program, sqlite_url], cwd=folder, env=env, check=True)


def received(h):
    h.advance(60)
    return [run.state["received"] for run in h.flows.runs()]


def test_an_event_that_a_run_took_before_it_was_routed_is_not_copied_again(h, old_process_sweeps, monkeypatch):
    h.flows.start_many([billing.Invoice(account="a")] * 2)
    with monkeypatch.context() as slow:
        slow.setattr(delivery, "broadcast", lambda *_, **__: None)
        h.flows.publish("paid", 1, key="a")
    for message in h.messages:
        h.deliver(message)

    old_process_sweeps()

    assert received(h) == [[1], [1]]


def test_it_leaves_notices_and_actions_to_a_newer_process(h, old_process_sweeps, sqlite_url, monkeypatch):
    first, _ = h.flows.start_many([billing.Invoice(account="a")] * 2)
    h.drain()
    with monkeypatch.context() as slow:
        slow.setattr(delivery, "deliver", lambda *_, **__: None)
        h.flows.publish("paid", 1, key="a")
        with sa.create_engine(sqlite_url, poolclass=sa.NullPool).begin() as connection:
            h.flows.pause(first.id, session=connection)

    old_process_sweeps()

    h.advance(60)
    h.flows.resume(first.id)
    assert received(h) == [[1], [1]]


def test_a_wait_that_0_1_0_opened_keeps_the_subscription_that_a_publisher_may_be_reading(h):
    def query(statement):
        with h.flows.engine.database.connect() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    h.flows.start_many([billing.Invoice(account="a")] * 2)
    h.drain()
    before = query("SELECT * FROM orchestrator_subscriptions")
    query("UPDATE orchestrator_runs SET wait_digest = NULL, memo2 = NULL")
    assert deployed_events.wake_outdated(h.flows.engine) == 2
    h.drain()
    assert query("SELECT count(wait_digest) FROM orchestrator_runs") == [(2,)]
    assert query("SELECT * FROM orchestrator_subscriptions") == before
