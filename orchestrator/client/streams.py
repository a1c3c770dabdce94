"""Follows a run: what it emits, and its steps, retries, pauses and ending.

Only what it emits is stored for this. The other updates are derived from its history and its row.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.client import reading, waiting
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import RunUpdate
from orchestrator_stores.enums import Outcome, Status
from orchestrator_stores.messages import streams
from orchestrator_stores.messages.streams import Line

_INTERRUPTED = (Outcome.ERROR, Outcome.TIMEOUT, Outcome.CRASHED, Outcome.CONFLICT)
_CURSOR = re.compile(r"([0-9a-f]{8})" + 4 * r"-([0-9]{1,18})" + r"(-end)?")


@dataclass(slots=True)
class Place:
    """What a cursor holds: the last visit, attempt and item that were told, and the fence of the last pause."""

    run_id: str
    visit: int = 0
    entry: int = 0
    position: int = 0
    pause: int = 0
    ended: bool = False

    @classmethod
    def of(cls, run_id: str, cursor: Any) -> Place:
        match = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if match is None or match[1] != run_id[-8:]:
            raise _bad_cursor(run_id, cursor)
        return cls(run_id, int(match[2]), int(match[3]), int(match[4]), int(match[5]), bool(match[6]))

    @property
    def cursor(self) -> str:
        text = f"{self.run_id[-8:]}-{self.visit}-{self.entry}-{self.position}-{self.pause}"
        return f"{text}-end" if self.ended else text


def _bad_cursor(run_id: str, cursor: Any) -> InvalidInput:
    return InvalidInput(
        f"{cursor!r:.80} is not a cursor of run {run_id}. Pass the `cursor` of one of its updates, or none to watch "
        "from the beginning."
    )


class _Watch:
    def __init__(self, engine: Engine, run_id: Any, after: str | None, timeout: Duration | None) -> None:
        self.engine, self.run_id = engine, reading.run_id_of(run_id)
        self._place = Place(self.run_id) if after in (None, "") else Place.of(self.run_id, after)
        self._deadline = time.monotonic() + reading.patience(timeout)
        self.has_read = False
        self._too_late = False

    @property
    def ended(self) -> bool:
        return self.has_read and self._place.ended

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> list[RunUpdate] | None:
        """The next updates. Once the time is up, a run that keeps emitting is read to its present and no further."""
        if not self.has_read:
            self._verify()
        updates: list[RunUpdate] = []
        caught_up = self._too_late or self._place.ended
        while not (updates or caught_up):
            late, place = self.left <= 0, replace(self._place)  # a read that fails must not move it
            with self.engine.database.connect() as connection:
                lines = streams.page(connection, self.run_id, place.visit, place.entry, place.position)
            if lines is None:
                raise reading.not_found(self.run_id)
            updates = [update for line in lines for update in self._updates(place, line)]
            caught_up = lines[-1].source == "run"
            self._place, self._too_late = place, late and caught_up
        self.has_read = True
        return updates if updates or self.ended else None

    def _verify(self) -> None:
        """A cursor that lies ahead of the run would hide what is yet to come."""
        engine, place = self.engine, self._place
        reading.refuse_uncommitted(engine, self.run_id)
        if place == Place(self.run_id):
            return
        run = reading.load(engine, self.run_id, state=False)
        end = streams.end_of(engine.database.first_row, self.run_id)
        limits = [(place.entry, end.entry), (place.position, end.position), (place.pause, run.fence)]
        if not run.status.ended:  # an ending puts the visit back to where it was before any compensation
            limits += [(place.visit, run.visit), (place.ended, False)]
        if any(told > reached for told, reached in limits):
            raise _bad_cursor(self.run_id, place.cursor)

    def _updates(self, place: Place, line: Line) -> Iterator[RunUpdate]:
        """Moves `place` past the line."""
        if line.visit > place.visit:
            place.visit = line.visit
            yield RunUpdate(place.cursor, "step", line.step, {"visit": line.visit})
        if line.source == "item":
            place.position = line.position
            yield RunUpdate(place.cursor, "emit", line.step, json.loads(line.value or "null"))
        elif line.source == "attempt":
            void = self._void(place, line)
            place.entry = line.entry
            if void or line.outcome in _INTERRUPTED:
                yield RunUpdate(place.cursor, "retry", line.step, {"outcome": line.outcome, "void": void})
        elif line.source == "run":
            yield from self._stop(place, line)

    def _void(self, place: Place, attempt: Line) -> int:
        """How many items an attempt emitted, if its changes were discarded."""
        misused = attempt.outcome == Outcome.PAUSED and attempt.error_type is not None
        if not place.position or not (misused or attempt.outcome in (*_INTERRUPTED, Outcome.REJECTED)):
            return 0
        with self.engine.database.connect() as connection:
            return streams.count_emitted(connection, self.run_id, place.entry, attempt.task_id)

    def _stop(self, place: Place, line: Line) -> Iterator[RunUpdate]:
        status, fence = Status(line.outcome or ""), line.position
        if not (status.ended or (status is Status.PAUSED and fence > place.pause)):
            return
        row = reading.load(self.engine, self.run_id)
        reason = reading.snapshots(self.engine, [row])[0].masked().reason
        if status.ended:
            place.ended = True
            yield RunUpdate(place.cursor, "ended", line.step, {"status": status.value, "reason": reason})
        elif row.fence == fence:
            place.pause = fence
            yield RunUpdate(place.cursor, "paused", line.step, {"reason": reason})


def watch(engine: Engine, run_id: Any, after: str | None, timeout: Duration | None) -> Iterator[RunUpdate]:
    """Malformed arguments are refused at the call. The database is first read for the first update."""
    return _follow(_Watch(engine, run_id, after, timeout))


def awatch(engine: Engine, run_id: Any, after: str | None, timeout: Duration | None) -> AsyncIterator[RunUpdate]:
    return _afollow(_Watch(engine, run_id, after, timeout))


def _follow(watched: _Watch) -> Iterator[RunUpdate]:
    engine, run_id = watched.engine, watched.run_id
    while not watched.ended:
        updates = waiting.until(engine, run_id, watched.check, watched.left, stream=True, strict=not watched.has_read)
        if updates is None:
            raise reading.timed_out(engine, run_id)
        yield from updates


async def _afollow(watched: _Watch) -> AsyncIterator[RunUpdate]:
    engine, run_id = watched.engine, watched.run_id
    while not watched.ended:
        strict = not watched.has_read
        updates = await waiting.auntil(engine, run_id, watched.check, watched.left, stream=True, strict=strict)
        if updates is None:
            raise await waiting.aread(engine, partial(reading.timed_out, engine, run_id))
        for update in updates:
            yield update
