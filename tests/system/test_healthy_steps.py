"""A healthy step is never started twice, and a busy or idle deployment is left in peace."""

import re
import time

import pytest
import sqlalchemy as sa

from orchestrator import Flow, step
from orchestrator.testing import Harness
from tests import rig
from tests.system import shop
from tests.system.deployment import DEFAULTS, FULL, SIZED
from tests.system.manual_clock import ManualSite

by_the_wall_clock = pytest.mark.skipif(not FULL, reason="Its bound depends on the machine's speed. Set FULL=1.")


@pytest.mark.full_size
def test_neither_holding_the_gil_nor_a_warm_shutdown_loses_the_lease(make_site, redis_server, postgres_url):
    site, seconds = make_site(redis_server, postgres_url, settings=SIZED), 300 if FULL else 14
    leaving = site.start_worker()
    native, held = site.start(shop.Native(seconds=seconds)), site.start(shop.Order(gate="go"))
    site.wait_for_step(native, "crunch")
    site.wait_for_step(held, "charge")
    site.start_worker()
    time.sleep(seconds / 2 * FULL)

    leaving.kill("SIGTERM")
    site.outlast_the_lease()
    site.wait_for(native, timeout=seconds + 60)
    site.open("go")

    assert leaving.wait() == 0
    site.assert_completes_once(held)
    assert (site.began(native), site.began(held)) == (["crunch"], ["reserve", "charge", "ship"])
    assert site.query("SELECT name FROM orchestrator_workers") == [("worker2@localhost",)]


@pytest.mark.full_size
@pytest.mark.parametrize("outage", ["crash", "freeze"])
def test_a_database_outage_reruns_only_a_step_whose_writes_it_lost(make_site, redis_server, postgres_server, outage):
    site = make_site(redis_server, postgres_server.url, settings=SIZED)
    site.start_workers(2, concurrency=3)
    ends_during, ends_after = (site.start(shop.Order(gate=gate, books=False)) for gate in ("during", "after"))
    wrote = site.start(shop.Order(gate="during"))
    for run in (ends_during, ends_after, wrote):
        site.wait_for_step(run, "charge")
    time.sleep(site.flows.engine.settings.settling)

    (postgres_server.kill if outage == "crash" else postgres_server.freeze)()
    site.open("during")
    site.outlast_the_lease()
    (postgres_server.start if outage == "crash" else postgres_server.thaw)()
    for run in (ends_during, wrote):
        site.assert_completes_once(run)
    time.sleep(site.flows.engine.settings.settling + 1)
    site.open("after")

    site.assert_completes_once(ends_after)
    assert [site.began(run).count("charge") for run in (ends_during, ends_after)] == [1, 1]
    assert site.began(wrote).count("charge") == (2 if outage == "crash" else 1)


class Job(Flow):
    @step
    def work(self, ctx): ...


@pytest.fixture
def manual(postgres_url, monkeypatch):
    flows = shop.build("memory://", postgres_url, {}, DEFAULTS)
    flows.register(Job)
    with Harness(flows, postgres_url) as harness, monkeypatch.context() as patching:
        yield ManualSite(harness, patching)


def assert_all_finished(site, count):
    assert site.flows.count(["status"]) == [{"status": "finished", "count": count}]


def test_a_backlog_behind_busy_workers_gets_no_extra_message(manual):
    for _ in range(2):
        manual.start_worker(slots=2, step_seconds=4)
    runs = manual.flows.start_many([Job()] * 60)

    manual.run_for(62)

    assert_all_finished(manual, 60)
    assert manual.broker.sent == {run.id: 1 for run in runs}
    assert 0 < manual.broker.probes <= 2 * 60 / manual.engine.settings.resend_after


def test_free_slots_alone_do_not_make_a_backlog_count_as_lost(manual):
    manual.start_worker(slots=50, per_second=3)
    runs = manual.flows.start_many([Job()] * 90)

    manual.run_for(32)

    assert_all_finished(manual, 90)
    assert manual.broker.sent == {run.id: 1 for run in runs}


def test_a_backlog_that_is_lost_gets_one_extra_message_for_each_run(manual):
    manual.start_worker(slots=2, step_seconds=1)
    runs = manual.flows.start_many([Job()] * 20)
    manual.broker.queue.clear()

    manual.run_for(30)

    assert_all_finished(manual, 20)
    assert manual.broker.sent == {run.id: 2 for run in runs}


def test_an_idle_worker_makes_at_most_two_queries_a_second(manual):
    manual.flows.start_many([Job()] * 20, delay=3600)
    manual.start_worker()
    manual.run_for(1)  # it stores its flows' descriptions
    queries = []
    sa.event.listen(manual.engine.database.engine, "before_cursor_execute", lambda *call: queries.append(call[2]))

    manual.run_for(120)

    assert 120 < len(queries) <= 2 * 120
    assert not manual.broker.queue


def received(site):
    return sum(len(re.findall(r"Task Hold\.hold\S+ received", worker.logs())) for worker in site.workers)


@pytest.mark.full_size
@by_the_wall_clock
def test_a_backlog_behind_real_workers_gets_few_extra_messages(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings=DEFAULTS)
    count, seconds = 10_000, 300
    site.start_workers(2)
    site.flows.start_many([shop.Hold(seconds=4 * seconds / count)] * count)

    finished = "SELECT count(*) FROM orchestrator_runs WHERE status = 'finished'"
    rig.eventually(lambda: site.query(finished) == [(count,)], 3 * seconds + 60, interval=1)
    rig.eventually(lambda: redis_server.client.llen("celery") == 0)

    began = [note.at for note in site.notes()]
    print(f"\n{count} runs over {began[-1] - began[0]:.0f} s took {received(site) - count} extra messages")
    assert len(began) == count <= received(site) < 1.1 * count


@pytest.mark.full_size
@by_the_wall_clock
def test_a_wide_pool_with_free_slots_does_not_take_its_backlog_for_lost(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url)
    site.flows.start_many([shop.Hold()] * 1000)
    site.start_worker(pool="threads", concurrency=50, env={"SHOP_SLOW_RECEIPT": "0.005"})

    rig.eventually(lambda: not site.flows.runs(status=["ready", "running"], limit=1), interval=0.5)
    rig.eventually(lambda: redis_server.client.llen("celery") == 0)
    assert received(site) < 1100


@pytest.mark.full_size
@by_the_wall_clock
def test_the_database_hears_at_most_two_queries_a_second_from_a_real_idle_worker(make_site, redis_server):
    with rig.PostgresServer(log_statement="all") as server:
        site = make_site(redis_server, server.url, settings=DEFAULTS)
        site.flows.start_many([shop.Order()] * 20, delay=3600)
        site.start_worker()
        server.wait_for_log("DELETE FROM orchestrator_workers")  # the tidying that follows a start
        time.sleep(85)  # a new worker also looks for a deploy's events, after 5, 15, 35 and 75 seconds
        before, began = len(server.logs()), time.monotonic()
        time.sleep(60)
        queries = re.findall(r"LOG:  (?:statement|execute)", server.logs()[before:])
        rate = len(queries) / (time.monotonic() - began)

    print(f"\nAn idle worker made {rate:.2f} queries a second")
    assert 0 < rate <= 2
