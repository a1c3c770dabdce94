"""The engine's own bookkeeping about a run. None of it grows with the steps taken.

A run has one of each dataclass below, and `runs/rows.py` stores them. Their values are replaced, never changed in
place, so a shallow copy of each is a snapshot.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from orchestrator_stores.enums import LossKind, PausedFrom, Phase, Status


def _from_seconds(value: float | datetime) -> datetime:
    return value if isinstance(value, datetime) else datetime.fromtimestamp(value, UTC)


Timestamp = Annotated[datetime, BeforeValidator(_from_seconds), PlainSerializer(datetime.timestamp, float)]


class Record(BaseModel):
    """A value that is stored as a JSON object. It keeps the keys that a newer release has added."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Next(Record):
    to: Literal["next"] = "next"


class Goto(Record):
    to: Literal["goto"] = "goto"
    step: str


class Repeat(Record):
    to: Literal["repeat"] = "repeat"
    after: float


class End(Record):
    to: Literal["end"] = "end"
    status: Status
    reason: str | None = None
    error_type: str | None = None


class PauseRequest(Record):
    to: Literal["pause"] = "pause"
    reason: str


Move = Annotated[Next | Goto | Repeat | End, Field(discriminator="to")]
Request = Annotated[PauseRequest | End, Field(discriminator="to")]


class Position(NamedTuple):
    step: str
    visit: int
    tick: int
    step_no: int


class PlannedEnd(End):
    """How a run will end once it has cleaned up. `place` is where it was before that."""

    place: Position


class Compensation(Record):
    """A visit to undo, whether it completed, and the idempotency key that it had.

    With `children_before`, it stands for those of that visit's finished children that have a lower number.
    """

    step: str
    completed: bool
    key: str
    visit: int | None = None
    children_before: int | None = None


class ChildGroup(Record):
    """The children of one spawn."""

    parent: str
    visit: int
    total: int
    on_error: str
    limit: int = 0
    released: int = 0  # the children with a lower number may begin
    ahead: tuple[int, ...] = ()  # those that ended before they were released
    ended: int = 0
    failed: int = 0
    failure: str | None = None  # the first one's
    stuck: int = 0  # how many are paused, or wait for a paused child
    stuck_ids: tuple[str, ...] = ()  # the first few of them
    before: ChildGroup | None = None  # the group whose results the spawning step could read
    named: bool | None = None  # its results are a dict
    undo: bool | None = None
    until: int | None = None  # in a race, how many must finish
    winners: tuple[int, ...] | None = None


class Branch(Record):
    """What a child's spawn said of it, if that had names, `until` or `undo`."""

    name: str | None = None
    races: bool = False
    undo_step: str | None = None  # the step that spawned it with `undo=True`
    limit: int | None = None


class Debounce(Record):
    replaces: bool  # it cancels the run that holds its hero or key, rather than wait for it


class Interrupted(Record):
    """Where a run was when a handler became due. `name` is that of the message to handle, once it is known."""

    status: Status
    phase: Phase
    due_at: Timestamp | None
    reason: str | None
    attempt: int
    failures: int
    crashes: int
    lost: LossKind | None
    error_type: str | None
    reminder_skipped: bool = False
    name: str | None = None


class Overrides(Record):
    """What was given at the start, and outranks the flow's own. `redacted` serves processes without the code."""

    queue: str | None = None
    timeout: float | None = None
    label: str | None = None
    redacted: tuple[str, ...] = ()


class KeyOrigin(NamedTuple):
    """The run and visit whose idempotency keys a restarted run keeps."""

    run_id: str
    visit: int


class EarlierRuns(Record):
    """The runs that this one restarts, oldest first, and when the first of them began."""

    ids: tuple[str, ...]
    since: Timestamp


class CompletedStep(Record):
    """Where a step was leading, and with what result, when a cancel overrode that."""

    move: Move
    result: str | None


class BeforeFinalizer(Record):
    """What a finalizer's own spawns and failure would hide from a restart."""

    status: Status
    child_group: ChildGroup | None


class CarriedSpawn(Record):
    """An earlier run's spawn whose children this run goes on with. With `anew`, the step runs again to name them."""

    step: str
    group: ChildGroup
    anew: bool = False


class SavedState(Record):
    state: str
    version: int


NEXT = Next()
NO_OVERRIDES = Overrides()


@dataclass(slots=True)
class AttemptState:
    failures: int = 0  # of the retry budget
    crashes: int = 0
    lost: LossKind | None = None
    code_missing_since: Timestamp | None = None
    woken_while_running: bool = False
    maybe_entered: bool = False  # the visit's first attempt was lost, and its body may have begun


@dataclass(slots=True)
class WaitState:
    awaits: dict[str, bool] = field(default_factory=dict)  # the names waited for, and whether each is a mailbox
    listening: bool = False  # the body runs only for a signal or an event
    subscribed: bool = False
    topics: dict[str, list[str]] = field(default_factory=dict)  # by the event's name
    unread: dict[str, int] = field(default_factory=dict)  # how many are delivered and not yet used, by name
    closed_signals: tuple[str, ...] = ()  # the names that an ended visit waited for
    tick_at: Timestamp | None = None  # of a polling step's next tick, or when a run that waits its turn may begin
    remind_at: Timestamp | None = None
    reminded: int = 0
    reminder_skipped: bool = False
    handled: tuple[str, ...] = ()  # the names that are for handlers
    handler_topics: dict[str, list[str]] = field(default_factory=dict)  # by the event's name
    handlers_closed: bool = False  # by a cancel, or by a handler's own ending


@dataclass(slots=True)
class ControlState:
    request: Request | None = None  # a pause or a cancel that waits for the running attempt
    paused_from: PausedFrom | None = None
    next_move: Move | None = None  # where to go once the step has been left
    held: bool = False  # a child over its parent's limit
    interrupted: Interrupted | None = None
    unprepared: bool = False  # it goes through `Phase.PREPARE` before it begins
    skips_message: bool = False  # the oldest message for a handler is to be dropped


@dataclass(slots=True)
class CleanupState:
    ending: PlannedEnd | None = None
    compensations: tuple[Compensation, ...] = ()  # those that are left, in order
    compensable: tuple[str, ...] = ()  # the steps reached that had a compensation then
    compensated: bool = False
    needs_code: bool = False  # only a process with the flow's code can end this run
    undoes_children: bool = False  # it has spawned with `undo=True`
    unplanned_before: int | None = None  # the compensations of visits before this one are yet to be planned
    finalized: bool = False  # set only if the run still had children then


@dataclass(slots=True)
class RelatedRuns:
    child_group: ChildGroup | None = None  # of the latest spawn
    successors: tuple[str, ...] = ()  # the runs that wait to replace this one
    background: ChildGroup | None = None  # counts the children that only the run's ending waits for


@dataclass(slots=True)
class StartOptions:
    overrides: Overrides = field(default_factory=lambda: NO_OVERRIDES)
    origin: KeyOrigin | None = None
    exclusive: bool = False
    hero_model: str | None = None
    trace: dict[str, str] | None = None
    reports_end: bool = False
    branch: Branch | None = None
    debounce: Debounce | None = None


@dataclass(slots=True)
class RestartState:
    """What this run goes on from, and what a restart of it will need."""

    earlier: EarlierRuns | None = None
    carried: CarriedSpawn | None = None
    completed_step: CompletedStep | None = None
    lost_visit: int | None = None  # the visit whose last attempt has no known outcome
    before_finalizer: BeforeFinalizer | None = None
    work_digest: str | None = None  # of what a child was spawned with
    first_state: SavedState | None = None  # of a child that may be compensated, and must then begin anew
    undoes: bool = False  # it runs the compensations of a finished child
    effects_in: str | None = None  # the finished run that it undoes, or that it is a copy of
