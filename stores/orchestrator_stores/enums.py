"""The fixed sets of values that are stored as text."""

from __future__ import annotations

from enum import StrEnum


class Status(StrEnum):
    """Where a run stands. The last three are final."""

    READY = "ready"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in ENDED


ENDED = (Status.FINISHED, Status.FAILED, Status.CANCELLED)

LIVE = (Status.READY, Status.RUNNING, Status.WAITING, Status.PAUSED)


class Phase(StrEnum):
    """The part of a step's visit that the run's next task will do."""

    ACQUIRE_KEY = "succeed"  # take the hero or key over from the run that this one replaces
    COMPUTE_DELAY = "arrive"  # work out the step's delay
    OPEN_WAIT = "open"  # fix the deadline and subscribe to events
    ENTER = "enter"  # on_enter
    TICK = "tick"  # the step's body
    REMIND = "remind"  # retry a reminder
    JOIN = "join"  # nothing, until the children have ended
    LEAVE = "leave"  # go where `then` says; set by processes that lack the flow's code
    EXIT = "exit"  # on_exit
    RESET = "reset"  # on_reset
    PLAN_COMPENSATION = "unwind"  # find in the history what to compensate
    COMPENSATE = "undo"  # one compensation
    PREPARE = "prepare"  # check and save the state of a run that was started without its code, or debounced
    HANDLE = "handler"  # a handler; the run then goes back to the phase that it had
    JOIN_REST = "join_rest"  # nothing, until a race's losers have ended and children have been undone


class InboxKind(StrEnum):
    """What a message is about."""

    SIGNAL = "signal"
    EVENT = "event"
    CHILD = "child"  # a child ended, got stuck or came unstuck
    START_CHILD = "release"  # a held child may begin
    CANCEL = "cancel"
    AWAIT_END = "await"  # a successor waits for this run to end by itself
    UNDO = "undo"  # a finished child is to be compensated
    ACTION = "action"  # an operator's, from a caller's transaction
    RESOURCE_FREE = "turn"  # a limit's slot, or the hero or key, is free
    # The last three are follow-ups that must follow a commit, written with it so that a crash cannot skip them.
    SUBSCRIBED = "subscribed"  # take the keyed events that the run is owed, and give back those that it left unused
    RELEASE_TICKET = "vacate"
    REPORT_END = "report"  # give a canvas's ending to the result backend


class LossKind(StrEnum):
    """How a run's last attempt was lost. It is `RESUMED` once that needs no more than `on_resume`."""

    CRASHED = "crashed"
    TIMEOUT = "timeout"
    RESUMED = "resumed"


class PausedFrom(StrEnum):
    """What a paused run was doing: the status that it had, or an attempt that ended in the pause."""

    READY = "ready"
    WAITING = "waiting"
    ATTEMPT = "attempt"


class HookName(StrEnum):
    """The hook or option that acted, in the history. It is None for a step's body."""

    GUARD = "guard"
    ON_ENTER = "on_enter"
    AFTER = "after"
    ON_RESUME = "on_resume"
    ON_EXIT = "on_exit"
    ON_RESET = "on_reset"
    COMPENSATE = "compensate"
    HANDLER = "handler"
    # Options and checks.
    CANCEL_IF = "cancel_if"
    SKIP_IF = "skip_if"
    DELAY = "delay"
    DEADLINE = "deadline"
    LIMIT = "limit"
    HERO = "hero"
    EVENT_KEY = "event key"
    # The engine's own work. An attempt that is lost in a phase without a hook has that phase's value.
    LOAD = "load"
    PREPARE_SESSION = "prepare_session"
    SIGNAL = "signal"
    WAIT = "wait"
    RESTART = "restart"
    RECOVERY = "recovery"
    SUCCEED = "succeed"
    ARRIVE = "arrive"
    OPEN = "open"
    JOIN = "join"
    LEAVE = "leave"
    UNWIND = "unwind"
    PREPARE = "prepare"
    JOIN_REST = "join_rest"


class Outcome(StrEnum):
    """What a history entry records."""

    DONE = "done"
    SKIPPED = "skipped"
    GOTO = "goto"
    STAY = "stay"
    WAIT = "wait"
    REPEAT = "repeat"
    REATTEMPT = "reattempt"
    SPAWNED = "spawned"
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ERROR = "error"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    CONFLICT = "conflict"
    WAITING = "waiting"
    DEADLINE = "deadline"
    REJECTED = "rejected"
    # Of a signal or an event.
    RECEIVED = "received"
    UNUSED = "unused"
    KEPT = "kept"
    # Of an operator's action, as are some of those above.
    RESUMED = "resumed"
    FORCED = "forced"
    REFUSED = "refused"
    RESTARTED = "restarted"
    CONTINUES = "continues"
    WOKEN = "woken"
    PATCHED = "patched"
    UNDONE = "undone"
    # Of a canvas's link or errback.
    STARTED = "started"
