"""What must hold once nothing is in flight, and once every run has ended."""

from tests.simulation import debouncing, undoing
from tests.simulation.records import ENDED
from tests.simulation.tables import parsed


def check_rest(world):
    """No process runs and no message is on its way, so each run that waits must have something to wait for."""
    audit = world.audit
    live = [row for row in audit.rows.values() if row.status not in ENDED]
    for row in live:
        audit.handling.check_rest(row)
        if row.status != "waiting":
            continue
        children = _awaited_children(audit, row)
        if row.ticket:
            ahead = any(other.ticket and other.status in ("ready", "running") for other in live)
            audit.expect(ahead, "liveness", row, "waits for a slot that nobody holds")
        elif row.held:
            parent = audit.rows[row.parent_id]
            busy = any(not sibling.held and sibling.status not in ENDED for sibling in audit.children(parent.id))
            audit.expect(busy or parent.status in ("paused", "ready", "running"), "liveness", row, "is held for ever")
        elif row.phase == "succeed":
            rivals = [other for other in live if (other.flow, other.run_key) == (row.flow, row.run_key)]
            audit.expect(len(rivals) > 1, "liveness", row, "waits to replace a run that has ended")
        elif row.phase in ("join", "join_rest"):
            audit.expect(children, "liveness", row, "waits for children that have ended")
            stuck = any(child.status == "paused" for child in children)
            audit.expect(not stuck or "paused" in row.reason, "says why", row, "does not name its paused child")
            waits_on_one = any(_has_paused_descendant(audit, child) for child in children)
            audit.expect(waits_on_one or "paused" not in row.reason, "says why", row, "has no paused child")
        else:
            audit.expect(not audit.owed(row), "signals", row, "sleeps through", audit.owed(row))
    missed = world.tables.query(
        "SELECT e.id FROM orchestrator_events e JOIN orchestrator_subscriptions s ON s.topic = e.topic "
        "WHERE e.state = 'kept'"
    )
    audit.expect(not missed, "signals", "An event is kept although a run waits for it")


def _awaited_children(audit, row):
    live = [child for child in audit.children(row.id) if child.status not in ENDED]
    return live if row.phase == "join_rest" else [child for child in live if child.parent_visit == row.visit]


def _has_paused_descendant(audit, row):
    below = row.status not in ENDED and any(_has_paused_descendant(audit, child) for child in audit.children(row.id))
    return row.status == "paused" or below


def check_end(world):
    audit, query = world.audit, world.tables.query
    for row in audit.rows.values():
        story = audit.stories[row.id]
        for call in story.calls:
            dropped = call.result not in (None, "pass") and not call.committed and call.fence not in story.lost
            audit.expect(not dropped, "one checkpoint", call, "returned, and was neither saved nor given up")
        if not story.noted("operator", "forced") and not story.born_finished:
            _check_ending(world, row, story)
            _check_exits(audit, row, story)
    undoing.check_end(audit)
    debouncing.check_end(audit)
    audit.handling.check_end()
    _check_signals(audit, query("SELECT payload, state FROM orchestrator_inbox WHERE kind = 'signal'"))
    leftovers = {
        "messages": "orchestrator_inbox WHERE state IN ('new', 'pending', 'held')",
        "subscriptions": "orchestrator_subscriptions",
        "tickets": "orchestrator_tickets WHERE state <> 'left'",
        "keys": "orchestrator_runs WHERE unique_key IS NOT NULL OR wanted_key IS NOT NULL",
    }
    for what, rows in leftovers.items():
        audit.expect(not query(f"SELECT id FROM {rows}"), "nothing left", "Ended runs still hold", what)
    # The audit's own is the one connection in use.
    audit.expect(world.database.engine.pool.checkedout() == 1, "waiting is free", "A connection was not given back")


def _skipped(story, step, hook):
    return any((entry.step, entry.hook) == (step, hook) for entry in story.noted("operator", "skipped"))


def _check_ending(world, row, story):
    audit = world.audit
    audit.expect(story.cancelled_at is None or row.status != "finished", "cancel", row, "finished despite a cancel")
    finishes = [call.number for call in story.calls if call.committed and call.result == "finish"]
    if story.continues and not finishes:  # the run before it may have been cancelled as it finished
        finishes = [parsed(row.result)]
    audit.expect(row.result is None or (row.status, [parsed(row.result)]) == ("finished", finishes[-1:]), "result", row)
    if world.plans[row.flow].finalizer and row.parent_visit != 0 and not _skipped(story, "finalize", None):
        done = [call for call in story.committed("body") if (call.step, call.result) == ("finalize", "done")]
        audit.expect(len(done) == 1, "hooks", row, "was finalized", len(done), "times")


def _check_exits(audit, row, story):
    entered = {call.visit: call.step for call in story.committed("on_enter") + story.committed("body")}
    for visit, step in entered.items():
        exits = [call for call in story.committed("on_exit") if call.visit == visit]
        audit.expect(len(exits) <= 1, "hooks", row, "left visit", visit, "twice")
        if "on_exit" in audit.spec(row.id, step).hooks and not exits and not story.let_off:
            excused = any(e.visit == visit and (e.hook == "on_exit" or e.outcome == "repeat") for e in story.entries)
            audit.expect(excused, "hooks", row, "missed the on_exit of visit", visit)


def _check_signals(audit, messages):
    states = {parsed(payload): state for payload, state in messages}
    audit.expect(len(states) == len(messages), "signals", "A signal is stored twice")
    for mail in audit.mail.values():
        if mail.name in ("go", "box", "poke"):
            audit.expect(not mail.accepted_at or mail.number in states, "signals", mail, "is lost")
            audit.expect(not mail.refused or mail.number not in states, "signals", mail, "was sent after all")
            spent = states.get(mail.number) in ("used", "rejected")
            audit.expect(spent == bool(mail.used_by), "signals", mail, "is misfiled")
    deduped = [mail.dedupe for mail in audit.mail.values() if mail.dedupe and (mail.accepted_at or mail.used_by)]
    audit.expect(len(set(deduped)) == len(deduped), "signals", "A repeated dedupe was taken")
