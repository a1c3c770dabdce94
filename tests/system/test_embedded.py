import sys
import threading
from collections import Counter

import pytest

from orchestrator import Flow, Orchestrator, step
from orchestrator.errors import RunPaused
from orchestrator_stores.errors import ConfigurationError
from tests import rig


def test_a_restart_of_the_process_resumes_its_running_queued_and_sleeping_runs(tmp_path):
    def began():
        return Counter(line.split()[1] for line in (tmp_path / "notes").read_text().splitlines())

    command = [sys.executable, "-m", "tests.system.embedded_shop"]
    with rig.Process(command, cwd=tmp_path, env={"SHOP_FOLDER": tmp_path, "PYTHONPATH": rig.ROOT}) as program:
        rig.eventually(lambda: began()["hold"] == 2, ignoring=FileNotFoundError)
        program.kill()
        (tmp_path / "go").touch()
        program.start()

        assert program.wait() == 0
        assert "finished: 4" in program.logs()
    assert began() == {"plan": 1, "remind": 1, "hold": 5}


class Greet(Flow):
    exits: bool = False

    @step(queue="greetings")
    def greet(self, ctx):
        if self.exits:
            sys.exit(1)
        return ctx.finish("hello")


@pytest.fixture
def flows(sqlite_url):
    flows = Orchestrator(database=sqlite_url)
    flows.register(Greet)
    return flows


def test_a_worker_can_be_entered_again_and_leaves_no_sweeper_behind(flows):
    threads = set(threading.enumerate())
    for _ in range(2):
        early = flows.start(Greet())
        with flows.worker():
            assert [flows.result(run.id, timeout=60) for run in (early, flows.start(Greet()))] == ["hello"] * 2
            with pytest.raises(ConfigurationError, match="already has a harness or a worker"), flows.worker():
                pass

    left = {thread.name for thread in set(threading.enumerate()) - threads}
    assert not left & {"orchestrator-sweeper", "orchestrator-lease", "orchestrator-worker"}


def test_it_runs_what_another_process_starts(flows, sqlite_url):
    other = Orchestrator(database=sqlite_url)
    other.register(Greet)

    with flows.worker():
        assert other.result(other.start(Greet()).id, timeout=60) == "hello"


def test_a_step_that_exits_does_not_end_the_application(flows):
    with flows.worker():
        with pytest.raises(RunPaused, match="SystemExit"):
            flows.result(flows.start(Greet(exits=True)).id, timeout=60)
        assert flows.result(flows.start(Greet()).id, timeout=60) == "hello"


def test_a_run_without_a_worker_says_how_to_get_one(sqlite_url):
    flows = Orchestrator(database=sqlite_url, resend_after=0.1)
    flows.register(Greet)

    with pytest.raises(TimeoutError, match=r"with flows\.worker\(\)"):
        flows.result(flows.start(Greet()).id, timeout=0.3)
