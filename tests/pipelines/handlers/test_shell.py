import json
import os
import select
import subprocess
import sys

import pytest

from orchestrator.errors import StepTimeout
from orchestrator.pipelines import TaskFailed, TaskRefused


@pytest.fixture
def bash(handlers, perform):
    def run(script, timeout=60, **variables):
        handlers.enable_shell(timeout=timeout, env={"REGION": "kr"})
        env = {name.upper(): "${" + name + "}" for name in variables}
        return perform(json.dumps({"type": "shell/bash", "script": script, "env": env}), **variables)

    return run


def test_a_value_reaches_the_script_as_data(bash, tmp_path):
    text = f"\"; touch {tmp_path}/a; $(touch {tmp_path}/b) '한글"
    assert bash('echo "${TEXT} ${N:-0} $REGION"', text=text, n=[1]) == f"{text} [1] kr"
    assert list(tmp_path.iterdir()) == []


def test_a_jobs_variable_is_never_written_into_the_script(bash):
    with pytest.raises(TaskFailed, match=r"text: unbound variable.*through 'env'"):
        bash("echo ${text}", text="hello")


def test_the_workers_own_variables_are_not_passed_on(bash, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "secret")
    assert bash('echo "${SHOP_PASSWORD:-unset}"') == "unset"


def test_a_caller_cannot_choose_the_names_of_variables(handlers, faults):
    handlers.enable_shell()
    (fault,) = faults("tasks: [{type: shell/bash, script: 'true', env: '${given}'}]")
    assert "Only values may be expressions" in fault.message


def test_the_first_failing_command_fails_the_task(bash):
    with pytest.raises(TaskFailed, match=r"status 3\. no stock"):
        bash("echo no stock >&2; (exit 3) | cat; echo carried on")


def test_a_value_in_env_keeps_its_spelling(handlers, perform):
    handlers.enable_shell()
    assert perform("{type: shell/bash, script: echo $A $B, env: {A: 1.10, B: +49}}") == "1.10 +49"


def test_a_script_and_what_it_started_die_with_their_worker(tmp_path):
    os.mkfifo(tmp_path / "held")
    script = f"exec >{tmp_path}/held; sleep 60 & timeout 60 bash -c 'echo started; sleep 60'"
    program = "import sys; from orchestrator.pipelines.handlers.shell import Shell; Shell(600, {}).bash(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", program, script]) as worker, (tmp_path / "held").open("rb") as held:
        assert held.readline() == b"started\n"
        worker.kill()
        # The pipe ends only once every process that holds it has ended.
        assert select.select([held], [], [], 30)[0] == [held]
        assert held.read() == b""


def test_endless_output_is_refused(bash):
    with pytest.raises(TaskRefused, match="limit"):
        bash("yes")


def test_a_timeout_ends_the_script_and_what_it_started(bash):
    with pytest.raises(StepTimeout):
        bash("sleep 600 & sleep 600", timeout=0.1)
