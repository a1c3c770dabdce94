"""Heroes, transactions and waits on prefork workers, Redis and PostgreSQL."""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import redis
import sqlalchemy as sa
from sqlalchemy.orm import Session

from orchestrator import Orchestrator
from orchestrator.errors import StaleSignal
from orchestrator_stores.application import borrowed
from tests import rig
from tests.rig import eventually
from tests.runtime.transactions.models import Base, Line, Order
from tests.system import transactions_app as app

FULL = os.environ.get("FULL") == "1"
DJANGO_PROJECT = rig.ROOT / "tests" / "contrib" / "django_project"
SHORT_LEASE = {"ORCHESTRATOR_LEASE": "3", "ORCHESTRATOR_HEARTBEAT": "0.5", "ORCHESTRATOR_SWEEP_INTERVAL": "0.25"}


class Site(contextlib.ExitStack):
    def __init__(self, broker, url, env=None):
        super().__init__()
        self.broker, self.engine = broker, sa.create_engine(url, pool_size=20)
        self.flows = app.build(broker.url, url)
        self.callback(self.engine.dispose)
        self.callback(self.flows.engine.database.close)
        self.flows.migrate()
        Base.metadata.create_all(self.engine)
        self.setup = self.enter_context(rig.Setup("tests.system.transactions_app", broker, url, env=env))

    def column(self, sql):
        with self.engine.connect() as connection:
            return connection.exec_driver_sql(sql).scalars().all()

    def ledger(self):
        return sorted(self.column("SELECT text FROM ledger"))

    def order(self, **values):
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.add(order := Order(**values))
        return order

    def wait_until(self, run, status):
        eventually(lambda: self.flows.get(run.id).status, until=lambda found: found == status)

    def outcomes(self, run):
        """Of the attempts that ran a step's code."""
        attempts = [entry for entry in self.flows.history(run.id) if entry.kind == "attempt"]
        return [entry.outcome for entry in attempts if entry.outcome != "waiting"]

    def someone_waits_for_a_lock(self):
        return self.column("SELECT pid FROM pg_locks WHERE NOT granted")


@pytest.fixture(scope="module")
def running_site():
    # A server of its own, since 32 processes take most of the connections that one allows.
    with rig.PostgresServer() as server, rig.redis_broker() as broker, Site(broker, server.url) as site:
        site.setup.start_workers(2)
        yield site


@pytest.fixture
def site(running_site):
    yield running_site
    with running_site.engine.begin() as connection:
        borrowed.empty(connection)
        connection.execute(sa.delete(Line))
        connection.execute(sa.delete(Order))


@pytest.fixture
def new_site(redis_server, postgres_url):
    """Without workers, for tests that break them."""
    with Site(redis_server, postgres_url, SHORT_LEASE) as site:
        yield site


def test_of_32_processes_that_start_for_one_hero_one_wins_and_every_transaction_commits(site):
    policies = ["reject", "reject", "ignore", "replace"]
    orders = [site.order(id=number) for number in range(1, 5)]
    command = [sys.executable, "-m", "tests.system.stampede", "32", *policies]
    done = subprocess.run(command, env={**os.environ, **site.setup.env}, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert Counter(site.ledger()) == {f"{order.id} {when}": 32 for order in orders for when in ("before", "after")}
    told = Counter(done.stdout.splitlines())
    for order, got in zip(orders, (1, 1, 32), strict=False):
        (run,) = site.flows.runs(hero=order)
        assert (told[f"{order.id} got {run.id}"], told[f"{order.id} refused {run.id}"]) == (got, 32 - got)
        site.wait_until(run, "waiting")
    eventually(
        lambda: Counter((run.status, run.step) for run in site.flows.runs(hero=orders[3]) if not run.ended_at),
        until=lambda live: live == {("waiting", "pay"): 1},
    )
    assert len(site.flows.runs(hero=orders[3], status="cancelled")) == 31


@pytest.mark.full_size
@pytest.mark.timeout(1200)
def test_signals_that_race_the_entry_and_the_deadline_have_one_outcome_and_none_is_lost(site):
    flows = site.flows

    def send(run, number):
        with Session(site.engine) as session, session.begin():
            return flows.signal(run.id, "go", dedupe="once", session=session if number % 4 < 2 else None)

    def race(number):
        chance, run, deadline = random.Random(number), flows.start(app.Race()), None
        if number % 2:
            time.sleep(chance.uniform(0, 0.05))
        else:
            seen = eventually(lambda: flows.get(run.id), until=lambda seen: seen.deadline_at or seen.ended_at)
            deadline = seen.deadline_at or seen.created_at
            time.sleep(max((deadline - datetime.now(UTC)).total_seconds() + chance.uniform(-0.06, 0.06), 0))
        if number == 0:
            flows.result(run.id, 60)
        try:
            sent = "accepted" if send(run, number) else "repeated"
        except StaleSignal:
            sent = "refused"
        sent_by = datetime.now(UTC)
        assert sent == "refused" or not send(run, number)
        outcome = flows.result(run.id, 60)
        if (sent_by - run.created_at).total_seconds() < 0.3 or (deadline and sent_by < deadline):
            assert outcome == "signalled"
        if (sent, outcome) == ("accepted", "late"):
            eventually(lambda: "unused" in [entry.outcome for entry in flows.history(run.id)])
        return run.id, "entry" if number % 2 else "deadline", sent, outcome

    with ThreadPoolExecutor(8) as pool:
        raced = list(pool.map(race, range(1000 if FULL else 120)))
    print(Counter(each[1:] for each in raced))
    assert site.ledger() == sorted(f"{run_id} {outcome}" for run_id, _, _, outcome in raced)
    certain = {("accepted", "signalled"), ("refused", "late")}
    assert certain <= {each[2:] for each in raced} <= {*certain, ("accepted", "late")}


@pytest.mark.full_size
@pytest.mark.timeout(1200)
def test_waiting_runs_hold_no_slot_message_or_transaction(site):
    flows, count = site.flows, 10_000 if FULL else 300
    runs = flows.start_many([app.Wait()] * count)
    eventually(lambda: flows.count(status="waiting"), 1000, until=lambda found: found == [{"count": count}], interval=1)
    inspect = site.setup.app.control.inspect(timeout=30, limit=2)
    with redis.Redis.from_url(site.broker.url) as broker:

        def held():
            tasks = [list(ask().values()) for ask in (inspect.active, inspect.reserved, inspect.scheduled)]
            open_steps = site.column("SELECT pid FROM pg_stat_activity WHERE starts_with(application_name, 'flow:')")
            return broker.llen("celery"), broker.hlen("unacked"), open_steps, tasks

        eventually(held, until=lambda found: found == (0, 0, [], [[[], []]] * 3))
    flows.signal(runs[count // 2].id, "go")
    site.wait_until(runs[count // 2], "finished")
    assert flows.count(status="waiting") == [{"count": count - 1}]


def test_a_start_in_a_transaction_held_for_five_seconds_waits_for_it(site):
    with Session(site.engine) as kept, Session(site.engine) as undone:
        kept.add(order := Order())
        undone.add(other := Order())
        run = site.flows.start(app.Checkout(), hero=order)
        site.flows.start(app.Checkout(), hero=other)
        time.sleep(5)
        kept.commit()
        undone.rollback()
    site.wait_until(run, "waiting")
    assert (site.outcomes(run), site.column("SELECT status FROM orders")) == (["done"], ["seen"])
    assert [each.id for each in site.flows.runs()] == [run.id]


def test_a_request_that_holds_the_hero_signals_the_run_whose_step_wants_it(site):
    order = site.order()
    with Session(site.engine) as request, request.begin():
        held = request.get(Order, order.id, with_for_update=True)
        run = site.flows.start(app.Checkout(), hero=(Order, order.id))
        eventually(site.someone_waits_for_a_lock)
        assert site.flows.start(app.Checkout(), hero=held, on_duplicate="ignore").id == run.id
        site.flows.signal(run.id, "paid", session=request)
        site.flows.pause(run.id)
        site.flows.resume(run.id)
    site.wait_until(run, "finished")
    assert site.outcomes(run) == ["done", "done"]


def test_a_request_that_has_signalled_waits_for_the_hero_that_the_step_holds(site, tmp_path):
    order, marker = site.order(), tmp_path / "written"
    run = site.flows.start(app.Book(marker=str(marker)), hero=order)
    eventually(marker.exists)
    with ThreadPoolExecutor(1) as pool, Session(site.engine) as request, request.begin():
        site.flows.signal(run.id, "paid", session=request)
        pool.submit(lambda: (eventually(site.someone_waits_for_a_lock), marker.unlink()))
        assert request.get(Order, order.id, with_for_update=True).status == "new+"
    site.wait_until(run, "finished")
    assert site.outcomes(run) == ["done", "done"]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_worker_lost_between_its_write_and_its_checkpoint_writes_once(new_site, tmp_path, fault):
    site, marker = new_site, tmp_path / "written"
    workers = {worker.hostname(): worker for worker in site.setup.start_workers(2, concurrency=1)}
    run = site.flows.start(app.Book(marker=str(marker)), hero=site.order())
    eventually(marker.exists)
    lost = workers[site.flows.history(run.id)[-1].worker]
    getattr(lost, fault)()
    site.wait_until(run, "waiting")
    if fault == "freeze":
        marker.unlink()
        lost.thaw()
        lost.wait_for_log("its result is dropped")
    assert (len(site.ledger()), site.column("SELECT status FROM orders")) == (1, ["new+"])
    assert site.ledger() != ["attempt 1"]


def test_a_worker_killed_in_an_atomic_django_step_writes_once(make_setup, redis_server, postgres_url, tmp_path):
    env = {**SHORT_LEASE, "STORE_DATABASE": postgres_url}
    setup, marker = make_setup("store", redis_server, env=env, cwd=DJANGO_PROJECT), tmp_path / "written"
    script = f"""if True:
        import store, django
        django.setup()
        from django.core.management import call_command
        from django.db import transaction
        from store.flows import Book, Order, flows
        call_command("migrate", run_syncdb=True)
        with transaction.atomic():
            flows.start(Book(marker={str(marker)!r}), hero=Order.objects.create())
    """
    given = {**os.environ, **env, "CELERY_BROKER_URL": redis_server.url}
    subprocess.run([sys.executable, "-c", script], cwd=DJANGO_PROJECT, env=given, check=True)
    worker = setup.start_worker(concurrency=1)
    eventually(marker.exists)
    worker.restart(force=True)
    reader = Orchestrator(database=postgres_url)
    with contextlib.closing(reader.engine.database) as database:
        reader.result(reader.runs()[0].id, 60)
        with database.connect() as connection:
            written = connection.exec_driver_sql("SELECT text, status FROM store_line, store_order").all()
    assert len(written) == 1
    assert written[0].text != "attempt 1" and written[0].status == "new+"


def test_a_start_committed_with_broker_and_workers_down_goes_on_and_a_cancelled_one_never_runs(new_site):
    site = new_site
    site.broker.kill()
    with Session(site.engine) as session, session.begin():
        session.add_all(orders := [Order(id=1), Order(id=2)])
        kept, cancelled = (site.flows.start(app.Checkout(), hero=order) for order in orders)
    site.flows.cancel(cancelled.id)
    site.broker.start()
    site.setup.start_worker(concurrency=1)
    site.wait_until(kept, "waiting")
    assert site.column("SELECT status FROM orders ORDER BY id") == ["seen", "new"]


def test_old_and_new_workers_share_a_queue_during_a_deploy(new_site):
    site, new = new_site, new_site.flows
    old = app.build(site.broker.url, site.setup.database_url, "old")
    site.callback(old.engine.database.close)
    old_worker = site.setup.start_worker(concurrency=1, env={"RELEASE": "old"})
    runs = old.start_many([app.OldDelivery()] * 10) + new.start_many([app.NewDelivery(coupon="spring")] * 10)
    refund = new.start(app.Refund())
    for run in runs:
        site.wait_until(run, "waiting")
    eventually(lambda: "does not have the flow 'Refund'" in (new.get(refund.id).reason or ""))
    early, during, late = runs[0::10], [*runs[1:9], *runs[11:19]], runs[9::10]
    for batch, then in (
        (early, lambda: site.setup.start_worker(concurrency=1)),
        (during, lambda: site.wait_until(refund, "finished") or old_worker.stop()),
        (late, lambda: None),
    ):
        for run in batch:
            new.signal(run.id, "go")
        for run in batch:
            site.wait_until(run, "finished")
        then()
    assert site.ledger() == sorted(run.id for run in (*runs, refund))
    assert [new.get(run.id).step for run in early + late] == ["ship", "ship", "dispatch", "dispatch"]
    assert [new.get(run.id).state.get("coupon") for run in runs] == [None] * 10 + ["spring"] * 10
