"""The rows that the engine reads, and the set of writes that one transition makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from datetime import datetime
from operator import attrgetter
from typing import Any

from orchestrator_stores.engine_state import (
    AttemptState,
    CleanupState,
    ControlState,
    RelatedRuns,
    RestartState,
    StartOptions,
    WaitState,
)
from orchestrator_stores.enums import InboxKind, Phase, Status

NAME_LENGTH = 255
NO_VISIT = 0  # the visit of a message, a subscription or a child that belongs to the run as a whole
NO_MAP = "{}"  # the `schema_map` of a run that was started without one


@dataclass(slots=True)
class RunRow:
    """One run: its checkpoint. `state`, `context` and `result` are JSON text.

    The fields up to `attempts` are its columns. The rest are the engine state, which shares the `memo` columns.
    """

    id: str
    flow: str
    version: int
    step: str
    queue: str
    root_id: str
    created_at: datetime
    updated_at: datetime
    status: Status = Status.READY
    phase: Phase = Phase.COMPUTE_DELAY
    label: str | None = None
    visit: int = 1
    tick: int = 0
    step_no: int = 0
    attempt: int = 1
    state: str | None = None  # None when the row was read without it
    context: str | None = None
    result: str | None = None
    reason: str | None = None
    error_type: str | None = None
    progress_done: int | None = None
    progress_total: int | None = None
    hero_type: str | None = None
    hero_id: str | None = None
    run_key: str | None = None
    unique_key: str | None = None
    wanted_key: str | None = None
    parent_id: str | None = None
    parent_visit: int | None = None
    child_no: int | None = None
    schedule: str | None = None
    scheduled_for: datetime | None = None
    priority: int | None = None
    timeout: float | None = None
    fence: int = 0
    revision: int = 0
    ticket: int | None = None
    worker: str | None = None
    task_id: str | None = None
    claim: int | None = None  # a number of the claimant's own: a doubled message has the same task id
    sends: int = 0
    due_at: datetime | None = None
    send_at: datetime | None = None
    resend_at: datetime | None = None
    claimed_at: datetime | None = None
    entered_at: datetime | None = None
    deadline_at: datetime | None = None
    ended_at: datetime | None = None
    headers: str | None = None  # the Celery headers of its start
    schema_map: str | None = None  # the `schema_translate_map` of its start
    hidden: str | None = None  # redacted values that it was handed by another run
    wait_digest: str | None = None  # of the events that its step waited for when it subscribed
    attempt_task_id: str | None = None  # of an attempt that was handed off. `task_id` is then that of its message
    fair_key: str | None = None  # as it was given
    turn_key: str | None = None  # a digest of whatever it takes turns by
    backlog: str | None = None  # its place in the backlog, while it is due and has no message

    handler_digest: str | None = None  # of the events that its handlers listened for when it subscribed
    attempts: AttemptState = field(default_factory=AttemptState)
    wait: WaitState = field(default_factory=WaitState)
    control: ControlState = field(default_factory=ControlState)
    cleanup: CleanupState = field(default_factory=CleanupState)
    related: RelatedRuns = field(default_factory=RelatedRuns)
    options: StartOptions = field(default_factory=StartOptions)
    restart: RestartState = field(default_factory=RestartState)
    unknown_keys: dict[str, dict[str, Any]] = field(default_factory=dict)  # that a newer release wrote, by column

    @property
    def celery_task_id(self) -> str | None:
        """The id under which Celery and Flower know the latest attempt."""
        return self.attempt_task_id or self.task_id

    def copy(self) -> RunRow:
        """A snapshot, which later changes to this row leave alone."""
        groups = [kind(*values(self)) for kind, values in _GROUP_VALUES]
        return RunRow(*_column_values(self), *groups, self.unknown_keys)  # type: ignore[call-arg]


GROUPS: dict[str, Any] = {
    each.name: each.default_factory for each in fields(RunRow) if is_dataclass(each.default_factory)
}
_column_values = attrgetter(*(each.name for each in fields(RunRow) if each.default_factory is MISSING))
_GROUP_VALUES = [(kind, attrgetter(*(f"{name}.{each.name}" for each in fields(kind)))) for name, kind in GROUPS.items()]

# What the runs that come from a run take over from it: its children and its restarts.
INHERITED = ("context", "headers", "schema_map", "hidden", "fair_key")


@dataclass(slots=True)
class Entry:
    """One line of a run's history."""

    run_id: str
    kind: str
    step: str
    visit: int
    outcome: str
    ended_at: datetime | None
    hook: str | None = None
    tick: int | None = None
    attempt: int | None = None
    detail: str | None = None
    error: str | None = None
    error_type: str | None = None
    traceback: str | None = None
    output: str | None = None
    actor: str | None = None
    worker: str | None = None
    task_id: str | None = None
    started_at: datetime | None = None
    id: int | None = None


@dataclass(slots=True)
class InboxMessage:
    """News for a run, written without locking it."""

    run_id: str
    kind: InboxKind
    name: str | None = None
    payload: str | None = None
    visit: int | None = None
    dedupe: str | None = None
    sender: str | None = None
    payload_info: str | None = None  # the payload's time zones and redacted values
    asked: bool | None = None  # its sender waits for the reply
    event_id: int | None = None
    id: int | None = None


@dataclass(slots=True)
class Transition:
    """All that one decision writes. It commits whole, and only if the row is still `before`."""

    before: RunRow
    run: RunRow
    history: list[Entry] = field(default_factory=list)
    messages: list[InboxMessage] = field(default_factory=list)
    children: list[RunRow] = field(default_factory=list)
    release: range | None = None  # numbers of the held children that may begin
    cancel_children: str | None = None  # the payload of a message to each live child
    cancels_all: bool = False  # those of earlier spawns too
    subscribe: dict[str, list[str]] = field(default_factory=dict)  # the topics that replace those of each event
    unsubscribe: bool = False
    unsubscribe_handlers: bool = False
    received: list[InboxMessage] = field(default_factory=list)  # new messages that this transition read
    kept: list[int] = field(default_factory=list)  # those of them to hold for a step
    used: int | None = None
    reply: str | None = None  # to the message that was used
    rejected: bool = False  # that reply is the reason
    answers: bool = False  # an asker may have its answer now
    discard: list[str] = field(default_factory=list)  # names whose held messages go unused
    notices: list[tuple[str, str]] = field(default_factory=list)  # for listeners: what happened, at which step
    after_commit: list[Callable[[], object]] = field(default_factory=list)  # a crash may skip them

    @property
    def only_moves_and_posts(self) -> bool:
        """True if all that it writes is the run's row, history, new inbox messages and the one that it used."""
        return not (
            self.children
            or self.release
            or self.cancel_children
            or self.subscribe
            or self.unsubscribe
            or self.unsubscribe_handlers
            or self.received
            or self.discard
        )
