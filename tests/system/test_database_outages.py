"""A lone worker and a caller get through what production does to a database. FULL=1 uses the default settings."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from orchestrator_stores.db.database import Database
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.runs import checkpoints
from tests import rig
from tests.rig import outages
from tests.system import shop
from tests.system.deployment import FULL, SIZED, Site

RECOVERY_SECONDS = 30
only_in_full = pytest.mark.skipif(not FULL, reason="it needs FULL=1")


@pytest.fixture(params=["postgres", "mysql"])
def server_url(request):
    with rig.DATABASES[request.param]() as url:
        yield url


@pytest.fixture(scope="module", params=["postgres", "mysql"])
def deployed(request, tmp_path_factory):
    """One worker, and a database of its own behind a proxy."""
    server = {"postgres": rig.PostgresServer, "mysql": rig.MySQLServer}[request.param]()
    with (
        server,
        rig.Proxy(server.url) as proxy,
        rig.RedisServer() as broker,
        Site(broker, proxy.url, tmp_path_factory.mktemp("shop"), SIZED) as site,
    ):
        outages.allow_filling(server.url, "orchestrator_runs", "orchestrator_history", "ledger")
        site.server, site.proxy = server, proxy
        site.start_worker()
        yield site


def hold_two_steps(site, gate):
    """Start two runs and wait until both are inside `charge`: one in a transaction, and one not."""
    runs = [site.start(shop.Order(gate=gate, locks=True)), site.start(shop.Order(gate=gate, books=False))]
    for run in runs:
        site.wait_for_step(run, "charge")
    return runs


def assert_goes_on(site, booked, plain):
    began = time.monotonic()
    for run in (booked, plain):
        site.assert_completes_once(run)
    assert site.began(plain).count("charge") == 1
    site.assert_completes_once(site.start(shop.Order()))
    if FULL:
        print(f"went on in {time.monotonic() - began:.1f} s")
        assert time.monotonic() - began < RECOVERY_SECONDS


def assert_start_is_refused(site, cause):
    def refusal():
        with pytest.raises(DatabaseUnavailable) as raised:
            site.start(shop.Order())
        return str(raised.value)

    rig.eventually(refusal, until=lambda message: any(words in message for words in cause))


@pytest.mark.full_size
def test_a_failover_through_a_read_only_server(deployed):
    site = deployed
    runs = hold_two_steps(site, "failover")
    with outages.failover(site.server, site.proxy):
        site.open("failover")
        assert_start_is_refused(site, ["read-only"])
        assert site.flows.get(runs[0]).status == "running"
        time.sleep(4 if FULL else 1.1)  # the outage's length

    assert_goes_on(site, *runs)


@pytest.mark.full_size
def test_a_stuck_proxy(deployed):
    site = deployed
    runs = hold_two_steps(site, "stuck")
    site.proxy.silence()
    site.open("stuck")

    assert_goes_on(site, *runs)
    assert "has stopped answering" in site.worker.logs()


@pytest.mark.full_size
def test_a_full_disk_keeps_a_finished_step(deployed):
    site = deployed
    booked, plain = hold_two_steps(site, "full")
    with outages.full(site.server.url, "orchestrator_runs", "orchestrator_history"):
        site.open("full")
        assert_start_is_refused(site, ["No space left", "is full"])
        rig.eventually(lambda: site.flows.get(plain).reason or "", until=lambda reason: "waits for space" in reason)
        time.sleep(5)  # the outage's length: past the ten tries after which a checkpoint counts as refused

    assert_goes_on(site, booked, plain)


@pytest.mark.full_size
def test_a_full_disk_never_counts_against_a_step_whose_writes_it_refuses(deployed):
    site = deployed
    with outages.full(site.server.url, "ledger"):
        run = site.start(shop.Order())
        rig.eventually(lambda: site.flows.get(run).reason or "", until=lambda reason: "database is full" in reason)
        with site.flows.engine.database.connect() as connection:
            row = checkpoints.read(connection, run)
        assert (row.attempts.crashes, row.attempts.failures) == (0, 0)

    site.assert_completes_once(run)


@only_in_full
@pytest.mark.full_size
def test_a_worker_behind_a_stuck_proxy_obeys_sigterm(deployed):
    site = deployed
    run = site.start(shop.Order(gate="leaving", books=False))
    site.wait_for_step(run, "charge")
    site.proxy.silence()
    site.open("leaving")

    assert site.worker.stop(RECOVERY_SECONDS) == 0
    site.worker.start()
    site.assert_completes_once(run)
    assert site.began(run).count("charge") == 1


@only_in_full
@pytest.mark.full_size
@pytest.mark.parametrize("pool", ["gevent", "threads"])
def test_a_stuck_proxy_on_other_pools(server_url, redis_server, tmp_path, pool):
    with rig.Proxy(server_url) as proxy, Site(redis_server, proxy.url, tmp_path, SIZED) as site:
        site.start_worker(pool=pool)
        runs = hold_two_steps(site, "stuck")
        proxy.silence()
        site.open("stuck")

        assert_goes_on(site, *runs)


@only_in_full
@pytest.mark.full_size
@pytest.mark.parametrize("idle", [False, True])
def test_a_caller_is_answered_in_time_when_new_connections_are_stuck_too(server_url, request, idle):
    with rig.Proxy(server_url) as proxy:
        database = Database(proxy.url, ping_after=0 if idle else 600)
        request.addfinalizer(database.close)
        database.migrate()
        proxy.silence(new=True)
        began = time.monotonic()
        with pytest.raises(DatabaseUnavailable):
            database.ping()

        assert time.monotonic() - began < 20
        proxy.restore()
        database.ping()


@only_in_full
@pytest.mark.full_size
@pytest.mark.parametrize("kind", ["postgres", "mysql", "sqlite"])
def test_a_disk_that_is_really_full(kind, redis_server, tmp_path):
    with ExitStack() as stack:
        disk = stack.enter_context(outages.small_disk(300))
        server, url = None, f"sqlite:///{disk}/flows.db"
        if kind == "mysql":
            server = stack.enter_context(rig.MySQLServer(datadir=disk / "data"))
            url = server.url
        if kind == "postgres":
            url = stack.enter_context(rig.PostgresServer()).url
            shutil.chown(disk, "nobody")
            default = "ALTER DATABASE postgres SET default_tablespace = small"
            outages.execute(url, f"CREATE TABLESPACE small LOCATION '{disk}'", default)
        site = stack.enter_context(Site(redis_server, url, tmp_path, SIZED))
        worker = site.start_worker()
        # Its state is new at each checkpoint, and fits in no page that the tables already have.
        run = site.start(shop.Order(gate="full", books=False, done=[os.urandom(2**20).hex()]))
        site.wait_for_step(run, "charge")
        with outages.filled(disk):
            with pytest.raises(DatabaseUnavailable):
                for _ in range(100):
                    site.start(shop.Order(done=[os.urandom(2**20).hex()]), delay=3600)
            site.open("full")
            worker.wait_for_log("Waiting for it")
            time.sleep(10)  # the outage's length
        if server:
            server.restart()  # InnoDB aborts if it has no room to roll back

        site.wait_for(run, timeout=RECOVERY_SECONDS)
        assert site.began(run) == ["reserve", "charge", "ship"]


def test_a_full_sqlite_file_is_an_outage_and_undoes_a_whole_transaction(sqlite_url, request):
    outages.execute(sqlite_url, "CREATE TABLE notes (text blob)")
    database = Database(sqlite_url)
    request.addfinalizer(database.close)
    database.migrate()

    with pytest.raises(DatabaseUnavailable, match="full"), database.transaction() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        connection.exec_driver_sql("INSERT INTO notes VALUES ('small')")
        connection.exec_driver_sql("INSERT INTO notes VALUES (zeroblob(1000000))")
    with database.connect() as connection:
        connection.exec_driver_sql("INSERT INTO notes VALUES (zeroblob(1000000))")
        assert connection.scalar(sa.text("SELECT count(*) FROM notes")) == 1


def test_two_hundred_greenlets_leave_the_database_most_of_its_connections(redis_server, tmp_path):
    # The server would refuse the connections of a worker that had no cap.
    with rig.PostgresServer(max_connections=30) as server, Site(redis_server, server.url, tmp_path) as site:
        runs = [site.start(shop.Order(gate="crowd")) for _ in range(100)]
        worker = site.start_worker(pool="gevent", concurrency=200)
        rig.eventually(lambda: len(site.notes(what="charge")) >= 15)
        site.open("crowd")
        for run in runs:
            site.wait_for(run)

        assert len(site.notes(what="charge")) == len(runs)
        assert "too many clients" not in server.logs() + worker.logs()


def test_a_worker_refuses_to_start_on_a_database_in_latin1(make_setup, redis_server, tmp_path):
    with rig.postgres_database(encoding="LATIN1") as url:
        env = {"SHOP_FOLDER": tmp_path, "SHOP_CONF": "{}", "SHOP_SETTINGS": "{}"}
        worker = make_setup("tests.system.app", redis_server, url, env=env).start_worker(wait=False)

        assert worker.wait() != 0
        assert "has the encoding LATIN1" in worker.logs()
