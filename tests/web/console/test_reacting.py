"""Handlers, streams, races, wake, patch and erase on the console's pages."""

import html
import re

import pytest

from orchestrator import Orchestrator, RunNotFound
from orchestrator.maintenance.describing import Describer
from orchestrator.web.console import stream
from tests.client.test_without_the_code import beside
from tests.display import reacting
from tests.web.console.reader import Reader, dialog, hidden, link, listed, section, steps, words


@pytest.fixture
def flows():
    return reacting.register(Orchestrator())


@pytest.fixture
def started(flows, harness):
    def start(flow):
        run = flows.start(flow)
        harness.drain()
        return run.id

    return start


def handler_form(page, name):
    return hidden(re.search(rf'<form [^>]*aria-label="Signal {name}".*?</form>', page, re.DOTALL)[0])


def filled(page):
    """What a browser would send of the page's inputs."""
    inputs = re.findall(r'<input name="((?:field|secret)\.[^"]*)"[^>]*? value="([^"]*)"', page)
    areas = re.findall(r'<textarea [^>]*?name="([^"]*)"[^>]*>(.*?)</textarea>', page, re.DOTALL)
    return hidden(page) | {name: html.unescape(value) for name, value in inputs + areas}


def emitted(page):
    return [html.unescape(text) for text in re.findall(r'data-from="\w+">([^<]*)', section(page, "stream"))]


@pytest.mark.parametrize(
    ("number", "told"),
    [
        ("4000-0002", 'was sent. The reply: {"saved":"[redacted]","ok":true}'),
        ("5500", "was rejected. We take <b>Visa</b> only."),
    ],
)
def test_a_handler_is_signalled_once_from_any_step_and_its_answer_is_shown(console, harness, started, number, told):
    path = f"/runs/{started(reacting.Dunning())}"
    form = handler_form(console.read(path), "new_card") | {"field.number": number}
    reply = console.post(path, data=form)
    assert "has yet to take it" in reply.text
    assert console.post(path, data=form).status_code == 409
    harness.drain()
    page = console.read(str(reply.url))
    assert f"Your new_card {told}" in words(page)
    assert "4000-0002" not in page
    other = started(reacting.Dunning())
    assert 'id="answer"' not in console.read(f"/runs/{other}", **reply.url.params)


def test_the_graph_shows_the_way_that_a_handler_took(console, flows, harness, started):
    run_id = started(reacting.Dunning())
    assert steps(console.read("/flows/Dunning"))["@paid"] == "on event paid or settled"
    flows.publish("paid")
    harness.drain()
    page = console.read(f"/runs/{run_id}")
    marks = steps(page)
    assert (marks["@paid"], marks["charge"], marks["thank"]) == ("handled 1 message", "not run", "done")
    assert page.count(" taken") == 4  # start to charge, paid to thank, thank to the end, and the graph's label
    assert 'id="handlers"' not in page


def test_wake_and_skip_say_when_they_are_for_a_failed_handler(console, flows, harness, started):
    run_id = started(reacting.Dunning())
    path, due = f"/runs/{run_id}", flows.get(run_id).due_at
    flows.signal(run_id, "new_card", {"number": "boom"})
    harness.drain()
    page = console.read(path)
    assert "the handler of new_card that is tried again now" in dialog(page, "wake")
    assert "On new_card handler error" in words(section(page, "timeline"))
    console.post(path, data=hidden(dialog(page, "wake")))
    harness.drain()

    page = console.read(path)
    assert flows.get(run_id).status == "paused"
    assert "Skip the handler of new_card?" in dialog(page, "skip")
    assert "The next step" not in dialog(page, "skip")
    assert "message is dropped" in console.read("/bulk", action="skip", run=run_id)
    console.post(path, data=hidden(dialog(page, "skip")))
    harness.drain()
    assert (flows.get(run_id).step, flows.get(run_id).due_at) == ("charge", due)


def test_a_bulk_wake_takes_only_the_runs_that_time_holds_back(console, flows, harness, started):
    sleeping = started(reacting.Dunning())
    started(reacting.Offer(ready=False))
    flows.start(reacting.Offer(ready=True))
    assert 'value="wake"' in console.read("/runs")
    page = console.read("/bulk", action="wake")
    assert listed(page) == [sleeping]
    assert "Woken 1 run" in console.post("/bulk", data=hidden(page)).text
    harness.drain()
    assert flows.get(sleeping).status == "finished"


def test_a_patch_sends_what_changed_and_never_a_masked_value(console, flows, started):
    state = {"email": "two\nlines", "note": "the card 4242-4242 failed"}
    run_id = started(reacting.Dunning(**state))
    path = link(console.read(f"/runs/{run_id}"), "Patch…")
    page = console.read(path)
    assert "4242" not in page.replace(run_id, "").replace(run_id[-8:], "") and "[redacted]" not in page
    form = filled(page)
    for wrong, why in [
        ({}, "Every field is as it was"),
        ({"secret.note": "the card [redacted] is fine"}, "only stands for a value"),
        ({"field.tries": "1.5", "secret.card": "4111-1111"}, "tries"),
    ]:
        reply = console.post(path, data=form | wrong)
        assert (reply.status_code, why in reply.text, "4111-1111" in reply.text) == (422, True, False)
    assert console.post(path, data=form | {"field.amount": "0.10"}).status_code == 200
    assert flows.get(run_id).state == state | {"amount": "0.10", "card": "4242-4242", "tries": 0}
    assert [entry.output for entry in flows.history(run_id) if entry.outcome == "patched"] == [{"amount": "0.10"}]

    assert "4111-1111" not in console.post(path, data=filled(console.read(path)) | {"secret.card": "4111-1111"}).text
    assert flows.get(run_id).state["card"] == "4111-1111"


def test_a_patch_is_refused_once_the_state_may_have_moved_on(console, flows, harness, started):
    run_id = started(reacting.Dunning())
    path = f"/runs/{run_id}/patch"
    for move in (lambda: flows.ask(run_id, "new_card", {"number": "4000"}), lambda: flows.patch(run_id, {"tries": 1})):
        form = filled(console.read(path)) | {"field.email": "bo@example.com"}
        move()
        assert console.post(path, data=form).status_code == 409
    assert flows.get(run_id).state["email"] == "ann@example.com"


def test_an_erasure_takes_what_it_counted(console, flows, harness, started):
    run_id, other = started(reacting.Tender()), started(reacting.Dunning())
    path = link(console.read(f"/runs/{run_id}"), "Erase…")
    page = console.read(path)
    assert "Erase 3 runs?" in page and 'name="force" required' in page
    assert console.post(path, data=hidden(page)).status_code == 409
    assert console.post(path, data=hidden(page) | {"force": "on", "count": "2"}).status_code == 409
    flows.cancel(run_id)
    harness.drain()
    assert console.post(path, data=hidden(page) | {"force": "on"}).status_code == 409

    page = console.read(path)
    assert 'name="force"' not in page
    assert "4 runs were erased" in console.post(path, data=hidden(page)).text
    assert [run.id for run in flows.runs()] == [other]
    with pytest.raises(RunNotFound):
        flows.get(run_id)


def test_a_race_names_its_branches_and_keeps_undo_runs_apart(console, flows, harness, started):
    run_id = started(reacting.Tender())
    path = f"/runs/{run_id}"
    page = console.read(path)
    assert re.search("cancelled lost slow .* finished won quick", words(section(page, "children")))
    assert "spawned with undo=True are undone" in dialog(page, "cancel")
    flows.cancel(run_id)
    harness.drain()

    page = console.read(path)
    assert "Children that were undone begin anew" in dialog(page, "restart")
    assert "won undone quick" in words(section(page, "children")) and len(listed(page)) == 2
    assert link(page, "1 undo run") == link(page, "Undo runs")
    undoing = console.read(link(page, "1 undo run"))
    (undo_run,) = listed(undoing)
    assert listed(console.read(link(undoing, "Cancelled 1"))) == [undo_run]
    assert "An undo run." in console.read(f"/runs/{undo_run}")


def test_cancelling_a_racer_fails_its_parent_only_if_too_few_are_left(console, flows, harness, started):
    run_id = started(reacting.Tender(quick=False))
    first, second = flows.runs(parent=run_id)
    assert steps(console.read(f"/runs/{run_id}"))["ask"] == "race: 0 of 1 finished"
    assert "racing its other children" in dialog(console.read(f"/runs/{first.id}"), "cancel")
    flows.cancel(first.id)
    harness.drain()
    assert f"…{run_id[-8:]} fails" in dialog(console.read(f"/runs/{second.id}"), "cancel")


def test_the_page_holds_the_streams_tail_without_what_a_retry_voided(console, flows, harness, started, monkeypatch):
    told = ["<script>alert(1)</script>", "at redis://user:hunter2@cache/0"]
    run_id = started(reacting.Story(words=told))
    address = html.unescape(re.search(r'data-events="([^"]*)"', console.read(f"/runs/{run_id}"))[1])
    flows.signal(run_id, "more")
    harness.drain()
    shown = ['{"model":"small"}', told[0], "at redis://user:***@cache/0"]
    assert emitted(console.read(f"/runs/{run_id}")) == shown
    for most in (2, 3):  # the tail begins after the voided item, and at it
        monkeypatch.setattr(stream, "MOST_ITEMS", most)
        assert emitted(console.read(f"/runs/{run_id}")) == shown[1:]

    events = console.read(address)
    assert re.findall("event: (emit|retry)", events) == ["emit", "retry", "emit", "emit"]
    assert "hunter2" not in events
    assert console.get(f"/runs/{run_id}/stream?after=nonsense").status_code == 400


def test_a_read_only_console_offers_and_takes_none_of_it(console, flows, started):
    run_id = started(reacting.Dunning())
    path = f"/runs/{run_id}"
    forms = {part: filled(console.read(f"{path}/{part}")) for part in ("patch", "erase")}
    with Reader(flows, read_only=True) as reader:
        assert not re.search("Wake|Patch|Erase|Send a signal", reader.read(path) + reader.read("/runs"))
        for part, form in forms.items():
            assert reader.get(f"{path}/{part}").url.path == path
            assert reader.post(f"{path}/{part}", data=form | {"force": "on", "field.tries": "3"}).status_code == 403
    assert flows.get(run_id).state["tries"] == 0


def test_a_server_without_the_code_signals_handlers_and_patches_on_each_database(flows, each):
    Describer(flows.engine).store()
    run_id, story = flows.start(reacting.Dunning()).id, flows.start(reacting.Story()).id
    each.drain()
    other, using = beside(flows)
    with using, Reader(other) as console:
        path = f"/runs/{run_id}"
        console.post(path, data=handler_form(console.read(path), "new_card") | {"field.number": "4000"})
    each.drain()
    other, using = beside(flows)
    with using, Reader(other) as console:
        assert steps(console.read(path))["@change_card"] == "handled 1 message"
        assert emitted(console.read(f"/runs/{story}")) == ['{"model":"small"}']
        page = console.read(f"{path}/patch")
        assert "lacks the flow's code" in words(page) and 'value="4000"' not in page
        assert console.post(f"{path}/patch", data=filled(page) | {"field.tries": "2"}).status_code == 200
    assert (flows.get(run_id).state["tries"], flows.get(run_id).state["card"]) == (2, "4000")
