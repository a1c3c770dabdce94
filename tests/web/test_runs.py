"""The routes for runs of any flow, and those that machines poll."""

from starlette.testclient import TestClient

from orchestrator import Orchestrator
from orchestrator.web import create_app
from tests.rig import free_port

RUNS = "/api/v1/runs"
IBAN = "DE02120300000000202051"
PAYOUT = {"flow": "Payout", "state": {"amount": 5, "iban": IBAN}}


def test_a_run_is_started_operated_and_read_with_its_secrets_masked(client, h):
    replies = []

    def post(path, **body):
        replies.append(client.post(RUNS + path, json=body or None))
        assert replies[-1].status_code == 200, replies[-1].text
        h.drain()
        return replies[-1].json()

    first = post("", **PAYOUT)["id"]
    assert post(f"/{first}/pause", reason="checking")["reason"] == "checking"
    assert post(f"/{first}/resume")["status"] == "waiting"
    assert post(f"/{first}/signal", name="approval", payload="no", dedupe=1) == {"accepted": True}
    assert post(f"/{first}/signal", name="approval", payload="no", dedupe=1) == {"accepted": False}
    second = post(f"/{first}/restart")["id"]
    post(f"/{second}/skip")
    third = post("", **PAYOUT)["id"]
    assert post(f"/{third}/cancel", force=True)["status"] == "cancelled"

    replies += [client.get(RUNS + path) for path in ("", f"/{first}", f"/{first}/history")]
    listed, shown, history = (reply.json() for reply in replies[-3:])
    assert [(run["status"], run["result"]) for run in listed["runs"]] == [
        ("cancelled", None),
        ("finished", 5),
        ("failed", None),
    ]
    assert shown["reason"] == "[redacted] was refused"
    assert {entry["by"] for entry in history if entry["kind"] == "operator"} == {"local"}
    assert not any(IBAN in reply.text for reply in replies)


def test_a_redacted_value_is_masked_in_an_operators_words_and_in_the_hero(client):
    run = client.post(RUNS, json={**PAYOUT, "hero": ["account", IBAN]}).json()["id"]
    paused = client.post(f"{RUNS}/{run}/pause", json={"reason": f"{IBAN} looks odd"})
    history = client.get(f"{RUNS}/{run}/history")
    assert paused.json()["hero"] == ["account", "[redacted]"]
    assert "[redacted] looks odd" in history.text
    assert IBAN not in paused.text + history.text


def test_runs_are_filtered_and_paged(client):
    ids = [client.post(RUNS, json={**PAYOUT, "hero": ["order", number]}).json()["id"] for number in range(3)]
    page = client.get(RUNS, params={"limit": 2, "status": ["ready", "paused"]}).json()
    rest = client.get(RUNS, params={"limit": 2, "after": page["next"]}).json()
    assert ([run["id"] for run in page["runs"] + rest["runs"]], rest["next"]) == (ids[::-1], None)
    assert [run["id"] for run in client.get(f"{RUNS}?hero_type=order&hero_id=1").json()["runs"]] == [ids[1]]


def test_each_refusal_has_its_status(client):
    run_id = client.post(RUNS, json={**PAYOUT, "key": 7}).json()["id"]
    duplicate = client.post(RUNS, json={**PAYOUT, "key": "7"})
    assert (duplicate.status_code, duplicate.json()["run_id"]) == (409, run_id)
    for path, body, status, error in [
        ("", {"flow": "Payuot"}, 404, "UnknownFlow"),
        ("", {"flow": "Payout"}, 400, "StateError"),
        ("/nothing/pause", {}, 404, "RunNotFound"),
        (f"/{run_id}/resume", {}, 409, "InvalidTransition"),
        (f"/{run_id}/signal", {"name": "aproval"}, 400, "UnknownSignal"),
        (f"/{run_id}/cancel", {"froce": True}, 400, "InvalidInput"),
    ]:
        reply = client.post(RUNS + path, json=body)
        assert (reply.status_code, reply.json()["error"]) == (status, error)


def test_a_start_with_a_dedupe_happens_once_and_a_signal_names_its_sender(flows, client):
    first, second = (client.post(RUNS, json={**PAYOUT, "dedupe": "event-1"}).json()["id"] for _ in range(2))
    client.post(f"{RUNS}/{first}/signal", json={"name": "approval"})
    assert first == second and [entry.by for entry in flows.history(first) if entry.kind == "signal"] == ["local"]


def test_a_pipeline_starts_by_its_flow_name(flows, client):
    flows.pipelines.save("job", "tasks: [{type: core/pass}]")
    run = client.post(RUNS, json={"flow": "pipeline:job", "state": {"a": 1}, "queue": "slow"}).json()
    assert (run["state"]["inputs"], run["queue"]) == ({"a": 1}, "slow")


def test_repair_counts_by_cause_and_lists_only_the_first_runs(client, h):
    [client.post(RUNS, json=PAYOUT) for _ in range(101)]
    report = client.post(f"{RUNS}/repair").json()
    assert ([cause["runs"] for cause in report["causes"]], len(report["repaired"])) == ([101], 100)
    assert len(client.post(f"{RUNS}/repair", json={"limit": None}).json()["repaired"]) == 101


def test_repair_sends_a_lost_run_again(client, h):
    run_id = client.post(RUNS, json=PAYOUT).json()["id"]
    h.lose_messages()
    assert client.post(f"{RUNS}/repair", json={"dry_run": True}).json()["repaired"][0]["run_id"] == run_id
    assert h.messages == []
    client.post(f"{RUNS}/repair")
    assert [message.run_id for message in h.messages] == [run_id]


def test_health_metrics_and_the_dump(client):
    client.post(RUNS, json=PAYOUT)
    assert client.get("/healthz").json() == {"status": "ok"}
    assert 'flow="Payout"' in client.get("/metrics").text
    assert len(client.get("/api/v1/dump").json()["runs"]) == 1


def test_without_its_database_the_server_says_so_and_keeps_the_password():
    flows = Orchestrator(database=f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/shop")
    client = TestClient(create_app(flows, auth=lambda request: True))
    health, listed = client.get("/healthz"), client.get(RUNS)
    assert (health.status_code, health.json()) == (503, {"status": "unavailable"})
    assert (listed.status_code, listed.json()["error"], "hunter2" in listed.text) == (503, "DatabaseUnavailable", False)
