"""What reads return: immutable pictures of a run and of its history."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypeVar

from orchestrator import redaction
from orchestrator_stores.enums import Status

Result = TypeVar("Result", covariant=True, default=Any)


class Progress(NamedTuple):
    done: int
    total: int | None


class Children(BaseModel):
    """Counts for the run's latest `spawn`. `failed` includes cancelled children."""

    model_config = ConfigDict(frozen=True)

    total: int
    ended: int
    failed: int
    paused: int


if TYPE_CHECKING:

    class _Model(BaseModel, Generic[Result]): ...

else:

    class _Model(BaseModel):
        def __class_getitem__(cls, result):
            # No field depends on the result's type, so every run has one class and one JSON schema.
            return cls


class Run(_Model[Result]):
    """A run as it was when read. Call `flows.get(run.id)` for a newer picture.

    >>> run = flows.start(Checkout(order_id=1))
    >>> run.status == "ready"
    True
    """

    model_config = ConfigDict(frozen=True)

    id: str
    flow: str
    version: int
    status: Status
    step: str
    visit: int
    step_no: int
    attempt: int
    state: dict[str, Any]
    result: Any
    context: dict[str, Any]
    reason: str | None
    error_type: str | None
    waiting_for: list[str]
    progress: Progress | None
    children: Children | None
    hero: tuple[str, str] | None
    key: str | None
    parent_id: str | None
    root_id: str
    schedule: str | None
    scheduled_for: datetime | None
    queue: str
    priority: int | None
    due_at: datetime | None
    deadline_at: datetime | None
    created_at: datetime
    updated_at: datetime
    ended_at: datetime | None
    redacted: list[str]
    _hidden: tuple[str, ...] = ()

    def masked(self) -> Self:
        """The run as people may see it: without its `redacted` fields' values, or those that it got from other runs."""
        if not (self.redacted or self._hidden):
            return self
        hidden = self._secrets()
        shown = ("state", "result", "context", "reason", "key")
        hero = self.hero and (self.hero[0], redaction.scrub(self.hero[1], hidden))
        return self.model_copy(update={"hero": hero, **self._without(hidden, self, shown)})

    def masked_history(self, entries: Iterable[HistoryEntry]) -> list[HistoryEntry]:
        """Entries of this run, likewise. Workers mask what they write, but not an operator's words."""
        hidden = self._secrets()
        shown = ("detail", "error", "traceback", "output") if self.redacted or hidden else ()
        return [entry.model_copy(update=self._without(hidden, entry, shown)) for entry in entries]

    def _secrets(self) -> list[str]:
        return redaction.spelt_out({*self._hidden, *redaction.values_under(self.redacted, self.state, self.result)})

    def _without(self, hidden: Collection[str], model: BaseModel, fields: Iterable[str]) -> dict[str, Any]:
        return {name: redaction.mask(getattr(model, name), self.redacted, hidden) for name in fields}


class HistoryEntry(BaseModel):
    """One line of a run's timeline. `kind` is "attempt", "signal", "operator", or "link" to a callback or an undo run.

    `hook` is None for a step's body. The attempt now scheduled or running comes last, and has no `id`.
    """

    model_config = ConfigDict(frozen=True)

    id: int | None
    run_id: str
    kind: str
    step: str
    hook: str | None
    visit: int
    tick: int | None
    attempt: int | None
    outcome: str
    detail: str | None
    error: str | None
    error_type: str | None
    traceback: str | None
    output: Any
    by: str | None
    worker: str | None
    task_id: str | None
    started_at: datetime | None
    ended_at: datetime | None


class RunUpdate(NamedTuple):
    """One item of `flows.watch`. `kind` is "emit", "step", "retry", "paused" or "ended".

    `value` is what was emitted, or for the other kinds a dict of details. `watch(id, after=cursor)` goes on from here.
    """

    cursor: str
    kind: str
    step: str
    value: Any
