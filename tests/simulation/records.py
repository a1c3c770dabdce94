"""What the simulation's own steps and callers saw. The promises are checked against this, not the engine's memory."""

import collections
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

ENDED = ("finished", "failed", "cancelled")
NOT_BEGUN = ("succeed", "prepare")  # phases
FOR_HANDLERS = ("poke", "ping", "alarm")
KEYED = ("paid", "ping")


@dataclass(eq=False)
class Call:
    """One call of a step's body, a hook or a handler."""

    number: int
    run_id: str
    step: str
    hook: str
    visit: int
    fence: int
    key: str
    began_at: datetime
    claimed_at: datetime
    process: Any
    mail: "Mail | None"
    result: str | None = None  # None until it returns; "pass" from a hook that lets the attempt go on
    after: float = 0
    target: str | None = None
    children: int = 0
    limit: int | None = None
    until: int | None = None
    undo: bool = False
    named: bool = False
    edit: int = 0  # in the state that it was given
    undoes: tuple[str, str, int] | None = None  # the run, step and visit that it compensates
    wrote: bool = False
    sent: "Mail | None" = None
    committed: bool = False

    @property
    def concludes(self):
        """Whether its work is over once it commits, so that it must not run again."""
        if self.hook == "handler":
            return self.result is not None
        return self.result not in (None, "pass", "reattempt", "pause") and (self.hook, self.result) != ("guard", "stay")

    def __str__(self):
        return f"call {self.number} ({self.step} {self.hook}, visit {self.visit}, fence {self.fence}) of {self.run_id}"


@dataclass(eq=False)
class Mail:
    """A signal or an event. Its payload is its number. Both times stay None for a sender that never learned."""

    number: int
    name: str
    began_at: datetime
    visits: dict[str, int]  # the runs that it is for, and the visit of each when the sending began
    dedupe: Any = None
    accepted_at: datetime | None = None
    refused: bool = False
    last_visits: dict[str, int] = field(default_factory=dict)  # and when it had been accepted
    audience: set[str] = field(default_factory=set)  # of a keyed event: the runs with its key that were alive
    used_by: set[str] = field(default_factory=set)
    # Of a message for handlers, by the audit's count of commits.
    began: int = 0
    committed: int | None = None
    arrived: int | None = None  # its sender has put it before its runs, and met no fault
    direct: bool = False  # a signal that was accepted outside any caller's transaction

    def __repr__(self):
        return f"{self.name} {self.number}"


@dataclass(eq=False)
class Edit:
    """A debounced start. Its number is in the state, and `returned` is from the same count."""

    number: int
    began_at: datetime
    quiet: float
    max_wait: float | None
    given_up: set[str]  # the runs that had been cancelled when it began
    run_id: str | None = None
    returned: int | None = None


@dataclass
class Story:
    """One run's past."""

    calls: list[Call] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)
    mail: list[Mail] = field(default_factory=list)
    holders: dict[int, Any] = field(default_factory=dict)  # the process that claimed each fence
    lost: set[int] = field(default_factory=set)  # fences whose attempt was given up
    keys: dict[tuple, str] = field(default_factory=dict)
    not_before: dict[int, datetime] = field(default_factory=dict)  # of the body, by visit
    claims: dict[int, int] = field(default_factory=dict)  # the audit's count of commits at the claim of each fence
    for_handlers: list[Mail] = field(default_factory=list)
    handlers_closed: bool = False
    listens_from: float = 0  # the audit's count of commits when it subscribed, if it was sent to a step before that
    interrupted: Any = None  # the row at rest before its handlers, while only they have acted
    winners: dict[int, set] = field(default_factory=dict)  # by a race's visit: the sets that fit all that steps read
    continues: str | None = None  # the run that it restarts
    born_finished: bool = False  # the copy of a child that had finished before its parent's restart
    expected_step: str | None = None
    paused_at: int | None = None  # the fence at an operator's pause
    cancelled_at: int | None = None
    let_off: bool = False  # its state was at the mercy of a worker without its code
    counts: collections.Counter = field(default_factory=collections.Counter)

    @property
    def was_operated(self):
        return any(entry.kind == "operator" and entry.outcome != "continues" for entry in self.entries)

    def committed(self, hook):
        return [call for call in self.calls if call.committed and call.concludes and call.hook == hook]

    def noted(self, kind, outcome):
        return [entry for entry in self.entries if (entry.kind, entry.outcome) == (kind, outcome)]
