"""Reads what is committed, on a connection of its own and without the engine's code."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

_TIMES = ("due_at", "send_at", "resend_at", "claimed_at", "deadline_at")
_RUN = (
    *(
        "id",
        "flow",
        "status",
        "phase",
        "step",
        "visit",
        "fence",
        "revision",
        "reason",
        "error_type",
        "result",
        "ticket",
    ),
    *("backlog", "worker", "parent_id", "parent_visit", "run_key", "child_no", "attempt", "state", "memo", *_TIMES),
)
_ENTRY = ("id", "run_id", "kind", "step", "visit", "outcome", "hook", "detail", "output")
_MEMO = dict.fromkeys(("listening", "subscribed", "held", "origin", "then", "ending", "handler_topics"))


class Row(SimpleNamespace):
    def __repr__(self):
        return f"run {self.id} ({self.status} at {self.step}, {self.phase}, fence {self.fence})"


def parsed(value):
    return json.loads(value) if isinstance(value, str) else value


def _time(value):
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value and (value if value.tzinfo else value.replace(tzinfo=UTC))


class Tables:
    def __init__(self, database):
        self._connection = database.engine.raw_connection()
        self._cursor = self._connection.cursor()
        self._sqlite = database.is_sqlite
        self._version = None

    def close(self):
        self._connection.close()

    def query(self, sql):
        self._cursor.execute(sql)
        return self._cursor.fetchall()

    def empty(self, names):
        self._cursor.execute("BEGIN")
        for name in names:
            self._cursor.execute(f"DELETE FROM {name}")
        self._cursor.execute("COMMIT")
        self._seen, self._last_entry = {}, 0

    def may_have_changed(self):
        if not self._sqlite:
            return True
        before, self._version = self._version, self.query("PRAGMA data_version")
        return before != self._version

    def changed_runs(self):
        for values in self.query(f"SELECT {', '.join(_RUN)} FROM orchestrator_runs ORDER BY id"):
            if self._seen.get(values[0]) != values:
                self._seen[values[0]] = values
                row = dict(zip(_RUN, values, strict=True))
                row |= {name: _time(row[name]) for name in _TIMES} | parsed(row.pop("state"))
                yield Row(**_MEMO | parsed(row.pop("memo")) | row)

    def new_entries(self):
        rows = self.query(
            f"SELECT {', '.join(_ENTRY)} FROM orchestrator_history WHERE id > {self._last_entry} ORDER BY id"
        )
        self._last_entry = rows[-1][0] if rows else self._last_entry
        return [SimpleNamespace(**dict(zip(_ENTRY, row, strict=True))) for row in rows]

    def ledger(self):
        return sorted(number for (number,) in self.query("SELECT call_no FROM ledger"))

    def sent(self):
        """The payloads of all committed signals and events."""
        rows = self.query(
            "SELECT payload FROM orchestrator_inbox WHERE kind = 'signal' "
            "UNION ALL SELECT payload FROM orchestrator_events"
        )
        return {parsed(payload) for (payload,) in rows}

    def post_due(self):
        """When a sweeper should next deliver a message or route an event, if any is left."""
        times = self.query(
            "SELECT pending_since FROM orchestrator_inbox WHERE state IN ('new', 'pending') "
            "UNION ALL SELECT created_at FROM orchestrator_events WHERE state = 'new'"
        )
        return min((_time(time) for (time,) in times), default=None)
