"""Tells what a run is doing, as it commits."""

from __future__ import annotations

import threading
from collections.abc import Callable

from orchestrator.client.views import snapshot
from orchestrator.display.text import ago
from orchestrator.runtime.observers import Observer, step_name
from orchestrator.snapshots import HistoryEntry
from orchestrator_stores.enums import Status
from orchestrator_stores.records import Entry, RunRow, Transition


def place_of(entry: HistoryEntry | Entry) -> str:
    if entry.hook == "handler":  # it belongs to the flow, and only happens to run at this step
        return f"handler at {entry.step}"
    told_by_outcome = entry.hook in (None, "open", "deadline") or (entry.hook, entry.outcome) == ("skip_if", "skipped")
    return entry.step if told_by_outcome else f"{entry.step}.{entry.hook}"


class Narrator(Observer):
    """Follows one run. Of its children, which may be thousands, it tells only the errors."""

    def __init__(self, say: Callable[[str, str, str | None], None]) -> None:
        """`say` gets a place, an outcome and a detail. Nothing is told until `run_id` is set."""
        self.run_id: str | None = None
        self._say, self._lock = say, threading.Lock()
        self._tracebacks: dict[tuple[str, str, str | None], str] = {}

    @property
    def traceback(self) -> str | None:
        """Of the latest error that no retry has mended."""
        with self._lock:
            return next(reversed(self._tracebacks.values()), None)

    def committed(self, transition: Transition) -> None:
        run, before = transition.run, transition.before
        if run.root_id != self.run_id:
            return
        with self._lock:
            for entry in transition.history:
                self._tracebacks.pop((run.id, entry.step, entry.hook), None)
                if entry.traceback:
                    self._tracebacks[run.id, entry.step, entry.hook] = entry.traceback
                if run.id == self.run_id and entry.outcome != "waiting":
                    self._say(place_of(entry), entry.outcome, entry.error or entry.detail)
                elif entry.error:
                    name = step_name(before)
                    self._say(f"{run.flow}.{name}" if name == before.step else name, entry.outcome, entry.error)
            if run.id == self.run_id and (before.status, before.due_at) != (run.status, run.due_at):
                self._say_what_is_next(run)

    def _say_what_is_next(self, run: RunRow) -> None:
        if run.status is Status.WAITING:
            self._say(run.step, "waiting", snapshot(run).masked().reason)
        elif run.status is Status.READY and run.due_at and run.due_at > run.updated_at and not run.tick:
            self._say(run.step, "due", ago(run.due_at, run.updated_at))
