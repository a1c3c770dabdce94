"""A stretch of a run's history as lines for people, each with its place on the stretch's time axis."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from orchestrator.authoring.definition import CANVAS, Definition
from orchestrator.display.graph import handled_in, title_of
from orchestrator.machine.results import COMPLETED
from orchestrator.snapshots import HistoryEntry, Run
from orchestrator_stores.records import NO_VISIT
from orchestrator_stores.reports.jobs import PREFIX

_TONES = {
    **dict.fromkeys(("done", "finished", "goto", "repeat", "spawned"), "done"),
    **dict.fromkeys(("error", "timeout", "crashed", "failed"), "failed"),
    **dict.fromkeys(("paused", "deadline", "rejected", "undone"), "paused"),
    **dict.fromkeys(("waiting", "wait", "stay", "received"), "waiting"),
    "running": "running",
    "scheduled": "ready",
}
_WORDS = {
    "stay": "polling",
    "deadline": "passed its deadline",
    "forced": "cancelled by force",
    "restarted": "restarted as",
    "undone": "undone by",
}
_ENGINE_WORK = {
    "prepare": "checking its state",
    "succeed": "taking over its key",
    "join": "joining its children",
    "join_rest": "awaiting losers and undo runs",
    "leave": "leaving",
    "unwind": "finding what to undo",
}
_HANDLER_WORDS = {
    "done": "handled",
    "finished": "finished the run",
    "failed": "failed the run",
    "cancelled": "cancelled the run",
    "paused": "paused the run",
    "skipped": "dropped its message",
}
_LEAVES_THE_STEP = ("goto", "finished", "failed", "cancelled")
_LINKS = ("restarted", "continues", "started", "undone")
_BOOKKEEPING = (None, "open", "wait", "deadline", "arrive")  # hooks that need no mention
_PIPELINE_HOOKS = {"on_enter": "before", "on_exit": "after"}  # YAML has no hooks
_ENDS_A_WAIT = (None, "deadline")
_THINNEST = 0.8


class Moment(NamedTuple):
    """`left` and `width` are percentages of the axis. `seconds` is None for what takes no time.

    `link` is the id of a run that the title goes on to name. `spawn` is the `parent_visit` of the children it started.
    """

    entry: HistoryEntry
    title: str
    word: str
    note: str | None
    tone: str
    hook: str | None
    at: datetime
    seconds: float | None
    left: float
    width: float
    link: str | None = None
    spawn: int | None = None


def moments(
    run: Run,
    definition: Definition | None,
    entries: Sequence[HistoryEntry],
    now: datetime,
    *,
    latest: bool,
    handling: str | None = None,
) -> list[Moment]:
    """The run and entries are masked. `latest` says that no entry follows, so a wait without an end goes on.

    `handling` is the name of the signal or event that a handler has in hand now.
    """
    open_end = (run.ended_at or now) if latest else None
    spans = [_span(entry, entries[place + 1 :], now, open_end) for place, entry in enumerate(entries)]
    first = min((start for start, _ in spans), default=now)
    whole = max((((end or start) - first).total_seconds() for start, end in spans), default=0) or 1
    found = []
    heard = _messages_handled(definition, entries, handling if latest else None)
    for entry, (start, end), message in zip(entries, spans, heard, strict=True):
        seconds = None if end is None else max((end - start).total_seconds(), 0)
        width = max(100 * (seconds or 0) / whole, _THINNEST)
        left = max(min(100 * (start - first).total_seconds() / whole, 100 - width), 0)
        tone = "operator" if entry.kind == "operator" else _TONES.get(entry.outcome, "skipped")
        hook = None if entry.hook in _BOOKKEEPING else _ENGINE_WORK.get(entry.hook or "", entry.hook)
        if run.flow.startswith(PREFIX):
            hook = _PIPELINE_HOOKS.get(hook or "", hook)
        if _is_handling(entry):
            title, word, note = _handler_words(definition, entry, message)
        else:
            title, word, note = _words(run, definition, entry, going_on=end is now)
        spawn = None
        if entry.outcome == "spawned" and entry.hook == "compensate":
            word, tone, note, spawn = "undoes its children", "undone", entry.detail, NO_VISIT
        elif entry.outcome == "spawned":
            word, tone = _unfinished_spawn(run, entry, entries) or (word, tone)
            spawn = entry.visit
        link = entry.detail if entry.outcome in _LINKS else None
        found.append(Moment(entry, title, word, note, tone, hook, start, seconds, left, width, link, spawn))
    return found


def _is_handling(entry: HistoryEntry) -> bool:
    return entry.kind == "attempt" and entry.hook == "handler"


def _names_its_message(entry: HistoryEntry) -> bool:
    """A handler's result does. Its error does not, and neither does the pause for a misuse."""
    return bool(entry.detail) and not (entry.outcome == "paused" and entry.error)


def _messages_handled(
    definition: Definition | None, entries: Sequence[HistoryEntry], handling: str | None
) -> list[str | None]:
    """For each entry, the message of the next handler to return. Messages go in order, so an error was for that one."""
    names = []
    for entry in reversed(entries):
        if _is_handling(entry) and _names_its_message(entry):
            handling = handled_in(definition, entry.detail or "")[0]
        names.append(handling)
    return names[::-1]


def _handler_words(
    definition: Definition | None, entry: HistoryEntry, message: str | None
) -> tuple[str, str, str | None]:
    title, note = f"On {message}" if message else title_of(definition, entry.step), entry.detail
    if _names_its_message(entry):
        note = handled_in(definition, entry.detail or "")[1]
    if entry.outcome == "goto":
        return title, f"went to {title_of(definition, note or '')}", None
    return title, _HANDLER_WORDS.get(entry.outcome, entry.outcome), note


def _unfinished_spawn(run: Run, spawn: HistoryEntry, entries: Sequence[HistoryEntry]) -> tuple[str, str] | None:
    """The word and tone for a spawn whose children did not all finish. The history has no entry for how one ended."""
    same_visit = [entry for entry in entries if entry.visit == spawn.visit and entry.kind == "operator"]
    if any(entry.outcome in ("skipped", "cancelled", "forced") and entry.hook is None for entry in same_visit):
        return "its children were cancelled", "skipped"
    if any(_is_handling(e) and e.visit == spawn.visit and e.outcome in _LEAVES_THE_STEP for e in entries):
        return "left for a handler", "skipped"
    if spawn.visit != run.visit or run.children is None:
        return None
    if run.error_type == "ChildFailed":
        return "failed, because a child did", "failed"
    if run.children.ended < run.children.total:
        return "waiting for its children", "waiting"
    return None


def _words(run: Run, definition: Definition | None, entry: HistoryEntry, going_on: bool) -> tuple[str, str, str | None]:
    """What it is about, what happened, and a note. An entry's `detail` means something else for each outcome."""
    step, outcome, detail = title_of(definition, entry.step), entry.outcome, entry.detail
    word, target = _WORDS.get(outcome, outcome), title_of(definition, detail or "")
    if entry.kind == "signal":
        is_event = definition is not None and any(event.name == detail for event in definition.events)
        return f"{'Event' if is_event else 'Signal'} {detail}", word, None
    if outcome == "started":
        return "Started a callback", "", None
    if outcome in _LINKS:
        return word.capitalize(), "", None
    if outcome == "patched":
        return "Patched", f"at {step}", f"Set {detail}."
    if outcome == "rejected":
        name, reason = handled_in(definition, detail or "")
        return step, f"rejected {name}", reason
    if entry.kind == "operator":
        return word.capitalize(), f"at {step}", f"Went to {target}." if outcome == "resumed" and detail else detail
    if outcome in ("waiting", "wait"):
        awaited = f" for {detail}" if outcome == "waiting" else ""
        return step, ("waiting" if going_on else "waited") + awaited, None
    if outcome == "deadline":
        return step, word, detail and f"Went to {target}."
    if run.flow.startswith(PREFIX) and outcome in (*COMPLETED, "stay"):
        # The first line is the task's label, and any others are what its `pre`, `post` and `finalize` printed.
        label, _, printed = (detail or "").partition("\n")
        word = {"goto": "chose a case", "stay": "sleeping", "finished": "done"}.get(outcome, word)
        return label if label and "${" in step else step, word, printed or None
    if outcome == "goto" and run.flow.startswith(CANVAS):
        return step, "done", None
    if outcome == "goto":
        return step, f"went to {target}", None
    return step, word, f"After {detail}." if detail and outcome in (*COMPLETED, "stay") else detail


def _span(
    entry: HistoryEntry, later: Sequence[HistoryEntry], now: datetime, open_end: datetime | None
) -> tuple[datetime, datetime | None]:
    start = entry.started_at or entry.ended_at or now
    if entry.outcome in ("waiting", "wait", "spawned"):
        ends = (e for e in later if e.visit != entry.visit or _ends_a_wait(e))
        return start, next((e.started_at or e.ended_at for e in ends), open_end)
    if entry.outcome == "running":
        return start, now
    return start, entry.ended_at if entry.started_at else None


def _ends_a_wait(entry: HistoryEntry) -> bool:
    if _is_handling(entry):
        return entry.outcome in _LEAVES_THE_STEP
    return entry.kind == "attempt" and entry.hook in _ENDS_A_WAIT and entry.outcome != "rejected"
