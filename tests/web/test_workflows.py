"""Saving pipelines and starting jobs over HTTP."""

from datetime import timedelta

import pytest

CONFIG, RUN = "/api/v1/wfw/config", "/api/v1/wfw/run"
TEXT = "inputs: [{name: count, type: integer, default: 1}]\ntasks: [{type: core/pass}]"
SAVED = {
    "workflowId": "count",
    "workflowName": "수 세기",
    "trigger": "1",
    "scheduler": "",
    "activeYn": "Y",
    "description": "Counts",
    "pipeline": TEXT,
}
AS_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
AS_JSON = {"Content-Type": "application/json"}


def test_a_config_is_saved_and_its_reply_can_be_sent_back(client):
    first = client.post(CONFIG, json=SAVED).json()
    assert first.items() >= {**SAVED, "version": 1}.items()
    assert client.post(CONFIG, json={**first, "pipeline": TEXT + "\n"}).json()["version"] == 2
    assert client.get(f"{CONFIG}/count?version=1").json()["pipeline"] == TEXT
    assert [(each["workflowId"], each["version"]) for each in client.get(CONFIG).json()] == [("count", 2)]


def test_a_stale_save_or_delete_is_refused(client):
    read = client.post(CONFIG, json=SAVED).json()["revision"]
    client.post(CONFIG, json={"workflowId": "count", "activeYn": "N"})
    assert client.post(CONFIG, json={**SAVED, "expectRevision": read}).status_code == 409
    assert client.delete(f"{CONFIG}/count?expectRevision={read}").status_code == 409
    assert client.delete(f"{CONFIG}/count").status_code == 204
    assert client.get(f"{CONFIG}/count").status_code == 404


def test_a_job_is_rerun_and_can_be_read_after_its_pipeline_is_deleted(client, h):
    client.post(CONFIG, json=SAVED)
    old = h.speedrun(client.post(RUN, json={"workflowId": "count", "count": 5}).json()["jobId"])
    client.post(CONFIG, json={**SAVED, "pipeline": TEXT + "\n"})
    new = h.speedrun(client.post(f"/api/v1/wfw/job/{old.id}/rerun").json()["jobId"])
    client.delete(f"{CONFIG}/count")
    job = client.get(f"/api/v1/wfw/job/{new.id}").json()
    assert (job["version"], job["inputs"], job["taskCount"]) == (2, {"count": 5}, 1)


def test_a_read_only_server_gives_no_written_credential(client, connect, h):
    text = "tasks: [{type: core/var, label: 'token=hunter3', value: {Authorization: Bearer hunter2}, output: a}]"
    saved = client.post(CONFIG, json={**SAVED, "pipeline": text, "description": "ftp://me:hunter4@files.test"}).json()
    assert [warning["line"] for warning in saved["warnings"]] == [1]
    assert client.get(f"{CONFIG}/count").json()["pipeline"] == text
    job = h.speedrun(client.post(RUN, json={"workflowId": "count"}).json()["jobId"])
    reader = connect(read_only=True)
    for path in (CONFIG, f"{CONFIG}/count", f"/api/v1/wfw/job/{job.id}", f"/api/v1/runs/{job.id}", "/api/v1/runs"):
        shown = reader.get(path).text
        assert ("hunter" in shown, "[redacted]" in shown) == (False, True), path


def test_a_json_body_loses_no_digit_and_no_name(client, flows):
    client.post(CONFIG, json={**SAVED, "pipeline": "inputs: [{name: v, type: string}]\ntasks: [{type: core/pass}]"})
    body = '{"workflowId": "count", "v": 3.10, "n": 3.10, "deep": [12345678901234567.89]}'
    job_id = client.post(RUN, content=body.encode("utf-16"), headers=AS_JSON).json()["jobId"]
    assert flows.get(job_id).state["inputs"] == {"v": "3.10", "n": 3.1, "deep": ["12345678901234567.89"]}
    assert "twice" in client.post(RUN, content=body.replace('"n"', '"v"'), headers=AS_JSON).json()["message"]


def test_a_repeated_idempotency_key_gets_the_first_job(client):
    client.post(CONFIG, json=SAVED)
    first, again, other = (
        client.post(RUN, json={"workflowId": "count"}, headers={"Idempotency-Key": key}).json() for key in "aab"
    )
    assert first == again != other


def test_an_absent_id_is_made(client):
    made = client.post(CONFIG, json={"pipeline": TEXT}).json()["workflowId"]
    assert client.post(RUN, data={"workflowId": made}).status_code == 200


def test_every_fault_comes_with_its_line(client):
    reply = client.post(CONFIG, json={"pipeline": "tasks:\n- type: io/prnt\n- {type: core/pass, timeout: 5}"})
    assert (reply.status_code, reply.json()["error"]) == (400, "InvalidPipeline")
    assert [fault["line"] for fault in reply.json()["faults"]] == [2, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"trigger": "5"}, "trigger"),
        ({"trigger": "2"}, "needs a scheduler"),
        ({"scheduler": "0 9 * * *"}, "needs trigger 2"),
        ({"trigger": 3, "scheduler": "60"}, "has no unit"),
        ({"activeYN": "N"}, "activeYN"),
        ({"workflowId": "a b"}, "cannot be a pipeline's id"),
        ({"workflowId": None, "pipeline": None}, "needs `pipeline`"),
        ({"description": "a\0"}, "description"),
    ],
)
def test_a_wrong_config_is_refused_with_the_cause(client, change, cause):
    reply = client.post(CONFIG, json=SAVED | change)
    assert reply.status_code == 400
    assert cause in reply.json()["message"]
    assert client.get(CONFIG).json() == []


def test_json_without_its_content_type_is_told_so(client):
    assert "Content-Type: application/json" in client.post(CONFIG, content="{}", headers=AS_FORM).json()["message"]


def test_inactive_stops_the_schedule_and_refuses_jobs(flows, client, h):
    client.post(CONFIG, json=SAVED | {"trigger": "3", "scheduler": "1h"})
    h.advance(timedelta(hours=2))
    assert client.post(CONFIG, json={"workflowId": "count", "activeYn": "N"}).json()["trigger"] == "3"
    h.advance(timedelta(hours=2))
    assert client.post(RUN, data={"workflowId": "count"}).status_code == 409
    assert len(flows.runs()) == 2


@pytest.mark.parametrize(
    "request_",
    [
        {"data": {"workflowId": "count", "count": "3", "who": "한글", "tag": ["a", "b"]}},
        {"params": {"workflowId": "count", "count": "3", "who": "한글", "tag": ["a", "b"]}},
        {"json": {"workflowId": "count", "count": 3, "who": "한글", "tag": ["a", "b"]}},
        {"params": {"workflowId": "count"}, "json": {"count": 3, "who": "한글", "tag": ["a", "b"]}},
        {"content": "workflowId=count&count=3&who=한글&tag=a&tag=b".encode(), "headers": AS_FORM},
        {"data": {"count": "3", "who": "한글", "tag": ["a", "b"]}, "files": {"workflowId": (None, "count")}},
    ],
)
def test_inputs_arrive_alike_however_they_are_sent(flows, client, request_):
    client.post(CONFIG, json=SAVED)
    job = flows.get(client.post(RUN, **request_).json()["jobId"])
    assert (job.status, job.state["inputs"]) == ("ready", {"count": 3, "who": "한글", "tag": ["a", "b"]})


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({}, 400, "workflowId is missing"),
        ({"data": {"workflowId": "cuont"}}, 404, "Did you mean 'count'"),
        ({"data": {"workflowId": "count", "count": "many"}}, 400, "Input 'count'"),
        ({"content": b"workflowId=count&who=%C7%D1", "headers": AS_FORM}, 400, "not UTF-8"),
        ({"content": b"a&" * 2000, "headers": AS_FORM}, 400, "limit of 1,000"),
        ({"content": b"[" * 100_000, "headers": AS_JSON}, 400, "not JSON"),
        ({"content": rb'{"workflowId": "count", "a": NaN}', "headers": AS_JSON}, 400, "Input 'a'"),
        ({"content": rb'{"workflowId": "count", "\ud800": 1}', "headers": AS_JSON}, 400, "surrogate"),
        ({"params": {"workflowId": "count"}, "content": b'{"count": 5}', "headers": AS_FORM}, 400, "application/json"),
        ({"json": ["count"]}, 400, "JSON object"),
        ({"content": b"<a/>", "headers": {"Content-Type": "text/xml"}}, 415, "application/json"),
        ({"files": {"workflowId": ("a.txt", b"count")}}, 400, "files"),
    ],
)
def test_a_wrong_start_is_refused_with_the_cause(flows, client, request_, status, cause):
    client.post(CONFIG, json=SAVED)
    reply = client.post(RUN, **request_)
    assert (reply.status_code, flows.runs()) == (status, [])
    assert cause in reply.json()["message"]
