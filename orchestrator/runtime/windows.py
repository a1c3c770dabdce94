"""Keeps the backlog in SQL. For each queue and priority, the broker holds only a window of messages.

A process decides before its commit, without a query, whether a run gets a message: it spends a small allowance, which
it renews by counting afterwards. Whoever puts a run in the backlog, or ends a message while there is one, then calls
`publishing.refill`. So a backlog is never left behind an empty window, and the sweepers make up for a crash.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator_stores import workers
from orchestrator_stores.db.database import Database
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import backlog
from orchestrator_stores.workers import WorkerRow

_COUNTDOWNS = 32  # the fewest that a window may hold besides its due messages
_WORKERS_TRUSTED_FOR = timedelta(seconds=3)
# One process's estimate of the database's time may be a little behind another's.
CLOCK_SLACK = timedelta(seconds=0.05)


@dataclass(slots=True)
class _Window:
    """What this process knows of one window."""

    due_allowance: int
    countdown_allowance: int
    last_place: str = ""  # of the key that had the latest turn
    crowded: bool = False


class Windows:
    """`smallest` is the size of a window without workers, and the largest allowance."""

    def __init__(self, smallest: int) -> None:
        self._smallest = smallest
        self._known: dict[str, _Window] = defaultdict(lambda: _Window(smallest, smallest))
        self._workers: list[WorkerRow] = []
        self._workers_read_at: datetime | None = None

    def _of(self, run: RunRow) -> _Window:
        return self._known[backlog.window_of(run.queue, run.priority)]

    def admit(self, run: RunRow) -> None:
        """Take its message away from a run that is about to be written, if the allowance is spent."""
        if run.resend_at is None or run.due_at is None:
            return
        window = self._of(run)
        if run.due_at > run.updated_at:
            if not self.take_countdown(run):
                run.send_at, run.resend_at, run.sends = run.due_at, None, 0
        elif window.due_allowance > 0:
            window.due_allowance -= 1
        else:
            backlog.add(run)

    def take_countdown(self, run: RunRow) -> bool:
        window = self._of(run)
        if window.countdown_allowance <= 0:
            return False
        window.countdown_allowance -= 1
        return True

    def needs_count(self, run: RunRow) -> bool:
        """True if this run, which has been committed, used up an allowance or found none."""
        if run.backlog:
            return True
        if run.due_at is None or not (run.resend_at or run.send_at):
            return False
        window = self._of(run)
        return (window.countdown_allowance if run.due_at > run.updated_at else window.due_allowance) <= 0

    def is_crowded(self, run: RunRow) -> bool:
        """True if the window last held far more than its size, as when many countdowns end together."""
        return self._of(run).crowded

    def last_place(self, run: RunRow) -> str:
        """A new process goes on from this run's key. If each began at the first key, the last would starve."""
        return self._of(run).last_place or backlog.place_of(run)

    def note_turn(self, run: RunRow) -> None:
        self._of(run).last_place = backlog.place_of(run)

    def next_to_send(self, database: Database, run: RunRow, *, from_backlog: bool) -> list[RunRow]:
        """Count the messages in this run's window. Returns the runs of the backlog for which there is room."""
        window, now = self._of(run), database.now()
        size = self._size(database, run.queue, now)
        countdowns, found = max(size, _COUNTDOWNS), []
        with database.connect() as connection:
            due, later = backlog.count_messages(connection, run, now + CLOCK_SLACK, 3 * size + countdowns)
            room = size - due
            wanted = min(room, backlog.BATCH)
            # Not for every free place, since a batch costs little more than one run.
            if from_backlog and room > size // 4:
                name = backlog.window_of(run.queue, run.priority)
                found = backlog.next_runs(connection, name, self.last_place(run), now + CLOCK_SLACK, wanted)
        if found:
            self.note_turn(found[-1])
        # While runs wait in the backlog, no new one may pass them.
        waiting = from_backlog and (len(found) == wanted or room <= size // 4)
        window.due_allowance = 0 if waiting else min(room - len(found), self._smallest)
        window.countdown_allowance = min(countdowns - later, self._smallest)
        window.crowded = due > 2 * size
        return found

    def _size(self, database: Database, queue: str, now: datetime) -> int:
        """More than the queue's workers can prefetch, or a busy one could hold it all while another stood idle."""
        if self._workers_read_at is None or abs(now - self._workers_read_at) > _WORKERS_TRUSTED_FOR:
            with database.connect() as connection:
                self._workers = workers.seen_since(connection, now - timedelta(minutes=1))
            self._workers_read_at = now
        reports = [worker.report for worker in self._workers]
        capacity = sum(report.capacity for report in reports if report.queues is None or queue in report.queues)
        return max(capacity * 3 // 2, self._smallest)
