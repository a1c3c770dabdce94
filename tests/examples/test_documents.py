"""examples/documents.py through its HTTP routes and its page, on a real worker. `-s` prints the race's times."""

import json
import sys
from itertools import islice
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from orchestrator import Orchestrator
from tests import rig
from tests.rig import Process, eventually, free_port, listening
from tests.web.console import stage
from tests.web.console.browsing import watched_page

SCANS = {
    "race": "Race of 2 providers. The rest is left out.",
    "smudged": "Smudged in~voice for 900 cents",
    "torn": "Torn ###",
    "resumed": "Crash and\n\na second start",
    "shown": "Error <b>stays</b> text",
    "reviewed": "Refund of 900 cents",
    "replaced": "Outdated draft",
}


def serving(port, **options):
    command = [sys.executable, "-m", "uvicorn", "examples.documents:api", "--port", str(port)]
    return Process(command, ready_when=lambda: listening(port), **options)


def client_of(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


def upload(client, name, scan):
    return client.put(f"/documents/{name}", json={"scan": scan}).raise_for_status().json()["run"]


def events(client, run_id, after=None):
    """Each server-sent event, as a dict of its fields."""
    with client.stream("GET", f"/runs/{run_id}/tokens", headers={"Last-Event-ID": after} if after else {}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in response.iter_lines():
            if line:
                name, value = line.split(": ", 1)
                fields[name] = json.loads(value) if name == "data" else value
            else:
                yield fields
                fields = {}


def told(stream):
    return [(event["event"], event["data"]) for event in stream]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The documents go through side by side, since each waits for its debounce and some for the slow provider."""
    notes, port = tmp_path_factory.mktemp("notes"), free_port()
    env = {"NOTES": str(notes), "ORCHESTRATOR_HEARTBEAT": "0.5"}
    with (
        rig.redis_broker() as broker,
        rig.postgres_database() as url,
        rig.Setup("tests.examples.documents_app", broker, url, env=env) as setup,
        serving(port, env=setup.env),
        client_of(port) as client,
    ):
        drafts = [upload(client, "race", f"Draft {number}") for number in range(3)]
        runs = {name: upload(client, name, scan) for name, scan in SCANS.items()}
        setup.start_worker(concurrency=2 * len(SCANS))
        flows = Orchestrator(database=url)
        yield SimpleNamespace(client=client, flows=flows, runs=runs, drafts=drafts, notes=notes, port=port)
        flows.engine.database.close()


def in_review(site, run_id):
    return eventually(lambda: site.flows.get(run_id), until=lambda run: (run.step, run.status) == ("review", "waiting"))


def test_repeated_uploads_make_one_run_of_the_last(site):
    assert set(site.drafts) == {site.runs["race"]}
    assert in_review(site, site.runs["race"]).state["summary"] == "Race of 2 providers"
    assert list(site.notes.glob("Draft*")) == []


def test_the_quick_provider_wins_and_the_slow_one_stops_early(site):
    run = in_review(site, site.runs["race"])
    assert run.state["provider"] == "quick"
    children = eventually(
        lambda: {child.state["provider"]: child for child in site.flows.runs(parent=run.id)},
        until=lambda found: all(child.status.ended for child in found.values()),
    )
    assert (children["quick"].status, children["thorough"].status) == ("finished", "cancelled")
    assert [note.name for note in site.notes.glob("Race-*-aborted")] == ["Race-thorough-aborted"]


def test_a_reader_resumes_and_is_told_what_to_drop_after_a_crash(site):
    run_id = site.runs["resumed"]
    first, second = islice(events(site.client, run_id), 2)
    assert told([first, second]) == [("token", "Wrong"), ("token", " start")]
    (site.notes / "Crash").touch()
    again = [("token", token) for token in ("Crash", " and", "\n\na", " second", " start")]
    rest = [("token", " start"), ("drop", 2), *again, ("done", "in review")]
    assert told(events(site.client, run_id, after=first["id"])) == rest
    assert site.flows.get(run_id).state["summary"] == SCANS["resumed"]


def test_the_page_reconnects_and_drops_what_is_void(site):
    with (
        rig.Proxy(f"http://127.0.0.1:{site.port}") as proxy,
        stage.chromium() as browser,
        watched_page(browser) as page,
    ):
        page.goto(f"{proxy.url}/runs/{site.runs['shown']}/")
        expect(page.locator("#summary")).to_have_text("Wrong start")
        proxy.cut()
        (site.notes / "Error").touch()
        expect(page.locator("#status")).to_have_text("in review")
        assert page.locator("#summary").text_content() == SCANS["shown"]


def test_a_quick_answer_that_is_bad_does_not_win(site):
    state = in_review(site, site.runs["smudged"]).state
    assert (state["provider"], state["summary"]) == ("thorough", "Smudged invoice for 900 cents")


def test_two_bad_answers_fail_the_document(site):
    assert told(events(site.client, site.runs["torn"])) == [("done", "failed")]


def test_the_reviewer_gets_a_rejection_and_then_a_reply(site):
    run = in_review(site, site.runs["reviewed"])

    def judge(summary, key):
        reply = site.client.post(f"/runs/{run.id}/verdict", json={"summary": summary}, headers={"Idempotency-Key": key})
        return reply.status_code, reply.json()

    assert judge("Refund of 990 cents", "a") == (422, {"detail": "The document does not mention 990."})
    assert judge("900 cents back", "b") == judge("900 cents back", "b") == (200, {"edited": True})
    assert judge("Too late", "c")[0] == 409
    assert site.flows.result(run.id, timeout=60) == "900 cents back"


def test_an_upload_during_the_review_replaces_the_run(site):
    old = in_review(site, site.runs["replaced"])
    new = in_review(site, upload(site.client, "replaced", "Newer draft"))
    assert (site.flows.get(old.id).status, new.state["summary"]) == ("cancelled", "Newer draft")

    # This race had the worker to itself.
    attempts = {entry.step: entry for entry in site.flows.history(new.id) if entry.outcome in ("spawned", "done")}
    spawned = attempts["race"].ended_at
    loser = next(child for child in site.flows.runs(parent=new.id) if child.state["provider"] == "thorough")
    loser = eventually(lambda: site.flows.get(loser.id), until=lambda child: child.ended_at)
    to_next, to_end = ((time - spawned).total_seconds() for time in (attempts["summarize"].started_at, loser.ended_at))
    print(f"\nFrom the spawn: {to_next:.3f} s to the next step, {to_end:.3f} s to the loser's end")


def test_a_wrong_run_or_cursor_is_refused(site):
    run_id = in_review(site, site.runs["race"]).id
    for other in ("nothing", site.flows.runs(parent=run_id)[0].id):
        assert site.client.get(f"/runs/{other}/tokens").status_code == 404
    assert site.client.get(f"/runs/{run_id}/tokens", headers={"Last-Event-ID": "7"}).status_code == 400


def test_without_servers_it_runs_on_an_embedded_worker(sqlite_url):
    port = free_port()
    with serving(port, env={"ORCHESTRATOR_DATABASE": sqlite_url}), client_of(port) as client:
        stream = events(client, upload(client, "note", "Two words"))
        assert told(stream) == [("token", "Two"), ("token", " words"), ("done", "in review")]
