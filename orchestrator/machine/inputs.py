"""Everything that can happen to a run: the inputs of `decide`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from orchestrator.authoring.results import StepResult
from orchestrator_stores.engine_state import Compensation
from orchestrator_stores.enums import HookName
from orchestrator_stores.records import Entry, InboxMessage, RunRow


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An exception, as text that can be stored."""

    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True, slots=True)
class AttemptOutput:
    """What an attempt that returned leaves to be saved."""

    state: str
    step_no: int
    progress: tuple[int, int | None] | None = None
    output: str | None = None
    topics: Mapping[str, list[str]] | None = None  # of the step's events, by the keys that this state gives
    hidden: str | None = None  # the run's `hidden` column
    handler_topics: Mapping[str, list[str]] | None = None  # likewise, of the handlers' events
    reply: str | None = None  # what `ctx.reply` was given


# Reported by the worker that holds the run. `hook` names the code that ran; None is the step's body.


@dataclass(frozen=True, slots=True)
class Returned:
    result: StepResult
    hook: HookName | None = None
    message: InboxMessage | None = None
    children: Sequence[RunRow] = ()
    history: Sequence[Entry] = ()  # of children that go on from those of an earlier run
    started: Sequence[RunRow] = ()  # the rows of the result's `starts`
    error: ErrorInfo | None = None  # the result's


@dataclass(frozen=True, slots=True)
class Respawned:
    """A restarted run has made the children of the spawn that it goes on from, without running the step again."""

    spawn: Returned
    deadline_at: datetime | None


@dataclass(frozen=True, slots=True)
class HookDone:
    hook: HookName
    detail: str | None = None  # for the history


@dataclass(frozen=True, slots=True)
class Refused:
    """The code raised `Rejected` for this message."""

    message: InboxMessage
    reason: str
    hook: HookName | None


@dataclass(frozen=True, slots=True)
class Prepared:
    """The state has been loaded and is to be saved, with the topics that it gives."""


@dataclass(frozen=True, slots=True)
class Yielded:
    """No code was called, because a handler goes first."""


@dataclass(frozen=True, slots=True)
class MessageFound:
    """The oldest of the messages that wait for a handler."""

    message: InboxMessage


@dataclass(frozen=True, slots=True)
class Raised:
    error: ErrorInfo
    hook: HookName | None
    retryable: bool
    recorded: bool = False  # a timeout that the sweeper has already written to the history
    not_before: float = 0.0  # the least wait before a retry, in seconds


@dataclass(frozen=True, slots=True)
class NeedsOperator:
    """Only a person can help: a broken rule, state that does not fit, or the crash of an at-most-once step."""

    reason: str
    error: ErrorInfo
    hook: HookName | None


@dataclass(frozen=True, slots=True)
class DelayComputed:
    due_at: datetime


@dataclass(frozen=True, slots=True)
class Opened:
    deadline_at: datetime | None
    topics: Mapping[str, list[str]]


@dataclass(frozen=True, slots=True)
class EventsChanged:
    """A deploy has given the step other events or keys since the run began to wait there."""

    topics: Mapping[str, list[str]]


@dataclass(frozen=True, slots=True)
class Expired:
    """The visit's deadline has passed."""


@dataclass(frozen=True, slots=True)
class NoCodeDue:
    """No code was due: the run goes on as its row says."""


@dataclass(frozen=True, slots=True)
class Throttled:
    until: datetime | None


@dataclass(frozen=True, slots=True)
class CompensationPlanned:
    compensations: Sequence[Compensation]
    unplanned_before: int | None = None


@dataclass(frozen=True, slots=True)
class ChildrenToUndo:
    """The next finished children of a spawn with `undo=True`. Those below the number `before` may follow."""

    ids: Sequence[str]
    before: int | None


@dataclass(frozen=True, slots=True)
class StartsGoOn:
    """A further start has put off a debounced run."""

    until: datetime


@dataclass(frozen=True, slots=True)
class KeyChecked:
    """A replacing run looked for the others with its hero or key. With none left, it now holds it."""

    others: Sequence[str]


@dataclass(frozen=True, slots=True)
class CodeMissing:
    """This worker lacks the run's code. With `hopeless`, waiting for another worker is no use."""

    what: str
    hopeless: bool = False
    of_handler: bool = False  # all that it lacks is the handler of the message in hand


@dataclass(frozen=True, slots=True)
class Lost:
    """The running attempt will never report."""

    outcome: Literal["crashed", "timeout"]
    why: str
    certain: bool = False  # it rests on more than a lease, which also lapses while the database is away


@dataclass(frozen=True, slots=True)
class RolledBack:
    """The database undid the attempt's transaction: for a serialization failure or a deadlock, if `conflict`."""

    error: ErrorInfo
    hook: HookName | None
    conflict: bool
    disk_full: bool = False  # an outage, which is no fault of the step's however often it happens


# From outside.


@dataclass(frozen=True, slots=True)
class Delivered:
    messages: Sequence[InboxMessage]


@dataclass(frozen=True, slots=True)
class Recheck:
    """A deploy may have changed the events that the run's step, or its `handlers`, should listen for."""

    handlers: bool = False


@dataclass(frozen=True, slots=True)
class Pause:
    by: str | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Resume:
    by: str | None = None
    step: str | None = None


@dataclass(frozen=True, slots=True)
class Skip:
    by: str | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    by: str | None = None
    reason: str | None = None
    force: bool = False


@dataclass(frozen=True, slots=True)
class Wake:
    by: str | None = None


@dataclass(frozen=True, slots=True)
class Patch:
    """`changes` are masked, for the history. `state` replaces the one whose digest is `based_on`."""

    by: str | None
    changes: dict[str, Any]
    based_on: str
    state: str
    version: int
    hidden: str | None


AttemptReport = (
    Returned
    | Respawned
    | HookDone
    | Refused
    | Prepared
    | Yielded
    | MessageFound
    | ChildrenToUndo
    | StartsGoOn
    | Raised
    | NeedsOperator
    | DelayComputed
    | Opened
    | EventsChanged
    | Expired
    | NoCodeDue
    | Throttled
    | CompensationPlanned
    | KeyChecked
    | CodeMissing
    | Lost
    | RolledBack
)
Action = Pause | Resume | Skip | Cancel | Wake | Patch
ExternalInput = Delivered | Recheck | Action
Input = AttemptReport | ExternalInput
