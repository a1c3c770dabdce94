"""A deploy from 0.1.0, whose code comes from the git history, on real workers and while runs come and go."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests import rig
from tests.compatibility import billing, release
from tests.compatibility.recording import connect

REFUNDED = "19.90 2026-03-28T09:00:00+01:00"
RESULTS = {"Refund": [REFUNDED], "Invoice": [[1, 2, 3]], "Sync": [1, 2], "Statement": [[REFUNDED, 1, 2, 3]]}
ENTRIES = {
    "Refund": ["ask", "pay", "review yes"],
    "Invoice": ["collect 1", "collect 2", "collect 3"],
    "Sync": ["push"],
    "Statement": ["join", "split"],
}

pytestmark = [
    pytest.mark.full_size,
    pytest.mark.skipif(os.environ.get("FULL") != "1", reason="It takes minutes. Set FULL=1."),
]


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("old"))


class Deployment:
    """Workers and callers of both versions on one broker and one database."""

    def __init__(self, stack, broker, url, old_code, folder):
        self.stack, self.url, self.folder, self.processes = stack, url, folder, []
        self.setup = stack.enter_context(
            rig.Setup("tests.compatibility.billing", broker, url, env={"BILLING_FOLDER": folder})
        )
        self.places = {
            "old": {"cwd": old_code, "env": {**self.setup.env, "PYTHONPATH": release.python_path(old_code)}},
            "new": {"cwd": rig.ROOT, "env": self.setup.env},
        }
        with connect(url) as connection:
            billing.metadata.create_all(connection)

    def call(self, version, code):
        place = self.places[version]
        env = {**os.environ, **{name: str(value) for name, value in place["env"].items()}}
        program = f"from tests.compatibility.billing import *; assert VERSION == {version!r}; {code}"
        subprocess.run([sys.executable, "-c", program], cwd=place["cwd"], env=env, check=True)

    def start_worker(self, version):
        self.processes.append(self.setup.start_worker(**self.places[version]))
        return self.processes[-1]

    def start_caller(self, version):
        command = [sys.executable, "-m", "tests.compatibility.billing", self.folder / f"stop-{version}"]
        caller = rig.Process(command, ready_log=f"The {version} caller is ready", **self.places[version])
        self.processes.append(self.stack.enter_context(caller))
        return caller

    def stop_caller(self, version, caller):
        (self.folder / f"stop-{version}").touch()
        assert caller.wait() == 0

    def query(self, statement):
        with connect(self.url) as connection:
            return connection.exec_driver_sql(statement).all()

    def let_runs_finish(self, count=80):
        def finished():
            return self.query("SELECT count(*) FROM orchestrator_runs WHERE status = 'finished'")[0][0]

        goal = finished() + count
        rig.eventually(finished, 180, until=lambda number: number >= goal, interval=0.3)


@pytest.mark.parametrize("order", ["as the manual says", "callers before the last worker"])
@pytest.mark.parametrize("database", ["postgres_url", "mysql_url"])
def test_runs_in_flight_outlive_the_deploy(request, redis_server, old_code, tmp_path, database, order):
    url = request.getfixturevalue(database)
    with ExitStack() as stack:
        site = Deployment(stack, redis_server, url, old_code, tmp_path)
        site.call("old", "flows.migrate(); start_runs(flows, 'slow-1'); start_runs(flows, 'slow-2')")
        old_worker, old_caller = site.start_worker("old"), site.start_caller("old")
        site.let_runs_finish(30)

        site.call("new", "flows.migrate()")
        site.let_runs_finish(30)
        site.start_worker("new")
        site.let_runs_finish()
        if order == "as the manual says":
            assert old_worker.stop() == 0
            site.let_runs_finish()
            new_caller = site.start_caller("new")
        else:
            new_caller = site.start_caller("new")
            site.let_runs_finish()
            assert old_worker.stop() == 0
        site.call("old", "answer(flows, 'slow-1')")
        site.let_runs_finish()
        site.stop_caller("old", old_caller)
        site.stop_caller("new", new_caller)

        flows = billing.build(redis_server.url, url)

        def still_live():
            billing.answer(flows, "")
            return flows.runs(status=["ready", "running", "waiting", "paused"], limit=None)

        rig.eventually(still_live, 90, until=lambda runs: not runs, interval=0.5)
        entries, versions = defaultdict(list), defaultdict(set)
        for run_id, entry, version in site.query("SELECT run_id, entry, version FROM ledger"):
            entries[run_id].append(entry)
            versions[run_id].add(version)
        runs = flows.runs(limit=None)
        for run in runs:
            assert run.status == "finished", run
            if run.flow != "celery.task":
                assert run.result in RESULTS[run.flow], run
                assert sorted(entries[run.id]) == ENTRIES[run.flow], run
        shared = [run.flow for run in runs if versions[run.id] == {"old", "new"}]
        print(f"\n{len(runs)} runs, of which {len(shared)} had steps on both versions")
        assert set(shared) == {"Refund", "Invoice", "Statement"}
        assert site.query("SELECT run_id FROM orchestrator_history WHERE outcome IN ('error', 'crashed')") == []
        assert [line for each in site.processes for line in re.findall(r".*(?:ERROR|Traceback).*", each.logs())] == []
