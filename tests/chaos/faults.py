"""Each fault breaks its targets and mends them again. Faults with different targets overlap."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import sqlalchemy as sa

from orchestrator_stores.db.schema import runs
from orchestrator_stores.db.slots import DEFAULT_LIMIT
from orchestrator_tasks.messages import Probe
from tests import rig
from tests.chaos import bank
from tests.chaos.load import persist
from tests.rig import outages

GROWING_TABLES = ["orchestrator_runs", "orchestrator_history", "orchestrator_inbox", "orchestrator_streams", "ledger"]


def kill_child(storm, worker):
    with suppress(psutil.NoSuchProcess):
        psutil.Process(storm.random.choice(rig.eventually(worker.children))).kill()


def kill_worker(storm, worker):
    worker.kill()
    time.sleep(storm.random.uniform(0, storm.settings.lease / 3))
    worker.start(wait=False)


def freeze_worker(storm, worker):
    worker.freeze()
    time.sleep(storm.settings.lease + 2 * storm.settings.heartbeat + 1)
    worker.thaw()


def freeze_worker_holding_locks(storm, worker):
    give_up = time.monotonic() + storm.settings.lease
    while time.monotonic() < give_up and not _freeze_if_holding_locks(storm, worker):
        time.sleep(0.1)
    freeze_worker(storm, worker)


def kill_worker_holding_locks(storm, worker):
    """The one fault that is sure to lose an attempt. It starts slow runs of its own until this worker has one."""

    def caught():
        slow = bank.Withdrawal(number=storm.random.randrange(bank.ACCOUNTS), hold=1)
        storm.load.start(storm.flows.start, slow, dedupe=uuid.uuid4().hex)
        time.sleep(0.2)
        return _freeze_if_holding_locks(storm, worker)

    rig.eventually(caught, 300, message=f"a step of {worker.hostname()} to hold a lock")
    kill_worker(storm, worker)


def _freeze_if_holding_locks(storm, worker):
    worker.freeze()
    with suppress(sa.exc.DBAPIError), storm.sql.connect() as connection:  # it may be away or read-only
        if _holds_an_account(connection, worker):
            storm.caught_with_locks += 1
            return True
    worker.thaw()
    return False


def _holds_an_account(connection, worker):
    debiting = sa.select(runs.c.state).filter_by(status="running", worker=worker.hostname(), step="debit")
    accounts = {json.loads(state)["number"] % bank.ACCOUNTS for state in connection.scalars(debiting)}
    free = bank.accounts.select().where(bank.accounts.c.id.in_(accounts)).with_for_update(skip_locked=True)
    return len(connection.execute(free).all()) < len(accounts)


def rolling_restart(storm, *workers):
    for worker in workers:
        worker.container.wait_until_ready()
        try:
            worker.stop(timeout=2 * storm.settings.lease)
        except AssertionError:  # as a supervisor would; its step may be waiting for the database
            worker.kill()
        worker.start(wait=False)


def flush_broker(storm, broker):
    broker.flush()


def restart_broker(storm, broker):
    broker.kill()
    time.sleep(storm.random.uniform(0, storm.settings.lease / 3))
    broker.start()


def crash_database(storm, database):
    database.kill()
    time.sleep(storm.settings.lease + 2)
    database.start()


def fail_over_database(storm, database):
    with outages.failover(database, storm.database_proxy):
        time.sleep(4)


def silence_database_proxy(storm, database):
    storm.database_proxy.silence()


def fill_disk(storm, database):
    with outages.full(database.url, *storm.random.sample(GROWING_TABLES, 3)):
        time.sleep(storm.settings.lease + 2)


def silence_broker_proxies(storm, broker):
    for proxy in storm.broker_proxies:
        proxy.silence()


def lose_first_broker_address(storm, broker):
    """The URL is `first;second`, and runs must go on while only the second answers."""
    first = storm.broker_proxies[0]
    first.redirect(f"//127.0.0.1:{rig.free_port()}")
    first.cut()
    try:
        probe = Probe("nobody", None, "")
        rig.eventually(lambda: storm.flows.engine.environment.sender.send([probe]), message="a publish to fail over")
        time.sleep(storm.settings.lease)
    finally:
        first.redirect(broker.url)


def crowd_database(storm, database):
    """A gevent worker with 200 slots joins, and takes a burst of runs."""
    with rig.Proxy(database.url) as counting:
        env = {**storm.env, "ORCHESTRATOR_DATABASE": counting.url}
        with rig.Worker(storm.module, name="crowd", pool="gevent", concurrency=200, queues=["crowd"], env=env) as crowd:
            crowd.freeze()
            burst = [
                storm.load.start(
                    storm.flows.start, bank.Transfer(number=number), dedupe=uuid.uuid4().hex, queue="crowd"
                )
                for number in range(60)
            ]
            crowd.thaw()
            for run_id in burst:
                rig.eventually(lambda i=run_id: persist(storm.flows.get, i).status.ended, 300, interval=0.2)
    # The lease and the watchdog have one each, and the proxy is a little late to see one closed.
    if counting.most_open > DEFAULT_LIMIT + 10:
        storm.trouble.append(f"connections: one worker held {counting.most_open}")


def everything_at_once(storm, worker, broker, database):
    with ThreadPoolExecutor() as pool:
        parts = [(kill_worker, worker), (restart_broker, broker), (crash_database, database)]
        for part in [pool.submit(fault, storm, target) for fault, target in parts]:
            part.result()


# What each fault breaks, and how many of every 32 are of its kind.
FAULTS = {
    kill_child: (["worker"], 5),
    kill_worker: (["worker"], 5),
    kill_worker_holding_locks: (["worker"], 1),
    freeze_worker: (["worker"], 2),
    freeze_worker_holding_locks: (["worker"], 2),
    rolling_restart: (["workers"], 1),
    flush_broker: (["broker"], 5),
    restart_broker: (["broker"], 3),
    crash_database: (["database"], 1),
    fail_over_database: (["database"], 1),
    silence_database_proxy: (["database"], 1),
    fill_disk: (["database"], 1),
    silence_broker_proxies: (["broker"], 1),
    lose_first_broker_address: (["broker"], 1),
    crowd_database: (["database"], 1),
    everything_at_once: (["worker", "broker", "database"], 1),
}


def deal(count, random):
    """`count` faults in random order. Every kind comes once before any comes twice."""
    deck = [fault for fault, (_, share) in FAULTS.items() for _ in range(share)]
    dealt = (list(FAULTS) + random.sample(deck * count, count))[:count]
    random.shuffle(dealt)
    return dealt
