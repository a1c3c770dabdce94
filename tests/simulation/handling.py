"""The promises of handlers: each message once, in order and before any step, and the run left as it was."""

from tests.simulation.records import ENDED, NOT_BEGUN
from tests.simulation.tables import parsed

_ENDINGS = ("finish", "fail", "cancel")


class Handling:
    def __init__(self, world, audit):
        self._world, self._audit = world, audit
        self._on_their_way = []

    def sending(self, mail, rows):
        mail.began = self._audit.commits
        self._on_their_way.append(mail)
        for row in rows:
            self._audit.stories[row.id].for_handlers.append(mail)

    def see_commits(self):
        """From the tables, since a sender may die before it learns of its commit."""
        if self._on_their_way:
            sent = self._world.tables.sent()
            for mail in self._on_their_way:
                mail.committed = self._audit.commits if mail.number in sent else None
            busy = bool(self._world.processes.suspended)
            self._on_their_way = [mail for mail in self._on_their_way if busy and mail.committed is None]

    def _unhandled(self, row):
        story = self._audit.stories[row.id]
        if story.handlers_closed or story.cancelled_at is not None:
            return []
        return [mail for mail in story.for_handlers if mail.committed and row.id not in mail.used_by]

    def began(self, call, story, row):
        expect = self._audit.expect
        if call.hook == "handler":
            expect(story.cancelled_at in (None, call.fence) and not row.ending, "cancel", call, "runs in an ending run")
            expect(row.id not in call.mail.used_by, "handled once", call, "has", call.mail, "again")
            older = [mail for mail in self._unhandled(row) if _arrived_before(mail, call.mail, row)]
            older = [mail for mail in older if mail.name == "poke" or mail.began >= story.listens_from]
            expect(not older, "handlers in order", call, "takes", call.mail, "before", older)
        elif call.hook != "cancel_if" and not _is_ending(row):
            # A message that commits between the claim and the first line is as late as one that commits after it.
            due = [mail for mail in self._unhandled(row) if mail.committed <= story.claims[call.fence]]
            expect(not due, "handlers first", call, "begins before", due)

    def committed(self, call, story):
        if call.hook in ("handler", "cancel_if") and call.result not in ("done", "pass", "reject"):
            story.interrupted = None
            story.handlers_closed |= call.result in _ENDINGS

    def entry(self, entry, story, row):
        if entry.outcome == "continues":
            earlier = self._audit.stories[entry.detail].for_handlers
            lineage = self._audit.lineage(entry.detail)
            story.for_handlers += [mail for mail in earlier if mail.name == "ping" and not mail.used_by & lineage]
        elif entry.kind == "operator" and entry.outcome not in ("patched", "refused"):
            story.interrupted = None
            story.handlers_closed |= entry.outcome == "forced"
        elif entry.hook == "handler" and entry.outcome == "skipped":
            self._skipped(entry, story, row)

    def _skipped(self, entry, story, row):
        query = f"SELECT payload FROM orchestrator_inbox WHERE run_id = '{row.id}' AND state = 'rejected'"
        rejected = [self._audit.mail[parsed(payload)] for (payload,) in self._world.tables.query(query)]
        dropped = [mail for mail in rejected if row.id not in mail.used_by]
        for mail in dropped:
            mail.used_by.add(row.id)
        handlers = self._world.plans[row.flow].handlers
        skips = [e for e in story.entries if (e.hook, e.outcome) == ("handler", "skipped")]
        kinds = [e.kind for e in skips if e.kind == "operator" or handlers[e.detail].retry.then != "skip"]
        asked = kinds.count("attempt") <= kinds.count("operator")
        then = handlers[entry.detail].retry.then
        gave_up = then == "skip" or (then != "pause" and _is_ending(row))
        self._audit.expect(len(dropped) == 1 and (asked or gave_up), "handled once", row, "skipped", dropped)

    def changed(self, old, row, story, entries):
        if row.handler_topics:
            story.listens_from = min(story.listens_from, self._audit.commits)
        if old.phase == "handler" and row.phase != "handler" and old.status == "running" and _has_just_failed(story):
            story.interrupted, story.handlers_closed = None, True  # its retries have run out
        if row.phase == "handler" and old.phase != "handler":
            at_rest = old.status in ("ready", "waiting") and all(entry.kind == "signal" for entry in entries)
            story.interrupted = old if at_rest and not old.held and old.phase != "join" else None
        elif row.phase != "handler" and story.interrupted:
            was, story.interrupted = story.interrupted, None
            self._check_times(was, row)
        if story.handlers_closed and row.visit > old.visit and not row.ending and row.status not in ENDED:
            story.handlers_closed, story.for_handlers = False, []  # an operator has sent it on to a step
        if row.status in ENDED and story.calls:
            lost = [mail for mail in self._unhandled(row) if mail.direct]
            self._audit.expect(not lost, "handled once", row, "ended without", lost)

    def _check_times(self, was, row):
        self._world.note("handler: went back")
        kept = ["step", "visit", "deadline_at", "attempt"]
        asleep = was.status == "ready" and was.due_at > self._world.now
        if asleep or was.status == row.status == "waiting":
            kept += ["phase", "due_at"]
        moved = [name for name in kept if getattr(was, name) != getattr(row, name)]
        self._audit.expect(not moved, "handlers keep times", was, "came back with another", moved)

    def check_rest(self, row):
        listens = row.status != "paused" and not (row.held or _is_ending(row) or row.phase in (*NOT_BEGUN, "handler"))
        if listens and not (row.status == "ready" and row.due_at <= self._world.now) and row.status != "running":
            unhandled = self._unhandled(row)
            self._audit.expect(not unhandled, "handled once", row, "sleeps through", unhandled)

    def check_end(self):
        query = "SELECT run_id, payload, reply FROM orchestrator_inbox WHERE state = 'used' AND reply IS NOT NULL"
        stored = {
            (run_id, parsed(payload), parsed(reply)) for run_id, payload, reply in self._world.tables.query(query)
        }
        handled = [call for story in self._audit.stories.values() for call in story.committed("handler")]
        given = {(call.run_id, call.mail.number, call.number) for call in handled if call.result != "reject"}
        self._audit.expect(stored == given, "replies", "These differ from what handlers gave:", stored ^ given)


def _has_just_failed(story):
    outcomes = [entry.outcome for entry in story.entries if entry.kind == "attempt" and entry.outcome != "crashed"]
    return outcomes[-1:] in (["error"], ["timeout"])


def _is_ending(row):
    return row.ending or (row.then and row.then.get("status") in ("failed", "cancelled"))


def _arrived_before(mail, other, row):
    """A signal arrives with its commit. An event arrives when it is routed, to the runs that listen then."""
    arrived = mail.committed if mail.name == "poke" else row.id in mail.audience and mail.arrived
    return bool(arrived) and arrived <= other.began
