"""`flows.wake` and `flows.patch`."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from pydantic import Field

from orchestrator import Event, Flow, Limit, Redacted, Retry, on, step
from orchestrator.errors import InvalidInput, InvalidTransition, StateError
from orchestrator.runtime.current import outside_steps
from orchestrator_stores.db.schema import runs


@pytest.fixture
def bill(flows, calls):
    @flows.register
    class Bill(Flow):
        amount: int = Field(1, gt=0)
        iban: Annotated[str, Redacted] = "DE-first"
        note: str = ""
        at: datetime | None = None

        @step(delay=1000, retry=Retry(delay=1000))
        def charge(self, ctx):
            calls.append(self.model_copy())
            if len(calls) == 1:
                raise ConnectionError
            if len(calls) == 2:
                return ctx.stay(1000)

        @step(wait_for=Event("settled", key=lambda flow: flow.amount))
        def settle(self, ctx): ...

        @on("ping")
        def ping(self, ctx): ...

    return Bill


def test_wake_ends_a_delay_a_retrys_wait_and_a_stay(each, flows, bill, calls):
    run = flows.start(bill(), delay=5000)
    for count in (1, 2, 3):
        flows.signal(run.id, "ping")
        assert flows.wake(run.id, by="support").due_at == each.now
        each.drain()
        assert len(calls) == count
    assert [entry.by for entry in flows.history(run.id) if entry.outcome == "woken"] == ["support"] * 3
    with pytest.raises(InvalidTransition, match="no delay, retry or stay holds it back"):
        flows.wake(run.id)


def test_wake_passes_neither_a_pause_nor_a_rate(h, flows, bill):
    @flows.register
    class Paced(Flow):
        @step(limit=Limit(rate="1/h"))
        def call(self, ctx): ...

    paused, (_, limited) = flows.pause(flows.start(bill()).id), flows.start_many([Paced(), Paced()])
    h.drain()
    for run, error in ((paused, "Resume it first"), (limited, "under the step's limit")):
        with pytest.raises(InvalidTransition, match=error):
            flows.wake(run.id)


def test_bulk_wake(h, flows, bill, calls):
    flows.start_many([bill(), bill()])
    assert len(flows.bulk("wake", flow=bill).done) == 2
    h.drain()
    assert len(calls) == 2


def test_patch_changes_fields_keeps_the_times_and_masks_the_history(each, flows, bill, calls):
    run, at = flows.start(bill()), datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    patched = flows.patch(run.id, {"amount": "5", "iban": "DE-second", "note": "was DE-first", "at": at}, by="support")
    assert (patched.state["amount"], patched.due_at) == (5, run.due_at)
    (entry,) = (entry for entry in flows.history(run.id) if entry.outcome == "patched")
    assert (entry.by, entry.detail, entry.output["amount"]) == ("support", "amount, iban, note, at", 5)
    assert "DE-" not in repr(entry) + repr(patched.masked().state)
    each.advance(1000)
    assert (calls[0].iban, calls[0].at.tzinfo) == ("DE-second", at.tzinfo)


@pytest.mark.parametrize(
    ("changes", "kind", "error"),
    [
        ({"amount": 0}, StateError, "greater than 0"),
        ({"ammount": 2}, StateError, "Did you mean 'amount'"),
        ({}, InvalidInput, "at least one field"),
        ("amount", InvalidInput, "is a dict"),
    ],
)
def test_a_wrong_patch_changes_nothing(h, flows, bill, changes, kind, error):
    run = flows.start(bill())
    with pytest.raises(kind, match=error):
        flows.patch(run.id, changes)
    assert flows.get(run.id).state == run.state


def test_a_patch_mends_a_state_that_does_not_load(h, flows, bill, calls):
    run = flows.start(bill())
    with flows.engine.database.connect() as connection:
        connection.execute(sa.update(runs).values(state='{"amount": -1}'))
    h.advance(1000)
    assert flows.get(run.id).status == "paused"
    flows.patch(run.id, {"amount": 3})
    flows.resume(run.id)
    h.drain()
    assert calls[0].amount == 3


def test_a_waiting_run_listens_under_its_patched_key(h, flows, bill):
    run = flows.start(bill())
    h.advance(3000)
    flows.publish("settled", key=2)
    flows.patch(run.id, {"amount": 2})
    h.drain()
    assert flows.get(run.id).status == "finished"
    with pytest.raises(InvalidTransition, match="it has finished"):
        flows.patch(run.id, {"amount": 3})


def test_a_running_run_is_refused_and_a_failed_one_is_patched_for_its_restart(h, flows):
    @flows.register
    class Send(Flow):
        to: str = "nobody"

        @step
        def send(self, ctx):
            with outside_steps(), pytest.raises(InvalidTransition, match="Pause the run first"):
                flows.patch(ctx.run_id, {"to": "x"})
            return ctx.fail() if self.to == "nobody" else None

    run = h.speedrun(flows.start(Send()).id)
    assert flows.patch(run.id, {"to": "somebody"}).status == "failed"
    assert h.speedrun(flows.restart(run.id).id).result == {"to": "somebody"}


@pytest.mark.parametrize("commits", [True, False])
def test_both_join_the_callers_transaction(each, flows, bill, calls, callers_session, commits):
    run = flows.start(bill())
    flows.patch(run.id, {"amount": 2}, session=callers_session)
    flows.patch(run.id, {"note": "twice"}, session=callers_session)
    flows.wake(run.id, session=callers_session)
    callers_session.commit() if commits else callers_session.rollback()
    each.drain()
    assert [(call.amount, call.note) for call in calls] == ([(2, "twice")] if commits else [])
