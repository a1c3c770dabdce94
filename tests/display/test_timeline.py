import pytest

from orchestrator import Orchestrator
from orchestrator.display.narration import place_of
from orchestrator.display.timeline import moments
from orchestrator.testing import Harness
from tests.display import reacting


@pytest.fixture
def flows():
    return reacting.register(Orchestrator())


@pytest.fixture
def h(flows):
    with Harness(flows) as running:
        yield running


def timeline(flows, run_id):
    run = flows.get(run_id)
    definition, now = flows.engine.registry.get(run.flow), flows.engine.database.now()
    return moments(run.masked(), definition, run.masked_history(flows.history(run_id)), now, latest=True)


def test_handlers_are_told_by_their_messages_and_operators_by_what_they_did(flows, h):
    run = flows.start(reacting.Dunning())
    for number in ("5", "4000", "boom"):
        flows.signal(run.id, "new_card", {"number": number})
        h.drain()
    flows.skip(run.id)
    h.drain()
    flows.patch(run.id, {"tries": 2})
    flows.wake(run.id)
    flows.publish("paid")
    h.drain()
    told = [(each.title, each.word, each.note) for each in timeline(flows, run.id) if each.title != "Signal new_card"]
    assert told == [
        ("On new_card", "rejected", "We take <b>Visa</b> only."),
        ("On new_card", "handled", None),
        ("On new_card", "error", None),
        ("Skipped", "at charge", None),
        ("On new_card", "dropped its message", None),
        ("Patched", "at charge", "Set tries."),
        ("Woken", "at charge", None),
        ("Event paid", "received", None),
        ("On paid", "went to thank", None),
        ("thank", "finished", None),
    ]
    assert "handler at charge" in map(place_of, flows.history(run.id))


def test_a_rejection_leaves_the_wait_going_and_an_undone_child_names_its_undo_run(flows, h):
    run = flows.start(reacting.Tender())
    h.drain()
    flows.signal(run.id, "sign", "no")
    h.drain()
    told = [(each.word, each.note) for each in timeline(flows, run.id) if each.title == "sign"]
    assert told == [("waiting for sign", None), ("rejected sign", "Not like that.")]

    (winner,) = flows.runs(parent=run.id, status="finished")
    flows.cancel(run.id)
    h.drain()
    assert [each.spawn for each in timeline(flows, run.id) if each.word == "undoes its children"] == [0]
    last = timeline(flows, winner.id)[-1]
    assert last.title == "Undone by"
    assert winner.id in flows.get(last.link).reason
