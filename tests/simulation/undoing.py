"""The promises of compensation: what is undone, by whom, and in which order."""

import collections

from tests.simulation.branches import spawn_of, spawned


def check_end(audit):
    for row in audit.rows.values():
        story = audit.stories[row.id]
        if row.status == "finished":
            audit.expect(not story.committed("compensate"), "compensation", row, "finished, and was compensated")
        if _forced(audit, row):
            continue
        if row.status != "finished":
            _check_compensations(audit, row, story, _owner(audit, row))
        for visit in {child.parent_visit for child in audit.children(row.id) if child.parent_visit}:
            _check_children(audit, row, visit)


def _forced(audit, row):
    return bool(audit.stories[row.id].noted("operator", "forced"))


def _undoers(audit, row):
    """The runs that were started to undo a finished one."""
    return [audit.rows[entry.detail] for entry in audit.stories[row.id].noted("link", "undone")]


def _owner(audit, row):
    """The run whose code did what this one stands for: it may undo another, or be a restart's copy of one."""
    story = audit.stories[row.id]
    if row.parent_visit == 0:
        return _owner(audit, next(other for other in audit.rows.values() if row in _undoers(audit, other)))
    return _owner(audit, audit.rows[story.continues]) if story.born_finished else row


def _due(audit, row):
    """The steps and visits of a run that need their compensation, newest first."""
    story = audit.stories[row.id]
    visits = {
        call.visit: call.step for call in story.calls if call.hook in ("body", "on_enter") and call.result != "skip"
    }
    # A restart makes a spawn again without calling its step, whose effects it has then taken over.
    visits |= {entry.visit: entry.step for entry in story.noted("attempt", "spawned") if not entry.hook}
    due = {}
    for visit, step in sorted(visits.items(), reverse=True):
        if hook := audit.spec(row.id, step).hooks.get("compensate"):
            due.setdefault((step, hook.each_visit and visit), (step, visit))
    return list(due.values())


def _skips(story):
    return collections.Counter(e.step for e in story.noted("operator", "skipped") if e.hook == "compensate")


def _check_compensations(audit, row, story, owner):
    calls, due = story.committed("compensate"), _due(audit, owner)
    audit.expect(all(call.undoes[0] == owner.id for call in calls), "compensation", row, "did not undo", owner)
    undone = [call.undoes[1:] for call in calls]
    missed = collections.Counter(step for step, _ in due) - collections.Counter(step for step, _ in undone)
    audit.expect(not missed - _skips(story), "compensation", row, "undid", undone, "of", due)
    if not audit.stories[owner.id].lost:  # a lost attempt counts as an effect even if its code had not begun
        audit.expect(undone == [each for each in due if each in undone], "compensation", row, "undid", undone, due)


def _has_effects(audit, row):
    owner = _owner(audit, row)
    below = [child for child in audit.children(owner.id) if child.parent_visit and child.status == "finished"]
    return bool(_due(audit, owner)) or any(
        spawn_of(audit, owner.id, child.parent_visit).undo and not _undoers(audit, child) and _has_effects(audit, child)
        for child in below
    )


def _check_children(audit, parent, visit):
    spawn, story = spawn_of(audit, parent.id, visit), audit.stories[parent.id]
    finished = [child for child in spawned(audit, parent.id, visit) if child.status == "finished"]
    undone = {child.id for child in finished if _undoers(audit, child)}
    kept = {child.id for child in finished if child.id not in undone and _has_effects(audit, child)}
    # The runs that had to compensate the parent: itself, or one in its place.
    ends = [row for row in audit.rows.values() if row.status != "finished" and _owner(audit, row) is parent]
    if spawn.undo and ends:
        excused = any(_forced(audit, row) or _skips(audit.stories[row.id]) for row in ends)
        audit.expect(not kept or excused, "undone once", parent, "was compensated, and left", kept)
    elif not spawn.until:
        audit.expect(not undone, "undone once", parent, "had no reason to undo", undone)
    elif choices := story.winners.get(visit):
        fits = any(kept <= winners and not undone & winners for winners in choices)
        audit.expect(fits, "undone once", parent, "undid", undone, "and kept", kept, "of the winners", choices)
    else:
        audit.expect(len(kept) <= spawn.until, "undone once", parent, "kept a loser among", kept)
