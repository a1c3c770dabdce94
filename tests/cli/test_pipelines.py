"""`pipeline …`, and what keeps `serve` from starting."""

import json
import socket

import httpx
import pytest

from tests.rig import Process, free_port
from tests.web.test_tutorial import ORCHESTRATOR

GOOD = "# 안녕\ntasks: [{type: core/pass}]\n"
FILES = {"Month end.yaml": GOOD, "bad.yaml": "tasks:\n- type: io/prnt\n\n  timeout: 5\n", "other/bad.yml": GOOD}


@pytest.fixture(autouse=True)
def files(project):
    project(FILES)


def test_a_file_is_added_listed_and_shown(cli):
    assert cli("pipeline", "add", "Month end.yaml", "--every", "1h").stdout == "Saved Month-end as version 1.\n"
    cli("pipeline", "add", "-", "--id", "Month-end", "--inactive", input=GOOD + "label: second\n")
    (listed,) = cli.json("pipeline", "list")
    assert (listed["version"], listed["active"], listed["schedule"]) == (2, False, "1h")
    assert cli("pipeline", "list").stdout.splitlines()[1].split()[:5] == ["Month-end", "2", "no", "every", "1h"]
    assert cli("pipeline", "show", "Month-end", "--version", 1).stdout == GOOD


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["Month end.yaml", "bad.yaml"], "bad.yaml:2: "), (["bad.yaml", "other/bad.yml"], "same id"), (["-"], "--id")],
)
def test_one_wrong_file_saves_none(cli, arguments, cause):
    assert cause in cli("pipeline", "add", *arguments, code=2).stderr
    assert cli.json("pipeline", "list") == []


def test_validate_names_the_file_and_line_of_each_fault(cli):
    assert cli("pipeline", "validate", "Month end.yaml").stdout == ""
    lines = cli("pipeline", "validate", "Month end.yaml", "bad.yaml", code=2).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["bad.yaml:2:", "bad.yaml:4:"]
    assert [fault["line"] for fault in cli.json("pipeline", "validate", "bad.yaml", code=2)] == [2, 4]


def test_a_warning_is_shown_and_stops_nothing(cli):
    text = "tasks:\n- type: io/print\n  text: ${nmae}\n"
    checked = cli("pipeline", "validate", "-", input=text)
    assert (checked.stdout[:20], checked.stderr) == ("-:3: warning: 'nmae'", "0 faults and 1 warning in 1 file.\n")
    assert "warning: 'nmae'" in cli("pipeline", "add", "-", "--id", "job", input=text).stderr


def test_a_pipeline_is_turned_off_and_on_rerun_and_deleted(cli, flows):
    cli("pipeline", "add", "Month end.yaml")
    job = flows.pipelines.start("Month-end", {"n": 1})
    flows.cancel(job.id, force=True)
    cli("pipeline", "deactivate", "Month-end")
    assert not flows.pipelines.get("Month-end").active
    cli("pipeline", "activate", "Month-end")
    again = flows.get(cli("pipeline", "rerun", job.id).stdout.strip())
    assert again.state["inputs"] == {"n": 1}
    flows.cancel(again.id, force=True)
    cli("pipeline", "delete", "Month-end")
    assert cli.json("pipeline", "list") == []


def test_the_schema_has_the_applications_handlers(cli, flows):
    flows.handler("shop/tax")(lambda net: net)
    assert "shop/tax" in json.dumps(json.loads(cli("pipeline", "schema").stdout))


@pytest.mark.parametrize("command", ["serve", "dev"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_beyond_loopback_a_server_needs_a_token(cli, command, host):
    assert "ORCHESTRATOR_TOKEN" in cli(command, "--host", host, code=2).stderr


def test_a_weak_token_and_a_taken_port_are_each_one_line(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on 127.0.0.1" in cli("serve", "--port", taken.getsockname()[1], code=3).stderr
    monkeypatch.setenv("ORCHESTRATOR_TOKEN", "secret")
    assert "at least 16" in cli("serve", code=3).stderr


def test_a_real_server_on_every_interface_wants_its_token_and_bounds_a_request(tmp_path):
    port, token = free_port(), "a-token-for-these-tests"
    command = [*ORCHESTRATOR, "dev", "--host", "0.0.0.0", "--port", port]
    with (
        Process(command, cwd=tmp_path, env={"ORCHESTRATOR_TOKEN": token}, ready_log="Serving") as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        assert [client.get(path).status_code for path in ("/healthz", "/metrics", "/")] == [200, 401, 401]
        with socket.create_connection(("127.0.0.1", port), timeout=60) as raw:
            head = (
                f"POST /api/v1/wfw/run HTTP/1.1\nHost: x\nAuthorization: Bearer {token}\nContent-Length: {10**12}\n\n"
            )
            raw.sendall(head.replace("\n", "\r\n").encode())
            assert raw.recv(100).startswith(b"HTTP/1.1 413")
        assert token not in server.logs()


def test_a_text_input_keeps_the_spelling_of_a_number(cli, flows, bare_cli, project):
    text = "inputs: [{name: v, type: string}]\ntasks: [{type: core/pass}]\noutputs: [{name: v, value: '${v}'}]\n"
    project({"p.yaml": text})
    flows.pipelines.save("p", text)
    assert cli.json("start", "p", '{"v": 3.10}')["state"]["inputs"] == {"v": "3.10"}
    assert json.loads(bare_cli("run", "p.yaml", '{"v": 3.10}').stdout) == {"v": "3.10"}
