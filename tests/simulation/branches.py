"""The promises of spawns: what `ctx.results` holds, and that a race has one set of winners."""

import itertools

from orchestrator.errors import NonRetryable
from tests.simulation.tables import parsed


def spawn_of(audit, parent_id, visit):
    """The call that spawned. A restart makes a spawn again without one of its own."""
    for run_id in sorted(audit.lineage(parent_id), reverse=True):
        for call in audit.stories[run_id].committed("body"):
            if (call.result, call.visit) == ("spawn", visit):
                return call
    return None


def spawned(audit, parent_id, visit):
    return sorted((row for row in audit.children(parent_id) if row.parent_visit == visit), key=lambda row: row.child_no)


def is_in_background(audit, child):
    """True for a child that the next step need not wait for: a racer, or a run that undoes another."""
    return not child.parent_visit or bool(spawn_of(audit, child.parent_id, child.parent_visit).until)


def read_results(world, call, ctx):
    """Have a step read the results of its run's latest spawn, and hold them against the children's rows."""
    audit, story = world.audit, world.audit.stories[call.run_id]
    visits = [entry.visit for entry in story.noted("attempt", "spawned") if not entry.hook and entry.visit < call.visit]
    if not visits:
        return
    visit, spawn = visits[-1], spawn_of(audit, call.run_id, visits[-1])
    try:
        results = ctx.results
    except NonRetryable:
        audit.expect(_left_early(story, visit) and not spawn.until, "results", call, "cannot read them")
        return
    world.note(f"results: {'of a race' if spawn.until else 'named' if spawn.named else 'listed'}")
    audit.expect(isinstance(results, dict) == spawn.named, "results", call, "got", results)
    got = [_mark(getattr(value, "value", value)) for value in (results.values() if spawn.named else results)]
    children = spawned(audit, call.run_id, visit)
    if spawn.until:
        full = len(got) == spawn.until or (len(got) < spawn.until and _left_early(story, visit))
        audit.expect(full, "one set of winners", call, "got", len(got), "winners of", spawn.until)
        choices = itertools.combinations([child for child in children if child.status == "finished"], len(got))
    else:
        choices = [children]
    fitting = {
        frozenset(child.id for child in choice)
        for choice in choices
        if got == [_result(child) for child in choice]
        if not spawn.named or list(results) == [f"c{child.child_no}" for child in choice]
    }
    story.winners[visit] = story.winners.get(visit, fitting) & fitting
    audit.expect(story.winners[visit], "one set of winners" if spawn.until else "results", call, "got", results)


def _left_early(story, visit):
    """True if anything but its children may have ended the visit."""
    entries = [entry for entry in story.entries if entry.visit == visit]
    if any((entry.hook, entry.outcome) == ("cancel_if", "skipped") for entry in entries):  # its retries ran out
        return True
    return any(entry.kind == "operator" or entry.hook in ("deadline", "handler", "after") for entry in entries)


def _mark(value):
    return value["trail"] if isinstance(value, dict) else value


def _result(child):
    if child.status != "finished":
        return None
    return child.trail if child.result is None else _mark(parsed(child.result))
