"""One deployment of the shop: its workers, a client, and what its steps have left behind."""

import json
import os
import time
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig
from tests.system import shop

# The defaults, about three times as fast. A heartbeat may still be over three seconds late on a busy machine.
QUICK = {"lease": 5, "heartbeat": 0.5, "sweep_interval": 0.25, "resend_after": 1}
DEFAULTS = {}
FULL = os.environ.get("FULL") == "1"
SIZED = DEFAULTS if FULL else QUICK


class Note(NamedTuple):
    run_id: str
    what: str
    pid: int
    at: float
    key: str


class Site(rig.Setup):
    def __init__(self, broker, database_url, folder, settings=QUICK, conf=None, broker_url=None):
        self.folder, conf = folder, conf or {}
        broker_url = broker_url or broker.url
        self.flows = shop.build(broker_url, database_url, conf, settings)
        env = {"SHOP_FOLDER": folder, "SHOP_CONF": json.dumps(conf), "SHOP_SETTINGS": json.dumps(settings)}
        env["CELERY_BROKER_URL"] = broker_url
        super().__init__("tests.system.app", broker, database_url, env=env)
        self.flows.migrate()
        self.sql = sa.create_engine(database_url, poolclass=sa.NullPool)
        shop.metadata.create_all(self.sql)
        with self.sql.begin() as connection:
            connection.execute(shop.account.insert().values(id=1, total=0))
        (folder / "notes").touch()

    def teardown(self):
        super().teardown()
        self.flows.engine.environment.sender.close()
        self.flows.engine.database.close()

    def start_pools(self, *pools):
        """A worker of each pool, on a queue of the pool's name."""
        workers = {pool: self.start_worker(pool=pool, queues=[pool], wait=False) for pool in pools}
        for worker in workers.values():
            worker.container.wait_until_ready()
        return workers

    def start(self, flow, **options):
        return self.flows.start(flow, **options).id

    def open(self, gate):
        (self.folder / gate).touch()

    def notes(self, run_id=None, what=None):
        lines = [line.split() for line in (self.folder / "notes").read_text().split("\n")[:-1]]
        notes = [Note(run, step, int(pid), float(at), key) for run, step, pid, at, key in lines]
        return [note for note in notes if run_id in (None, note.run_id) and what in (None, note.what)]

    def began(self, run_id):
        return [note.what for note in self.notes(run_id)]

    def wait_for_step(self, run_id, what, count=1, timeout=90):
        """Wait until a step has begun `count` times, and return the note of that time."""
        __tracebackhide__ = True
        notes = rig.eventually(
            lambda: self.notes(run_id, what), timeout, until=lambda seen: len(seen) >= count, interval=0.05
        )
        return notes[count - 1]

    def wait_for(self, run_id, status="finished", timeout=90):
        __tracebackhide__ = True
        run = rig.eventually(
            lambda: self.flows.get(run_id),
            timeout,
            until=lambda run: run.status == status or run.status.ended,
            ignoring=DatabaseUnavailable,
            interval=0.1,
        )
        assert run.status == status, run.reason
        return run

    def attempts(self, run_id):
        return [(entry.step, entry.outcome) for entry in self.flows.history(run_id) if entry.kind == "attempt"]

    def query(self, statement, **values):
        with self.sql.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def ledger(self, run_id):
        return sorted(step for (step,) in self.query("SELECT step FROM ledger WHERE run_id = :id", id=run_id))

    def sends(self, run_id):
        return self.query("SELECT sends FROM orchestrator_runs WHERE id = :id", id=run_id)[0][0]

    def assert_completes_once(self, run_id):
        """An `Order` finishes with one checkpoint and one ledger row for each step."""
        __tracebackhide__ = True
        state = self.wait_for(run_id).state
        assert state["done"] == ["reserve", "charge", "ship"]
        assert [step for step, outcome in self.attempts(run_id) if outcome == "done"] == state["done"]
        assert self.ledger(run_id) == ["charge", "reserve", "ship"][not state["books"] :]

    def outlast_the_lease(self):
        """Return once a sweeper would have given up on any attempt that is not being renewed."""
        settings = self.flows.engine.settings
        time.sleep(settings.lease + 2 * settings.heartbeat + 1)
