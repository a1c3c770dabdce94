"""Reading runs, and an operator's actions on one run."""

import json
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import ValidationError

from orchestrator import Flow, Redacted, Retry, step
from orchestrator.errors import InvalidInput, InvalidTransition, RunNotFound
from orchestrator_stores.db.schema import runs


@pytest.fixture
def order(flows, calls):
    @flows.register
    class Order(Flow):
        broken: bool = False

        @step(retry=Retry(max_retries=0, then="fail"))
        def charge(self, ctx):
            calls.append(ctx.idempotency_key)
            if self.broken and len(calls) == 1:
                raise ConnectionError

        @step(delay=3600, queue="warehouse")
        def ship(self, ctx):
            calls.append("ship")

    return Order


def test_a_pause_moves_no_due_time(flows, each, order, calls):
    h, run = each, flows.start(order())
    h.drain()
    due = flows.get(run.id).due_at
    assert flows.pause(run.id, "stocktaking", by="ops").reason == "stocktaking"
    h.advance(60)
    assert flows.resume(run.id, by="support").due_at == due
    assert h.speedrun(run.id).ended_at == due
    actions = [(entry.outcome, entry.by) for entry in flows.history(run.id) if entry.kind == "operator"]
    assert actions == [("paused", "ops"), ("resumed", "support")]


def test_a_cancelled_run_ignores_its_queued_message(flows, h, order, calls):
    run = flows.start(order())
    assert flows.cancel(run.id, "changed their mind").status == "cancelled"
    assert h.drain() == 1
    assert calls == []


@pytest.mark.parametrize(("action", "status"), [("pause", "paused"), ("cancel", "cancelled")])
def test_an_action_during_a_step_waits_for_its_end(flows, each, calls, action, status):
    @flows.register
    class Interrupted(Flow):
        n: int = 0

        @step
        def first(self, ctx):
            calls.append((getattr(flows, action)(ctx.run_id).status, ctx.cancelled))
            self.n = 1

        @step
        def second(self, ctx):
            self.n = 2

    run = each.speedrun(flows.start(Interrupted()).id)
    assert (run.status, run.state, calls) == (status, {"n": 1}, [("running", action == "cancel")])


def test_a_forced_cancel_drops_the_running_attempts_result(flows, h):
    @flows.register
    class Forced(Flow):
        n: int = 0

        @step
        def only(self, ctx):
            flows.cancel(ctx.run_id, force=True)
            self.n = 1

    run = h.speedrun(flows.start(Forced()).id)
    assert (run.status, run.state) == ("cancelled", {"n": 0})


@pytest.mark.parametrize("action", ["pause", "resume", "skip", "cancel"])
def test_ended_is_final(flows, h, order, action):
    run = h.speedrun(flows.start(order()).id)
    with pytest.raises(InvalidTransition, match="it has finished"):
        getattr(flows, action)(run.id)
    assert flows.get(run.id) == run


def test_actions_that_make_no_sense_say_why(flows, h, order):
    run = flows.start(order())
    with pytest.raises(InvalidTransition, match="not paused"):
        flows.resume(run.id)
    with pytest.raises(InvalidTransition, match="cancel it first"):
        flows.restart(run.id)
    flows.pause(run.id)
    with pytest.raises(InvalidTransition, match="already paused"):
        flows.pause(run.id)
    with pytest.raises(InvalidTransition, match="Did you mean 'ship'"):
        flows.resume(run.id, "shipp")


@pytest.mark.parametrize(("at", "same_key"), [(None, True), ("charge", False)])
def test_restart_keeps_the_key_only_at_the_same_visit(flows, h, order, calls, at, same_key):
    failed = h.speedrun(flows.start(order(broken=True), context={"tenant": 1}).id)
    run = h.speedrun(flows.restart(failed.id, at).id)
    assert (run.status, run.context, flows.get(failed.id).status) == ("finished", {"tenant": 1}, "failed")
    assert (calls[0] == calls[1]) is same_key


def test_routing_is_stored_on_the_run(flows, h, order):
    run = flows.start(order(), queue="vip", priority=3, delay=5)
    [message] = h.messages
    assert (message.queue, message.priority, message.countdown, message.label) == ("vip", 3, 5, "Order.charge")
    h.advance(5)
    assert (flows.get(run.id).queue, flows.get(run.id).priority) == ("warehouse", 3)


def test_runs_are_filtered_and_paged_newest_first(flows, each, order):
    h, failed = each, flows.start(order(broken=True))
    h.advance(600)
    others = [flows.start(order(), hero=("shop", number)) for number in range(4)]
    h.drain()

    def ids(**filters):
        return [run.id for run in flows.runs(**filters)]

    newest_first = [run.id for run in reversed(others)]
    assert ids(limit=3) + ids(after=newest_first[2]) == [*newest_first, failed.id]
    assert ids(flow=order, step="ship") == ids(since=timedelta(minutes=5)) == newest_first
    assert ids(status="failed") == ids(error=ConnectionError) == ids(status=["failed", "paused"]) == [failed.id]
    assert ids(hero=("shop", "2")) == [others[2].id]
    assert ids(flow="order") == []
    assert flows.count(["status", "error"]) == [
        {"status": "ready", "error": None, "count": 4},
        {"status": "failed", "error": "ConnectionError", "count": 1},
    ]


def test_wrong_reads_are_named(flows, h):
    with pytest.raises(InvalidInput, match="Did you mean 'paused'"):
        flows.runs(status="pause")
    with pytest.raises(InvalidInput, match="Did you mean 'flow'"):
        flows.runs(flows="Order")
    with pytest.raises(RunNotFound, match="no run 'x'"):
        flows.get("x")


def test_the_history_ends_with_the_attempt_to_come(flows, h, order):
    run = flows.start(order())
    h.drain()
    done, coming = flows.history(run.id)
    assert (done.outcome, coming.step, coming.outcome, coming.id) == ("done", "ship", "scheduled", None)
    assert flows.history(run.id, limit=1) == [done]
    assert flows.history(run.id, after=done.id) == [coming]


def test_a_snapshot_is_immutable(flows, h, order):
    with pytest.raises(ValidationError, match="frozen"):
        flows.start(order()).status = "finished"


def test_prune_deletes_only_runs_that_ended_long_enough_ago(flows, each, order):
    h = each
    old, live = h.speedrun(flows.start(order()).id), flows.pause(flows.start(order()).id)
    h.advance(timedelta(days=9))
    recent = h.speedrun(flows.start(order()).id)
    assert flows.prune(timedelta(days=7), dry_run=True) == flows.prune(timedelta(days=7)) == 1
    assert {run.id for run in flows.runs()} == {live.id, recent.id}
    with pytest.raises(RunNotFound):
        flows.history(old.id)


def test_dump_is_json_and_holds_no_state(flows, h, order):
    run = flows.start(order())
    picture = json.loads(json.dumps(flows.dump()))
    assert [step["name"] for step in picture["flows"][0]["steps"]] == ["charge", "ship"]
    assert [live["id"] for live in picture["runs"]] == [run.id]
    assert "broken" not in str(picture)


@pytest.mark.parametrize("damage", [{"state": "[1"}, {"state": "7"}, {"flow": "Gone"}, {"context": "{"}])
def test_one_bad_row_stops_no_sweep_listing_or_forced_cancel(flows, h, order, damage):
    bad, good = flows.start(order()), flows.start(order())
    with flows.engine.database.connect() as connection:
        connection.execute(runs.update().where(runs.c.id == bad.id).values(damage))
    h.lose_messages()
    h.advance(60)
    assert [run.id for run in flows.runs()] == [good.id, bad.id]
    assert flows.cancel(bad.id, force=True).status == "cancelled"
    assert h.speedrun(good.id).status == "finished"


def test_the_reason_for_cancelling_a_child_shows_none_of_its_redacted_values_in_its_parent(flows, h):
    @flows.register
    class Payout(Flow):
        iban: Annotated[str, Redacted] = "XX00-TEST-1234"

        @step(wait_for="never")
        def pay(self, ctx): ...

    @flows.register
    class Batch(Flow):
        @step
        def pay_all(self, ctx):
            return ctx.spawn([Payout()])

    batch = h.speedrun(flows.start(Batch()).id)
    flows.cancel(flows.runs(parent=batch.id)[0].id, "XX00-TEST-1234 is closed")
    assert flows.get(batch.id).reason.endswith("[redacted] is closed")
