"""Redis, PostgreSQL and the workers of `worker_app`, with what their steps have noted."""

import json
import os
from contextlib import contextmanager

import redis

from tests import rig
from tests.system import cluster_app as worker_app

FULL = bool(os.environ.get("FULL"))


class Cluster:
    def __init__(self, setup, flows, broker, folder):
        self.setup, self.flows, self.redis, self.folder = setup, flows, broker, folder

    def notes(self, *run_ids):
        lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [note for note in map(json.loads, lines) if note["run"] in run_ids]

    def ended(self, *run_ids, timeout=120):
        """Wait until these runs have ended, and return them."""
        return [
            rig.eventually(
                lambda run_id=run_id: self.flows.get(run_id), timeout, until=lambda run: run.status.ended, interval=0.1
            )
            for run_id in run_ids
        ]

    def worker(self, note):
        return next(worker for worker in self.setup.workers if worker.hostname() == note["worker"])


@contextmanager
def cluster(folder):
    (folder / "notes").touch()
    with rig.redis_broker() as broker, rig.postgres_database() as url, redis.Redis.from_url(broker.url) as client:
        flows = worker_app.build(broker.url, url)
        flows.migrate()
        with flows.app, rig.Setup(worker_app.__name__, broker, url, env={"FEATURES_FOLDER": str(folder)}) as setup:
            yield Cluster(setup, flows, client, folder)
        flows.engine.database.close()
