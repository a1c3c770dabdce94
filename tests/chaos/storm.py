"""Starts runs at a steady rate while faults begin at a steady rate, then waits for the runs to end."""

import itertools
import json
import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random

import psutil
import sqlalchemy as sa

from tests import rig
from tests.chaos import audit, bank
from tests.chaos.faults import FAULTS, GROWING_TABLES, deal
from tests.chaos.load import Load
from tests.rig import outages

_FEEDERS = 3
_HAND = 6  # the faults from which the next is chosen, so that one whose target is busy holds up no other
# The faults wait for starts and runs that are this many faults behind. Otherwise those would meet no fault.
_STARTS_BEHIND, _RUNS_BEHIND = 6, 15
_MOST_LISTED = 1000


class Storm(rig.Setup):
    def __init__(self, broker, database, *, seed, settings=None, say=print):
        self.random, self._say = Random(seed), say
        self._broker, self._database = broker, database
        self._proxies = ExitStack()
        self.database_proxy = self._proxies.enter_context(rig.Proxy(database.url))
        self.broker_proxies = [self._proxies.enter_context(rig.Proxy(broker.url)) for _ in range(2)]
        broker_url = ";".join(proxy.url for proxy in self.broker_proxies)
        self.flows = bank.build(broker_url, self.database_proxy.url, settings or {})
        self.settings = self.flows.engine.settings
        self.sql = sa.create_engine(database.url, poolclass=sa.NullPool)
        self.load, self.injected, self.trouble = Load(self.flows), Counter(), []
        self.caught_with_locks = self.most_at_once = 0
        self._broken = {}  # each target that is under a fault, and that fault's future
        self._allowed = self._live = 0  # how many starts the faults so far call for; runs that have not ended
        self._fed, self._over = [0] * _FEEDERS, threading.Event()
        env = {"BANK_SETTINGS": json.dumps(settings or {}), "CELERY_BROKER_URL": broker_url}
        super().__init__("tests.chaos.app", broker, self.database_proxy.url, env=env)

    def run(self, runs, faults, patience=300):
        """Returns the broken promises. After the last fault, some run must end within each `patience` seconds."""
        self.flows.migrate()
        bank.metadata.create_all(self.sql)
        with self.sql.begin() as connection:
            connection.execute(bank.accounts.insert(), [{"id": n, "total": 0} for n in range(bank.ACCOUNTS)])
        outages.allow_filling(self._database.url, *GROWING_TABLES)
        self.flows.pipelines.save("billing", bank.PIPELINE)
        gap = self.settings.lease / 4
        # At any rate of starts, a fault should find a step or two at work, and the workers should keep up.
        self.env["BANK_DAWDLE"] = min(0.6 * gap * faults / runs, 0.08)
        self.start_workers(3, concurrency=3)
        self._began = time.monotonic()
        with ThreadPoolExecutor(_FEEDERS + 6) as pool:
            try:
                self._feeding = [pool.submit(self._feed, n, runs, runs / faults, gap) for n in range(_FEEDERS)]
                self._rage(pool, runs, faults, gap, patience)
                for future in (*self._broken.values(), *self._feeding):
                    future.result(patience)
            except (AssertionError, TimeoutError) as error:  # the audit may tell why
                self.trouble.append(f"storm: it stopped early at {error!r}")
            finally:
                self._over.set()
        self._wait_for_endings(patience)
        self._note_exits(self.workers)
        self._say(f"{self._progress()}  auditing")
        with self.sql.connect() as connection:
            found = audit.violations(connection, self.flows, self.load.started())
            return self.trouble + list(itertools.islice(found, _MOST_LISTED))

    def _rage(self, pool, runs, faults, gap, patience):
        deck, hand, share = deal(faults, self.random), [], runs / faults
        for number in range(faults):
            hand = hand or deck[number : number + _HAND]
            rig.eventually(lambda: self._keeps_up(share), patience, interval=0.5, message="the runs to keep up")
            self._allowed = runs * (number + 1) // faults
            # After a wait for a target, the next faults follow more closely.
            due = self._began + gap * (number + self.random.uniform(0.2, 0.8))
            time.sleep(max(due - time.monotonic(), gap / 3))
            fault, targets = rig.eventually(
                lambda h=hand: self._playable(h), patience, interval=0.2, message="a target"
            )
            hand.remove(fault)
            self._inject(pool, number, fault, targets)

    def _wait_for_endings(self, patience):
        """Gives up once no run has ended for that long. The audit names those that are left."""
        fewest, give_up = math.inf, math.inf
        while (live := self._count_live()) and time.monotonic() < give_up:
            if live < fewest:
                fewest, give_up = live, time.monotonic() + patience
            self._say(f"{self._progress()}  waiting for the runs to end")
            with suppress(AssertionError):
                rig.eventually(lambda: self._count_live() == 0, 10, interval=0.5)

    def _playable(self, hand):
        return next(((fault, targets) for fault in hand if (targets := self._free_targets(fault))), None)

    def _feed(self, feeder, runs, share, gap):
        for number in range(feeder, runs, _FEEDERS):
            while number >= self._allowed and not self._over.is_set():
                time.sleep(0.05)
            if self._over.is_set():
                return
            began = time.monotonic()
            self.load.start_numbered(number)
            self._fed[feeder] += 1
            if self._allowed - number <= share:  # else it has fallen behind in an outage
                time.sleep(max(gap * _FEEDERS / share - (time.monotonic() - began), 0))

    def _keeps_up(self, share):
        for feeding in self._feeding:
            if feeding.done():
                feeding.result()
        starts_behind = self._allowed - sum(self._fed)
        return starts_behind <= _STARTS_BEHIND * share and self._count_live() <= max(_RUNS_BEHIND * share, 500)

    def _count_live(self):
        """While the database is away, the last count."""
        query = "SELECT count(*) FROM orchestrator_runs WHERE status IN ('ready', 'running', 'waiting', 'paused')"
        with suppress(sa.exc.DBAPIError), self.sql.connect() as connection:
            self._live = connection.scalar(sa.text(query))
        return self._live

    def _progress(self):
        pools = [worker.container.descendants() for worker in self.workers]
        return (
            f"{time.monotonic() - self._began:5.0f} s {self.load.count:7} started {self._live:5} live "
            f"{_megabytes([psutil.Process()]):4} MB here {_megabytes(itertools.chain(*pools)):4} MB in a child"
        )

    def _free_targets(self, fault):
        for target, future in list(self._broken.items()):
            if future.done():
                self._broken.pop(target).result()
        # One that is still booting has no step to lose.
        workers = [w for w in self.workers if w.hostname() not in self._broken and (w.ready() or not w.running)]
        choices = {
            "worker": self.random.sample(workers, 1) if workers else [],
            "workers": workers if len(workers) == len(self.workers) else [],
            "broker": [self._broker] * (self._broker.name not in self._broken),
            "database": [self._database] * (self._database.name not in self._broken),
        }
        chosen = [choices[kind] for kind in FAULTS[fault][0]]
        return [target for targets in chosen for target in targets] if all(chosen) else None

    def _inject(self, pool, number, fault, targets):
        self._note_exits([target for target in targets if target in self.workers])
        names = [target.hostname() if target in self.workers else target.name for target in targets]
        self._say(f"{self._progress()}  {number + 1:3}. {fault.__name__}: {', '.join(names)}")
        self._broken |= dict.fromkeys(names, pool.submit(fault, self, *targets))
        self.injected[fault.__name__] += 1
        self.most_at_once = max(self.most_at_once, sum(not future.done() for future in set(self._broken.values())))

    def _note_exits(self, workers):
        for worker in workers:
            if not worker.running:
                if not _found_its_name_taken(worker):
                    self.trouble.append(f"exit: {worker.hostname()} ended by itself\n{worker.container.tail()}")
                worker.start()

    def teardown(self):
        super().teardown()
        self.flows.engine.environment.sender.close()
        self.flows.engine.database.close()
        self.load.close()
        self._proxies.close()


def _found_its_name_taken(worker):
    """Celery refuses to start while RabbitMQ holds a connection under that name, as it may behind a stuck proxy."""
    since_start = worker.logs().rpartition("[tasks]")[2]
    return "RESOURCE_LOCKED" in since_start and " ready." not in since_start


def _megabytes(processes):
    """The memory of the largest."""
    most = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            most = max(most, process.memory_info().rss)
    return most // 2**20
