"""The promises of debounce: no start is lost, and no run begins while its starts go on."""

from datetime import timedelta

from tests.simulation.records import Edit


def new_edit(world, quiet, max_wait):
    audit = world.audit
    cancelled = {run_id for run_id, story in audit.stories.items() if story.cancelled_at is not None}
    edit = Edit(next(world.numbers), world.now, quiet, max_wait, cancelled)
    audit.edits[edit.number] = edit
    return edit


def check_end(audit):
    for edit in audit.edits.values():
        if edit.run_id is None:
            continue
        row, calls = audit.rows[edit.run_id], audit.stories[edit.run_id].calls
        audit.expect(row.id not in edit.given_up, "debounce", "Start", edit.number, "joined the cancelled", row)
        calls = [call for call in calls if call.step != "finalize"]
        if not calls and row.status == "cancelled":
            continue
        for number in {row.edit, *(call.edit for call in calls)}:
            seen = audit.edits[number]
            outdated = seen is not edit and seen.returned is not None and seen.returned < edit.number
            audit.expect(not outdated, "debounce", row, "ran with start", number, "and so lost start", edit.number)
        if calls and row.edit == edit.number and all(each.max_wait is None for each in audit.edits.values()):
            quiet_at = edit.began_at + timedelta(seconds=edit.quiet)
            audit.expect(calls[0].began_at >= quiet_at, "never early", calls[0], "came before its starts had stopped")
