"""Tells on stderr what a run is doing while `run` waits for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from rich.text import Text

from orchestrator.cli.output import ago, cell, console, status
from orchestrator.cli.views import place_of
from orchestrator.client.views import snapshot
from orchestrator.runtime.observers import Observer, step_name
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow, Transition


class Narrator(Observer):
    """Follows one run. Of its children, which may be thousands, it tells only the errors."""

    def __init__(self, *, quiet: bool) -> None:
        self._screen, self._lock = console(stderr=True), threading.Lock()
        self._screen.quiet = quiet
        self._began = time.monotonic()
        self._run_id: str | None = None
        self._tracebacks: dict[tuple[str, str, str | None], str] = {}
        self._width = 0

    def follow(self, run_id: str, steps: Iterable[str]) -> None:
        self._run_id, self._began = run_id, time.monotonic()
        self._width = max(map(len, steps), default=0)

    @property
    def traceback(self) -> str | None:
        """Of the latest error that no retry has mended."""
        with self._lock:
            return next(reversed(self._tracebacks.values()), None)

    def committed(self, transition: Transition) -> None:
        run, before = transition.run, transition.before
        if run.root_id != self._run_id:
            return
        with self._lock:
            for entry in transition.history:
                self._tracebacks.pop((run.id, entry.step, entry.hook), None)
                if entry.traceback:
                    self._tracebacks[run.id, entry.step, entry.hook] = entry.traceback
                if run.id == self._run_id and entry.outcome != "waiting":
                    self._say(place_of(entry), entry.outcome, entry.error or entry.detail)
                elif entry.error:
                    name = step_name(before)
                    self._say(f"{run.flow}.{name}" if name == before.step else name, entry.outcome, entry.error)
            if run.id == self._run_id and (before.status, before.due_at) != (run.status, run.due_at):
                self._say_what_is_next(run)

    def _say_what_is_next(self, run: RunRow) -> None:
        if run.status is Status.WAITING:
            self._say(run.step, "waiting", snapshot(run).masked().reason)
        elif run.status is Status.READY and run.due_at and run.due_at > run.updated_at and not run.tick:
            self._say(run.step, "due", ago(run.due_at, run.updated_at))

    def _say(self, place: str, outcome: str, detail: str | None) -> None:
        clock = Text(f"{time.monotonic() - self._began:6.1f}s", style="dim")
        name, how = cell(place), status(outcome)
        name.pad_right(max(self._width - name.cell_len, 0))
        how.pad_right(max(len("finished") - how.cell_len, 0))
        told = Text("  ").join((clock, name, how, cell(detail)))
        told.rstrip()
        self._screen.print(told, soft_wrap=True)
