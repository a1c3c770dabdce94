"""The rows that the engine reads, and the set of writes that one transition makes."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator_stores.enums import InboxKind, Phase, Status

NO_MAP = "{}"  # the `schema_map` of a run that was started without one


@dataclass(slots=True)
class RunRow:
    """One run: its checkpoint. `state`, `context` and `result` are JSON text.

    The fields from `failures` on are the engine's own bookkeeping and share the `memo` columns. None of them grows
    with the steps taken. Their values are replaced, never changed in place, so a shallow copy is a snapshot.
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

    failures: int = 0  # of the retry budget
    crashes: int = 0
    lost: str | None = None  # how the last attempt was lost: "crashed" or "timeout"; "resumed" once a person knows
    unknown_since: float | None = None  # when a worker first lacked this run's code
    tick_at: float | None = None  # when a polling step ticks next, or a run that must first wait its turn may begin
    remind_at: float | None = None
    reminded: int = 0
    waived: bool = False  # an operator has skipped the reminder that is due
    awaits: dict[str, bool] | None = None  # the names that this visit waits for, and whether each is a mailbox
    listening: bool = False  # the body runs only for a message
    subscribed: bool = False
    mail: dict[str, int] | None = None  # messages delivered and not yet used, by name
    spent: list[str] | None = None  # signal names that an ended visit waited for
    nudged: bool = False  # its turn came while it was running
    request: dict[str, Any] | None = None  # a pause or cancel that waits for the running attempt
    paused_from: str | None = None
    then: dict[str, Any] | None = None  # where to go once the step has been left
    ending: dict[str, Any] | None = None  # how the run will end, once it has cleaned up
    undo: list[dict[str, Any]] | None = None
    compensable: list[str] | None = None  # the steps reached that had a compensation then
    compensated: bool = False
    cleanup: bool = False  # ending this run takes the flow's code
    brood: dict[str, Any] | None = None  # the children of the latest spawn
    held: bool = False  # a child over its parent's limit
    successors: list[str] | None = None
    origin: list[Any] | None = None  # the run and visit whose idempotency keys a restarted run keeps
    exclusive: bool = False
    hero_model: str | None = None
    home: dict[str, Any] | None = None  # queue, timeout and label given at the start
    trace: dict[str, str] | None = None
    topics: dict[str, list[str]] | None = None  # what it has subscribed to, by the event's name
    maybe_entered: bool = False  # the visit's first attempt was lost, and its body may have begun
    earlier: dict[str, Any] | None = None  # the `ids` of the runs that this one restarts, and `since` when they lived
    interrupted: dict[str, Any] | None = None  # for a restart: its children, and a move that a cancel overrode
    carried: dict[str, Any] | None = None  # the spawn of an earlier run whose children this one goes on with
    seed_digest: str | None = None  # of what a child was spawned with
    first_state: dict[str, Any] | None = None  # of a child that may be compensated, and must then begin anew
    unknown: dict[str, dict[str, Any]] | None = None  # keys that a newer release wrote, by column


# What the runs that come from a run take over from it: its children and its restarts.
INHERITED = ("context", "headers", "schema_map", "hidden")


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
    subscribe: dict[str, list[str]] = field(default_factory=dict)  # the topics that replace those of each event
    unsubscribe: bool = False
    received: list[InboxMessage] = field(default_factory=list)  # new messages that this transition read
    kept: list[int] = field(default_factory=list)  # those of them to hold for a step
    used: int | None = None
    discard: list[str] = field(default_factory=list)  # names whose held messages go unused
    notices: list[tuple[str, str]] = field(default_factory=list)  # for listeners: what happened, at which step

    @property
    def touches_only_the_run(self) -> bool:
        return not (
            self.messages
            or self.children
            or self.release
            or self.cancel_children
            or self.subscribe
            or self.unsubscribe
            or self.received
            or self.used
            or self.discard
        )


NAME_LENGTH = 255
