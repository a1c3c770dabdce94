"""Starts runs at a steady rate while faults begin at a steady rate, then waits for the runs to end."""

import json
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random

import sqlalchemy as sa

from orchestrator.errors import InvalidTransition
from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig
from tests.chaos import audit, bank
from tests.chaos.faults import FAULTS, GROWING_TABLES, deal
from tests.rig import outages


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
        self.started, self.injected, self.trouble = [], Counter(), []
        self.caught_with_locks = self.most_at_once = 0
        self._broken = {}  # each target that is under a fault, and that fault's future
        self._allowed, self._over = threading.Semaphore(0), threading.Event()
        env = {"BANK_SETTINGS": json.dumps(settings or {}), "CELERY_BROKER_URL": broker_url}
        super().__init__("tests.chaos.app", broker, self.database_proxy.url, env=env)

    def run(self, runs, faults, patience=300):
        """Returns the broken promises. Runs get `patience` seconds to end after the last fault."""
        self.flows.migrate()
        bank.metadata.create_all(self.sql)
        with self.sql.begin() as connection:
            connection.execute(bank.accounts.insert(), [{"id": n, "total": 0} for n in range(bank.ACCOUNTS)])
        outages.allow_filling(self._database.url, *GROWING_TABLES)
        self.start_workers(3, concurrency=3)
        gap, self._began = self.settings.lease / 3, time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            try:
                feeding = pool.submit(self._feed, runs, gap * faults / runs)
                for number, fault in enumerate(deal(faults, self.random)):
                    targets = rig.eventually(lambda f=fault: self._free_targets(f), patience, interval=0.2)
                    self._allowed.release(-(-runs // faults))
                    time.sleep(gap * self.random.uniform(0.2, 0.8))
                    self._inject(pool, number, fault, targets)
                    time.sleep(gap / 2)
                for fault in self._broken.values():
                    fault.result(patience)
                feeding.result(patience)
            finally:
                self._over.set()
        with suppress(AssertionError):  # the audit names them
            rig.eventually(self._all_ended, patience, interval=0.5)
        self._note_exits(self.workers)
        with self.sql.connect() as connection:
            return self.trouble + audit.violations(connection, self.started)

    def _feed(self, runs, interval):
        for number in range(runs):
            while not self._allowed.acquire(timeout=0.5):
                if self._over.is_set():
                    return
            began, flow = time.monotonic(), bank.flow_for(number)
            run = self._persist(self.flows.start, flow, key=number, on_duplicate="ignore")
            self.started.append(run.id)
            if isinstance(flow, bank.Approval):
                with suppress(InvalidTransition):  # a try that seemed to fail had gone through
                    self._persist(self.flows.signal, run.id, "approved", dedupe="once")
            time.sleep(max(interval - (time.monotonic() - began), 0))

    def start_extra(self, number, **options):
        """Start a run besides those of the steady rate, and return its id."""
        key = uuid.uuid4().hex
        run = self._persist(self.flows.start, bank.Transfer(number=number), key=key, on_duplicate="ignore", **options)
        self.started.append(run.id)
        return run.id

    def wait_for_end(self, run_id):
        rig.eventually(lambda: self._persist(self.flows.get, run_id).status.ended, 300, interval=0.2)

    def _persist(self, call, *arguments, **options):
        return rig.eventually(lambda: [call(*arguments, **options)], 300, ignoring=DatabaseUnavailable, interval=0.3)[0]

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
        self._say(f"{time.monotonic() - self._began:5.0f} s  {number + 1:3}. {fault.__name__}: {', '.join(names)}")
        self._broken |= dict.fromkeys(names, pool.submit(fault, self, *targets))
        self.injected[fault.__name__] += 1
        self.most_at_once = max(self.most_at_once, sum(not future.done() for future in set(self._broken.values())))

    def _note_exits(self, workers):
        for worker in workers:
            if not worker.running:
                self.trouble.append(f"exit: {worker.hostname()} ended by itself\n{worker.container.tail()}")
                worker.start()

    def _all_ended(self):
        with self.sql.connect() as connection:
            return not connection.scalar(sa.text("SELECT count(*) FROM orchestrator_runs WHERE ended_at IS NULL"))

    def teardown(self):
        super().teardown()
        self.flows.engine.environment.sender.close()
        self.flows.engine.database.close()
        self._proxies.close()
