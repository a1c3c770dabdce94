"""What a step returns, and what it reads from its context."""

from __future__ import annotations

import bisect
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from orchestrator.authoring.definition import NewRun
from orchestrator_stores.enums import Status

Kind = Literal[
    "done",
    "stay",
    "wait",
    "repeat",
    "reattempt",
    "goto",
    "skip",
    "pause",
    "finish",
    "fail",
    "cancel",
    "spawn",
]


class Route(NamedTuple):
    """The queue, priority and timeout of a run's attempts from now on."""

    queue: str | None
    priority: int | None
    timeout: float | None


@dataclass(frozen=True, slots=True)
class StepResult:
    """Made by a method of `StepContext`, such as `ctx.goto("ship")`, and returned from the step."""

    kind: Kind
    after: float = 0.0
    step: str | None = None
    reason: str | None = None
    value: str | None = None  # as JSON text
    children: tuple[NewRun, ...] = ()
    limit: int | None = None
    on_error: str = "fail"
    names: tuple[str, ...] | None = None  # of the children
    until: int | None = None
    undo: bool = False
    # No method of `StepContext` sets the rest. A canvas needs them.
    route: Route | None = None
    error: BaseException | None = None  # why it fails
    task_id: str | None = None  # of the Celery task that the attempt has called
    continues_children: bool = False  # spawn those of the run that this one restarts, from where each had got to
    starts: tuple[NewRun, ...] = ()  # runs that begin with the checkpoint, and for which nothing waits
    after_commit: tuple[Callable[[], object], ...] = ()


@dataclass(frozen=True, slots=True)
class Received:
    """The signal or event that woke a step: `ctx.signal.payload`."""

    name: str
    payload: Any


@dataclass(frozen=True, slots=True)
class ChildResult:
    """One child's outcome in `ctx.results`, after `ctx.spawn(..., on_error="collect")`."""

    ok: bool
    value: Any
    error: str | None


class LargeResults(UserList[Any]):
    """`ctx.results` when they are too large to hold at once. It keeps the batch that was read last.

    A change, such as `sort` or `append`, reads all of them into `data`, which is used from then on.
    """

    def __init__(self, batches: Sequence[range], read: Callable[[range], list[Any]]) -> None:
        self._batches = batches
        self._read = read
        self._latest: tuple[range, list[Any]] = (range(0), [])

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(self)

    @property
    def in_memory(self) -> bool:
        return "data" in vars(self)

    def __len__(self) -> int:
        return len(self.data) if self.in_memory else self._batches[-1].stop

    def __getitem__(self, index: Any) -> Any:
        if self.in_memory:
            return self.data[index]
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        number = range(len(self))[index]
        batch, results = self._latest
        if number not in batch:
            batch = self._batches[bisect.bisect_right(self._batches, number, key=lambda each: each.stop)]
            results = self._read(batch)
            self._latest = (batch, results)
        return results[number - batch.start]

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __contains__(self, item: object) -> bool:
        return any(result == item for result in self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | UserList):
            return NotImplemented
        return len(self) == len(other) and all(mine == theirs for mine, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<the results of {len(self):,} children>"

    # UserList would read all of them for these two, and make the next four of this class.
    count = Sequence.count  # type: ignore[assignment]
    index = Sequence.index  # type: ignore[assignment]

    def copy(self) -> Any:
        return list(self)

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    def __copy__(self) -> Any:
        return list(self)


@dataclass(frozen=True, slots=True)
class Undoing:
    """The step that a `compensate` hook undoes. Unless it `completed`, its effect may or may not have happened."""

    step: str
    completed: bool
    idempotency_key: str
    visit: int = 0


@dataclass(frozen=True, slots=True)
class Ending:
    """How the run is about to end: `ctx.ending`, in `compensate` and `finalize`."""

    status: Status
    reason: str | None
