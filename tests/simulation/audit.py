"""Follows every commit, call and message, and checks what must hold at that very moment."""

import collections
import math
from datetime import timedelta

from orchestrator.runtime.current import active_step
from tests.simulation.branches import is_in_background, spawn_of, spawned
from tests.simulation.handling import Handling
from tests.simulation.records import ENDED, FOR_HANDLERS, KEYED, NOT_BEGUN, Mail, Story
from tests.simulation.tables import parsed

_WAIVES_PAUSE = ("resumed", "skipped", "cancelled", "forced")
_FINAL = ("status", "step", "visit", "trail", "result", "reason", "error_type")


class Audit:
    def __init__(self, world):
        self._world = world
        self.rows = {}
        self.stories = collections.defaultdict(Story)
        self.calls, self.mail, self.edits = {}, {}, {}
        self.commits = 0
        self.handling = Handling(world, self)
        self._ledger = []
        self._key_owners = {}
        self._undone = set()
        self._limited = collections.defaultdict(list)

    def expect(self, holds, promise, *text):
        if not holds:
            self._world.violate(promise, " ".join(map(str, text)))

    def spec(self, run_id, step):
        return self._world.plans[self.rows[run_id].flow].find(step)

    def children(self, run_id):
        return [row for row in self.rows.values() if row.parent_id == run_id]

    # Signals and events.

    def new_mail(self, name, rows, dedupe=None):
        mail = Mail(next(self._world.numbers), name, self._world.now, {row.id: row.visit for row in rows}, dedupe)
        self.mail[mail.number] = mail
        for row in rows:
            self.stories[row.id].mail.append(mail)
        if name in FOR_HANDLERS:
            self.handling.sending(mail, rows)
        return mail

    def accepted(self, mail):
        mail.accepted_at, mail.refused = self._world.now, False
        mail.last_visits = {run_id: self.rows[run_id].visit for run_id in mail.visits}

    def _visits_that_waited(self, run_id, name):
        """A restart that only makes a spawn again goes on with a visit that had waited in the run before it."""
        story = self.stories[run_id]
        entries = story.noted("attempt", "waiting") + story.noted("attempt", "spawned")
        return [entry.visit for entry in entries if name in self.spec(run_id, entry.step).awaits]

    def owed(self, row):
        """The accepted signals and events that the run's present visit has a right to, and has not had."""
        awaits = self.spec(row.id, row.step).awaits or {}
        earlier = self.lineage(row.id)
        keyed = [
            mail
            for mail in self.mail.values()
            if mail.accepted_at and mail.name in awaits and mail.audience & earlier and not mail.used_by & earlier
        ]
        return keyed + [
            mail
            for mail in self.stories[row.id].mail
            if mail.accepted_at and mail.name in awaits and row.id not in mail.used_by and mail.name != "paid"
            if mail.name == "box"
            or mail.visits[row.id] == row.visit
            or (mail.name == "go" and min(self._visits_that_waited(row.id, "go"), default=0) == row.visit)
        ]

    def lineage(self, run_id):
        """The run and those that it restarts."""
        return {run_id} | self.lineage(self.stories[run_id].continues) if run_id else set()

    def _used(self, mail, call):
        run_id, story = call.run_id, self.stories[call.run_id]
        self._world.note(f"mail used: {mail.name}")
        heard_by = self.lineage(run_id) if mail.name in KEYED else {run_id}
        promise = "handled once" if call.hook == "handler" else "signals"
        self.expect(not mail.used_by & heard_by and not mail.refused, promise, call, "used", mail)
        if mail.name == "paid" and run_id in mail.audience and mail.visits.get(run_id) != call.visit:
            self._world.note("event: heard at a later wait")
        mail.used_by.add(run_id)
        if mail.name == "box":
            older = [m for m in story.mail if m.name == "box" and m.accepted_at and m.accepted_at < mail.began_at]
            self.expect(all(m.used_by for m in older), "signals", call, "took", mail, "out of order")
        elif mail.name == "go" and mail.accepted_at:
            passed = [v for v in self._visits_that_waited(run_id, "go") if mail.last_visits[run_id] <= v < call.visit]
            self.expect(not passed, "signals", call, "took a second click,", mail)

    # Messages.

    def published(self, message):
        row = self.rows.get(message.run_id)
        self.expect(row and row.fence >= message.fence, "publish after commit", message, "precedes its commit")
        self.expect(message.countdown <= self._world.settings.horizon, "waiting is free", message, "is held too long")

    # User code.

    def began(self, call, ctx):
        story, row, spec = self.stories[call.run_id], self.rows[call.run_id], self.spec(call.run_id, call.step)
        self._world.note(f"code: {'finalize' if call.step == 'finalize' else call.hook}", call, call.mail or "")
        self.expect(story.holders.get(call.fence) is call.process, "one claim", call, "runs without the claim")
        if spec.at_most_once and call.hook in ("body", "on_enter", "after"):
            story.counts[call.key] += 1
            allowed = 1 + story.counts["resumed", call.visit] + story.counts["reattempt", call.key]
            self.expect(story.counts[call.key] <= allowed, "at most once", call, "runs again, and nobody asked")
        if row.fence != call.fence:
            self._world.note("zombie: runs code")
        else:
            self._check_key(call, story, row, ctx)
            self.expect(story.paused_at in (None, call.fence), "pause", call, "runs in a paused run")
            self.handling.began(call, story, row)
            if call.hook == "body":
                self._check_body(call, story, row, spec, ctx)
        story.calls.append(call)
        self.calls[call.number] = call

    def _check_key(self, call, story, row, ctx):
        ticks = sum(c.visit == call.visit for c in story.committed("body"))
        rounds = {"body": ticks, "guard": ticks, "on_resume": ticks, "after": active_step().run.wait.reminded}
        place = (call.mail,) if call.hook == "handler" else (call.visit, call.hook, rounds.get(call.hook))
        self.expect(story.keys.setdefault(place, call.key) == call.key, "stable key", call, "has a new key")
        owner = self._key_owners.setdefault((call.key, row.origin and row.id), (row.id, place))
        self.expect(owner == (row.id, place), "stable key", call, "shares its key with", owner)
        if call.hook != "guard":
            done = [c for c in story.committed(call.hook) if c.key == call.key]
            self.expect(not done, "no replay", call, "repeats work that is committed")

    def _check_body(self, call, story, row, spec, ctx):
        due = story.not_before.get(call.visit, call.began_at)
        if ctx.signal and (
            deadline := active_step().run.deadline_at
        ):  # which brings the next tick forward for a signal
            due = min(due, deadline)
        self.expect(call.began_at >= due, "never early", call, "is early")
        live = [child for child in self.children(row.id) if child.status not in ENDED]
        free = not live or (call.step != "finalize" and all(is_in_background(self, child) for child in live))
        self.expect(free, "children", call, "did not wait")
        if "on_enter" in spec.hooks:
            entered = any(c.visit == call.visit for c in story.committed("on_enter"))
            self.expect(entered, "hooks", call, "came before on_enter")
        if spec.waits and not any(c.visit == call.visit for c in story.committed("body")):
            self.expect(call.mail, "signals", call, "did not wait for its signal")
        if call.step == "finalize":
            return
        self.expect(story.cancelled_at in (None, call.fence), "cancel", call, "runs in a cancelled run")
        if row.run_key:
            rivals = [r for r in self.rows.values() if (r.flow, r.run_key) == (row.flow, row.run_key) and r is not row]
            begun = [r.id for r in rivals if r.status not in ENDED and self._has_begun(r)]
            self.expect(not begun, "one run a key", call, "runs beside", begun)
        if spec.limit:
            self._check_limit(call, spec.limit, self._limited[spec.limit.name, limit_key(spec.limit, row)])

    def _has_begun(self, row):
        return any(call.hook == "body" and call.step != "finalize" for call in self.stories[row.id].calls)

    def _check_limit(self, call, limit, calls):
        calls.append(call)
        self._world.note("limit: admitted")
        if limit.concurrency:
            going = [c for c in calls if self.rows[c.run_id].fence == c.fence]
            self.expect(len(going) <= limit.concurrency, "limits", call, "exceeds the concurrency")
        if limit.starts:
            # Each was admitted between its claim and its first line.
            recent = [c for c in calls if c.claimed_at > call.began_at - timedelta(seconds=limit.period)]
            self.expect(len(recent) <= limit.starts, "limits", call, "exceeds the rate")

    # Commits.

    def look(self):
        tables = self._world.tables
        if not tables.may_have_changed():
            return
        self.commits += 1
        self.handling.see_commits()
        changed, entries = list(tables.changed_runs()), tables.new_entries()
        before = {row.id: self.rows.get(row.id) for row in changed}
        self.rows.update((row.id, row) for row in changed)
        for entry in entries:
            self._entry(entry, before.get(entry.run_id) or self.rows[entry.run_id])
        for row in changed:
            self._world.tell("row", row.id, row.status, row.step, row.phase, f"fence {row.fence}", row.reason or "")
            self._check_row(row)
            row.moved_at = old.moved_at if (old := before[row.id]) and old.fence == row.fence else self._world.now
            if old:
                self._check_change(old, row)
                own = [entry for entry in entries if entry.run_id == row.id]
                self._check_actions(old, row, own)
                self.handling.changed(old, row, self.stories[row.id], own)
            elif row.parent_id:
                self._born(row)
        self.expect(tables.ledger() == self._ledger, "exactly once", "The ledger is not", self._ledger)

    def _entry(self, entry, old):
        story, outcome = self.stories[entry.run_id], entry.outcome
        story.entries.append(entry)
        self._world.note(f"{entry.kind}: {outcome}", entry.run_id, entry.hook or "")
        self.handling.entry(entry, story, self.rows[entry.run_id])
        if outcome == "continues":
            story.continues = entry.detail
        elif outcome == "rejected":
            self._rejected(story, old)
        elif outcome == "woken":
            story.not_before.pop(entry.visit, None)
        elif entry.kind == "operator" and outcome not in ("refused", "restarted", "patched"):
            if old.status == "running":
                self._world.note("operator: during an attempt")
            story.counts[outcome, entry.visit] += 1
            if outcome == "resumed" and entry.detail and old.phase in NOT_BEGUN:
                story.listens_from = math.inf
            story.expected_step = None
            story.paused_at = (
                old.fence if outcome == "paused" else None if outcome in _WAIVES_PAUSE else story.paused_at
            )
            if outcome == "cancelled" and story.cancelled_at is None:
                story.cancelled_at = old.fence
        elif entry.kind == "signal" and old.status == "running":
            self._world.note("signal: during an attempt")
        if outcome in ("crashed", "timeout", "forced"):
            story.lost.add(old.fence)
        if outcome == "crashed":
            holder = story.holders[old.fence]
            self.expect(not (holder.alive and holder.healthy), "leases", old.id, "lost a healthy attempt")
        if outcome == "deadline" and old.listening:
            early = [mail for mail in self.owed(old) if mail.accepted_at < old.claimed_at]
            self.expect(not early, "signals", old.id, "passed its deadline despite", early)

    def _rejected(self, story, old):
        """Its changes are discarded, so the trail does not show this checkpoint."""
        calls = [call for call in story.calls if (call.fence, call.result) == (old.fence, "reject")]
        self.expect(len(calls) == 1 and old.status == "running", "fence", old, "has a rejection of no attempt's")
        for call in calls:
            call.committed = True
            self._used(call.mail, call)

    def _check_actions(self, old, row, entries):
        notes = [parsed(entry.output)["note"] for entry in entries if entry.outcome == "patched"]
        self.expect(row.note == [old.note, *notes][-1], "patch", row, "has the note", row.note, "after", notes)
        outcomes = [entry.outcome for entry in entries]
        if notes and "forced" not in outcomes[: outcomes.index("patched")]:
            self.expect(old.status not in ("running", "finished"), "patch", old, "was patched")
        if outcomes == ["woken"]:
            due = row.status == "ready" and row.due_at <= self._world.now
            self.expect(due or row.phase == "handler", "wake", row, "sleeps on")

    def _check_row(self, row):
        if row.status == "ready" or (row.status == "waiting" and row.due_at):
            self.expect(row.send_at or row.resend_at, "never lost", row, "is due, and no sweeper would find it")
        elif row.status != "running":
            self.expect(not (row.send_at or row.resend_at), "waiting is free", row, "expects a message")
        if row.status in ("waiting", "paused", "failed", "cancelled"):
            self.expect(row.reason, "says why", row, "gives no reason")
        if row.backlog:
            self.expect(row.send_at and not row.resend_at, "backlog", row, "is in the backlog with a message")
        if row.error_type == "UnknownCode":
            self.stories[row.id].let_off = True
            self._world.note("run: parked")

    def _check_change(self, old, row):
        world, story = self._world, self.stories[row.id]
        if old.status in ENDED:
            same = all(getattr(old, name) == getattr(row, name) for name in _FINAL)
            self.expect(same, "ended is final", old, "became", row)
            return
        self.expect(row.fence >= old.fence and row.revision >= old.revision, "fence", old, "went back to", row)
        self.expect(row.trail[: len(old.trail)] == old.trail, "fence", old, "lost a checkpoint to", row)
        for number in row.trail[len(old.trail) :]:
            call = self.calls[number]
            self.expect((old.status, old.fence) == ("running", call.fence), "fence", call, "wrote after a takeover")
            self.expect(call.result != "reject", "one checkpoint", call, "rejected its message, and was saved")
            self._committed(call, story, row)
        if row.status == "running" and (old.status != "running" or old.fence != row.fence):
            self.expect(row.fence not in story.holders, "one claim", row, "was claimed twice")
            story.holders[row.fence], story.claims[row.fence] = world.processes.current, self.commits
            if old.status == "running":
                world.note("run: express step")
            else:
                self.expect(old.due_at and old.due_at <= world.now, "never early", old, "was claimed early")
        if row.visit > old.visit and not row.ending and row.status not in ENDED:
            self._arrived(row, story, old)
        if row.status in ENDED:
            world.note(f"run: {row.status}")
            if not story.noted("operator", "forced"):
                self.expect(all(c.status in ENDED for c in self.children(row.id)), "outlived", row, "left children")
        if old.held and not row.held and all(entry.outcome == "continues" for entry in story.entries):
            self._released(row)

    def _born(self, child):
        """A parent that is restarted at its spawn must not run a child again that had finished."""
        parent = self.rows[child.parent_id]
        self.stories[child.id].born_finished = child.status == "finished"
        forced = self.stories[parent.id].noted("operator", "forced")
        self.expect(parent.status not in ENDED or forced or child.status in ENDED, "outlived", child, "has no parent")
        if not parent.origin or parent.origin[1] != child.parent_visit:
            return
        place, earlier = (child.parent_visit, child.child_no), self.lineage(parent.id) - {parent.id}
        for old in self.rows.values():
            same = old.parent_id in earlier and (old.parent_visit, old.child_no) == place
            undone = self.stories[old.id].noted("link", "undone")
            if (
                same
                and old.status == "finished"
                and not undone
                and self.rows[old.parent_id].origin in (None, parent.origin)
            ):
                self._world.note("children: kept by a restart")
                kept = (child.status, child.result, child.trail) == (old.status, old.result, old.trail)
                self.expect(kept, "finished children", child, "runs again what", old, "had finished")

    def _arrived(self, row, story, old):
        expected, story.expected_step = story.expected_step, None
        self.expect(expected in (None, row.step), "order", row, "should be at", expected)
        repeats = [c for c in story.committed("body") if (c.visit, c.result) == (old.visit, "repeat")]
        delay = self.spec(row.id, row.step).delay
        if not repeats:
            story.not_before[row.visit] = self._began_deciding(old) + timedelta(seconds=2 if callable(delay) else delay)

    def _began_deciding(self, old):
        return old.claimed_at if old.status == "running" else self._world.processes.current.began_at

    def _released(self, row):
        """A child may begin only while fewer of its siblings than the spawn's limit have been let go."""
        self._world.note("children: released")
        spawn = spawn_of(self, row.parent_id, row.parent_visit)
        going = [c for c in spawned(self, row.parent_id, row.parent_visit) if not c.held and c.status not in ENDED]
        undisturbed = [c for c in going if not self.stories[c.id].was_operated]
        self.expect(len(undisturbed) <= spawn.limit, "children", row, "exceeds its parent's limit")

    def _committed(self, call, story, row):
        self.expect(call.result and not call.committed, "one checkpoint", call, "should not have been saved")
        if call.hook == "on_resume" and call.concludes:
            call.hook = "body"  # its result stands in for the rerun
        call.committed = True
        self.handling.committed(call, story)
        if call.wrote:
            self._world.note("ledger: rows")
            self._ledger = sorted([*self._ledger, call.number])
        if call.sent:
            self._world.note("signal: sent by a step")
            self.accepted(call.sent)
        if call.mail and call.concludes:
            self._used(call.mail, call)
        if call.undoes and call.concludes:
            self.expect(call.undoes not in self._undone, "undone once", call, "compensates", call.undoes, "again")
            self._undone.add(call.undoes)
        story.counts[call.result, call.key] += 1
        if call.result == "stay" and call.hook == "body":
            story.not_before[call.visit] = call.began_at + timedelta(seconds=call.after)
        elif call.result in ("goto", "repeat"):
            story.expected_step = call.target or call.step
        elif call.result == "skip" or (call.hook, call.result) == ("body", "done"):
            story.expected_step = self.spec(row.id, call.step).next
        elif call.result == "spawn" and story.cancelled_at is None:
            born = [child for child in self.children(row.id) if child.parent_visit == call.visit]
            self.expect(len(born) == call.children, "children", call, "has", len(born), "children")


def limit_key(limit, row):
    return row.tenant if limit.key else None
