"""What the inbox messages hold that are neither signals nor events."""

from __future__ import annotations

from typing import Any, Self

from orchestrator_stores.engine_state import Record
from orchestrator_stores.enums import InboxKind, Phase
from orchestrator_stores.records import InboxMessage


class Payload(Record):
    @classmethod
    def of(cls, message: InboxMessage) -> Self:
        return cls.model_validate_json(message.payload or "{}")

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class ChildUpdate(Payload):
    """A child has ended, or the number of children that are blocked by a pause has changed by `stuck`."""

    id: str
    no: int | None = None
    stuck: int
    ended: int
    failure: str | None
    visit: int | None = None  # of its spawn
    undoable: bool = False  # it has finished, and has something to compensate


class UndoRequest(Payload):
    """Asks a finished child to be compensated. `parent` is told when that is over."""

    parent: str


class Successor(Payload):
    """A run that waits for this one's hero or key."""

    successor: str


class CancelRequest(Payload):
    """`successor` is a run that waits to replace this one, and must be told when it has ended."""

    reason: str
    force: bool = False
    successor: str | None = None


class TicketRelease(Payload):
    ticket: int


class ActionRequest(Payload):
    """An operator's action from a caller's transaction. It is refused once the run is past a value that is given."""

    options: dict[str, Any]
    visit: int | None = None
    phase: Phase | None = None
    fence: int | None = None


def replacement(run_id: str, successor: str) -> InboxMessage:
    """Asks a run to end, and to tell its successor when it has."""
    request = CancelRequest(reason=f"Replaced by run {successor}.", successor=successor)
    return InboxMessage(run_id, InboxKind.CANCEL, payload=request.text())
