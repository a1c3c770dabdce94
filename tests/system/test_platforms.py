"""The same losses on every pool, broker and database."""

import celery
import pytest

from tests.system import shop
from tests.system.deployment import QUICK

QUORUM = {
    "task_default_queue_type": "quorum",
    "task_default_exchange_type": "topic",
    "broker_transport_options": {"confirm_publish": True},
}


def survives_a_kill_and_a_flush(site, broker, **options):
    # On SQLite a step that has written would keep all others out.
    books = not site.database_url.startswith("sqlite")
    worker = site.start_worker(**options)
    soon, orders = site.start(shop.Later(seconds=0.3)), [site.start(shop.Order()) for _ in range(5)]
    for order in orders:
        site.assert_completes_once(order)
    site.wait_for(soon)
    killed = site.start(shop.Order(gate="go", books=books))
    site.wait_for_step(killed, "charge")

    worker.kill()
    flushed = site.start(shop.Order())
    broker.flush()
    site.open("go")
    worker.start()

    site.assert_completes_once(killed)
    site.assert_completes_once(flushed)
    assert site.began(killed) == ["reserve", "charge", "charge", "ship"]
    assert [site.began(run) for run in (*orders, flushed)] == [["reserve", "charge", "ship"]] * 6
    assert worker.stop() == 0
    assert "Traceback" not in worker.logs()


@pytest.mark.parametrize(
    ("pool", "database", "conf"),
    [
        pytest.param("threads", "mysql_url", {}, id="threads-mysql"),
        pytest.param("solo", "postgres_url", {}, id="solo"),
        pytest.param("gevent", "postgres_url", {}, id="gevent"),
        pytest.param("prefork", "pgbouncer_url", {"worker_pool_start_method": "spawn"}, id="spawned-pgbouncer"),
        pytest.param("prefork", "sqlite_url", {"worker_max_tasks_per_child": 1}, id="recycled-sqlite"),
    ],
)
def test_pools_and_databases(request, make_site, redis_server, pool, database, conf):
    site = make_site(redis_server, request.getfixturevalue(database), conf=conf)
    survives_a_kill_and_a_flush(site, redis_server, pool=pool)


def test_each_pool_keeps_the_lease_of_a_long_step_through_a_warm_shutdown(site):
    site.start_worker(pool="solo", queues=["sweeps"], wait=False)
    leaving = site.start_pools("threads", "solo", "gevent")
    runs = [site.start(shop.Hold(gate="go"), queue=pool) for pool in leaving]
    for run in runs:
        site.wait_for_step(run, "hold")

    for worker in leaving.values():
        worker.kill("SIGTERM")
    site.outlast_the_lease()
    site.open("go")

    assert [worker.wait() for worker in leaving.values()] == [0, 0, 0]
    assert [site.attempts(run) for run in runs] == [[("hold", "done")]] * 3


@pytest.mark.parametrize(("kind", "conf"), [("classic", {}), ("quorum", QUORUM)], ids=["classic", "quorum"])
def test_rabbitmq(make_site, postgres_url, rabbitmq_server, kind, conf):
    if kind == "quorum" and celery.VERSION < (5, 5):
        pytest.skip("Celery supports quorum queues since 5.5")
    site = make_site(rabbitmq_server, postgres_url, conf=conf)
    survives_a_kill_and_a_flush(site, rabbitmq_server)
    assert f"celery\t{kind}" in rabbitmq_server.ctl("list_queues", "name", "type")
    worker = site.start_worker()
    running, sleeping = site.start(shop.Order(gate="again")), site.start(shop.Later(seconds=3))
    site.wait_for_step(running, "charge")
    site.wait_for_step(sleeping, "plan")

    rabbitmq_server.flush()  # drops every client, like a restart onto an empty disk
    site.open("again")

    site.assert_completes_once(running)
    site.wait_for(sleeping)
    assert (site.began(running), site.began(sleeping)) == (["reserve", "charge", "ship"], ["plan", "remind"])
    assert worker.running


def test_a_backoff_longer_than_the_consumer_timeout_holds_no_message(request, make_site, postgres_url, rabbitmq_server):
    def limit(timeout, check_every):
        settings = f"[{{rabbit, [{{consumer_timeout, {timeout}}}, {{channel_tick_interval, {check_every}}}]}}]"
        rabbitmq_server.ctl("eval", f"application:set_env({settings}).")

    request.addfinalizer(lambda: limit(1_800_000, 60_000))
    limit(5000, 500)
    site = make_site(rabbitmq_server, postgres_url, settings={**QUICK, "horizon": 0.5})
    worker = site.start_worker()

    run = site.wait_for(site.start(shop.Backoff())).id

    failed, retried = site.notes(run)
    assert retried.at >= failed.at + 8
    assert worker.running
    assert "PRECONDITION_FAILED" not in worker.logs()
