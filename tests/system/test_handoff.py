"""Hand-offs, the backlog, wake-ups and a quick recovery on real workers. Only orders and counts are judged."""

import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa

from orchestrator.runtime import stalls
from tests import rig
from tests.system import shop
from tests.system.deployment import QUICK


def messages_taken(worker):
    return worker.logs().count("] received")


@pytest.mark.parametrize(("settings", "options"), [({"express": False}, []), ({}, ["--max-tasks-per-child", "1"])])
def test_every_attempt_is_a_message_where_hand_off_is_off(make_site, redis_server, postgres_url, settings, options):
    site = make_site(redis_server, postgres_url, settings=QUICK | settings)
    worker = site.start_worker(args=options)
    site.wait_for(site.start(shop.Laps(left=3)))
    assert messages_taken(worker) >= 3


def test_a_backlog_stays_in_sql_and_another_tenant_passes_it(site, redis_server):
    backlog = site.flows.start_many([shop.Hold(seconds=0.01)] * 400)
    other = site.start(shop.Hold(), fair_key="other")
    assert redis_server.client.llen("celery") == 16
    worker = site.start_worker()
    site.wait_for(backlog[-1].id)
    assert [note.run_id for note in site.notes()].index(other) < 40
    rig.eventually(lambda: site.flows.count(["status"]) == [{"status": "finished", "count": 401}])
    assert len(site.notes()) == 401 > messages_taken(worker)


def test_a_waiter_is_told_of_the_end_by_another_process(site):
    site.start_worker()
    run_id, woken = site.start(shop.Hold(gate="go")), threading.Event()
    notifications = site.flows.engine.database.notifications
    rig.eventually(notifications.listen)
    with notifications.subscribed(run_id, lambda: site.flows.get(run_id).status == "finished" and woken.set()):
        site.open("go")
        rig.eventually(lambda: notifications.listen() and woken.is_set())
    assert site.flows.result(run_id) == {"gate": "go", "seconds": 0}


LATE_GEVENT = """
import sys, psycopg
from orchestrator_stores.db.database import Database
notifications = Database(sys.argv[1]).notifications
import gevent.monkey
gevent.monkey.patch_all()

def wait():
    while not notifications.listen():
        gevent.sleep(0.01)

gevent.joinall([gevent.spawn(wait) for _ in range(2)], raise_error=True)
"""


def test_greenlets_run_beside_the_listener_when_gevent_is_set_up_late(postgres_url):
    """As under `gunicorn --preload`. A greenlet can only see that it listens if it gets to run meanwhile."""
    subprocess.run([sys.executable, "-c", LATE_GEVENT, postgres_url], check=True, timeout=60)


def test_a_dead_worker_on_this_machine_is_replaced_before_its_lease_lapses(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings=QUICK | {"lease": 3600})
    first = site.start_worker()
    run_id = site.start(shop.Hold(gate="go"))
    site.wait_for_step(run_id, "hold")
    first.freeze()
    site.start_worker()
    site.wait_for(site.start(shop.Laps(left=1)))
    assert site.attempts(run_id) == [("hold", "running")]  # frozen is not dead
    first.kill()
    site.open("go")
    site.wait_for(run_id)
    assert site.attempts(run_id) == [("hold", "crashed"), ("hold", "done")]


def test_what_holds_an_old_snapshot_is_named(make_site, redis_server, postgres_server, monkeypatch):
    site = make_site(redis_server, postgres_server.url)  # no other test's transaction is older
    monkeypatch.setattr(stalls, "OLD_SNAPSHOT", 50)
    with site.sql.connect().execution_options(isolation_level="REPEATABLE READ") as holder:
        pid = holder.scalar(sa.text("SELECT pg_backend_pid()"))
        for _ in range(50):
            site.start(shop.Hold(), delay=3600)
        assert f"the session with pid {pid} " in stalls.old_snapshot(site.flows.engine)
