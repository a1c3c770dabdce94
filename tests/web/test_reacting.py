"""The routes that ask, stream, debounce, wake, patch and erase."""

import json
import logging
import sys

import httpx
import pytest

from tests.parcels import CARD, FORGERY, Parcel
from tests.rig import Process, free_port

RUNS = "/api/v1/runs"
NOWHERE = "01900000-0000-7000-8000-000000000000"


@pytest.fixture
def run(flows, h):
    flows.register(Parcel)
    made = flows.start(Parcel(number=1), hero=("Customer", 7))
    h.drain()
    return made.id


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    blocks = [[line.split(": ", 1) for line in block.splitlines()] for block in reply.text.split("\n\n") if block]
    assert all([name for name, _ in block] == ["id", "event", "data"] for block in blocks)
    updates = [json.loads(dict(block)["data"]) for block in blocks]
    assert [(each["cursor"], each["kind"]) for each in updates] == [(block[0][1], block[1][1]) for block in blocks]
    return updates


def test_each_answer_to_an_ask_has_its_status_and_is_masked(client, flows, h, run):
    def ask(country, **more):
        reply = client.post(f"{RUNS}/{run}/ask", json={"name": "move", "payload": {"country": country}, **more})
        return reply.status_code, reply.json()

    moved = (200, {"reply": {"country": "ES", "note": "paid by [redacted]"}})
    assert ask("ES") == moved
    assert ask("AQ") == (422, {"error": "Rejected", "message": "[redacted] cannot pay for that."})
    assert ask("ES", timeout=61)[0] == ask("ES", timeout=None)[0] == ask(5)[0] == 400
    flows.pause(run)
    status, body = ask("ES", dedupe="a", timeout=0)
    assert (status, body["error"]) == (202, "TimeoutError")
    flows.resume(run)
    assert ask("FR", dedupe="a") == moved
    flows.cancel(run, force=True)
    status, body = ask("ES")
    assert (status, body["error"]) == (409, "StaleSignal")
    assert [entry.by for entry in flows.history(run) if entry.kind == "signal"] == ["local"] * 3


def test_a_stream_goes_on_from_its_last_event_and_stops_after_the_ending(client, flows, h, run):
    url = f"{RUNS}/{run}/stream"
    first = events(client.get(url))
    assert [each["value"] for each in first] == [{"visit": 1}, FORGERY, "paid by [redacted]", {"visit": 2}]
    assert events(client.get(url, params={"after": first[0]["cursor"]})) == first[1:]
    assert events(client.get(url, params={"after": first[-1]["cursor"]})) == []
    flows.wake(run)
    h.drain()
    (last,) = events(
        client.get(url, params={"after": first[0]["cursor"]}, headers={"Last-Event-ID": first[-1]["cursor"]})
    )
    assert (last["kind"], last["value"]["status"]) == ("ended", "finished")
    assert client.get(url, headers={"Last-Event-ID": last["cursor"]}).status_code == 204


def test_a_stream_that_cannot_begin_is_an_ordinary_problem(client, run):
    replies = [client.get(f"{RUNS}/{NOWHERE}/stream"), client.get(f"{RUNS}/{run}/stream?after=x")]
    replies.append(client.get(f"{RUNS}/{run}/stream", headers={"Last-Event-ID": f"{run[-8:]}-1-0-99-0"}))
    assert [(each.status_code, each.json()["error"]) for each in replies] == [
        (404, "RunNotFound"),
        (400, "InvalidInput"),
        (400, "InvalidInput"),
    ]


def test_a_real_server_streams_as_it_happens_and_closes_streams_to_shut_down(tmp_path):
    (tmp_path / "post.py").write_text(
        "from orchestrator import Orchestrator\nfrom tests.parcels import Parcel\n"
        f"flows = Orchestrator(database='sqlite:///{tmp_path}/post.db')\nflows.register(Parcel)\n"
    )
    port = free_port()
    command = [sys.executable, "-m", "orchestrator.cli", "-A", tmp_path / "post.py", "dev", "--port", port]
    with (
        Process(command, ready_log="Serving") as dev,
        httpx.Client(base_url=f"http://127.0.0.1:{port}{RUNS}", timeout=60, trust_env=False) as http,
    ):
        start = {"flow": "Parcel", "state": {"number": 1}}
        woken, asleep = (http.post(f"http://127.0.0.1:{port}{RUNS}", json=start).json()["id"] for _ in range(2))
        with http.stream("GET", f"/{woken}/stream") as one, http.stream("GET", f"/{asleep}/stream") as other:
            lines = one.iter_lines()
            assert any('"step": "ship"' in line for line in lines)
            assert http.post(f"/{woken}/wake").status_code == 200
            assert "event: ended" in list(lines)
            dev.stop()
            # A stream that the server gave up waiting for would be cut short, which raises here.
            assert b"event: ended" not in other.read().splitlines()
        assert dev.wait() == 0
        assert "Traceback" not in dev.logs()


def test_starts_are_debounced(client, flows, run):
    start = {"flow": "Parcel", "key": "k", "debounce": 60, "max_wait": 10}
    first, second = (client.post(RUNS, json={**start, "state": {"number": n}}).json() for n in (1, 2))
    assert (second["id"], second["state"]["number"]) == (first["id"], 2)
    waiting = flows.get(first["id"])
    assert (waiting.due_at - waiting.created_at).total_seconds() == 10


def test_a_pipelines_starts_are_debounced_into_the_latest_version(client, flows, h):
    def start(tasks, number):
        flows.pipelines.save(
            "job", "inputs: [{name: number, type: integer}]\noutputs: [{name: n, value: '${n}'}]\n" + tasks
        )
        body = {"flow": "pipeline:job", "state": {"number": number}, "key": "k", "debounce": 60}
        return client.post(RUNS, json=body).json()["id"]

    old = "pre: [{type: io/print, text: a}]\ntasks: [{type: core/var, value: 0, output: n}]"
    new = "tasks: [{type: core/var, value: '${number}', output: m}, {type: core/var, value: '${m}', output: n}]"
    (only,) = {start(old, 1), start(new, 2)}
    h.drain()
    assert not flows.get(only).status.ended
    assert h.speedrun(only).result == {"n": 2}


def test_a_run_is_patched_and_woken_in_the_callers_name(connect, flows, h, run):
    client = connect(auth=lambda request: "support")
    assert client.post(f"{RUNS}/{run}/patch", json={"changes": {"number": "x"}}).status_code == 400
    patched = client.post(f"{RUNS}/{run}/patch", json={"changes": {"country": "ES"}})
    woken = client.post(f"{RUNS}/{run}/wake")
    h.drain()
    assert flows.result(run)["country"] == woken.json()["state"]["country"] == "ES"
    assert CARD not in patched.text + woken.text
    acts = [(entry.outcome, entry.by) for entry in flows.history(run) if entry.kind == "operator"]
    assert acts == [("patched", "support"), ("woken", "support")]


def test_runs_are_woken_by_a_filter(client, flows, h, run):
    assert client.post(f"{RUNS}/wake", json={}).status_code == 400
    for dry_run, done, status in ((True, [], "ready"), (False, [run], "finished")):
        reply = client.post(f"{RUNS}/wake", json={"hero": ["Customer", 7], "dry_run": dry_run})
        h.drain()
        assert reply.json() == {"dry_run": dry_run, "matched": [run], "done": done, "refused": {}}
        assert flows.get(run).status == status
    assert [entry.by for entry in flows.history(run) if entry.kind == "operator"] == ["local"]


def test_erasing_a_live_run_needs_force_and_is_logged(client, flows, run, caplog):
    caplog.set_level(logging.INFO, "orchestrator")
    other, url = flows.start(Parcel(number=2)).id, f"{RUNS}/erase"
    assert client.post(url, json={"force": True}).status_code == 400
    assert client.post(url, json={"id": run}).status_code == 409
    assert client.post(url, json={"id": run, "force": True, "dry_run": True}).json() == {"dry_run": True, "runs": 1}
    assert client.post(url, json={"hero": ["Customer", 7], "force": True}).json() == {"dry_run": False, "runs": 1}
    assert [each.id for each in flows.runs()] == [other]
    assert caplog.messages.count("'local' erased 1 run.") == 1
