"""Chooses what a worker goes on to after an attempt, without a message: the same run, or the next in the backlog."""

from __future__ import annotations

import time
from datetime import datetime
from uuid import uuid4

from orchestrator.authoring.definition import Definition
from orchestrator.machine.decide import claim_next_step
from orchestrator.runtime.engine import Engine
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import backlog
from orchestrator_stores.runs.claims import Claimant, Turn
from orchestrator_tasks.step_task import ReceivedStep

BUDGET = 0.1  # seconds after its message came, past which a worker begins no further attempt
_MOVES_A_TURN = 16


class HandOff:
    """Serves one message. `has_backlog` is whether its claim saw any run in a backlog."""

    def __init__(self, engine: Engine, received: ReceivedStep, claimant: Claimant) -> None:
        self._engine, self._received, self._claimant = engine, received, claimant
        self._windows = engine.environment.windows
        self.began = time.monotonic()
        self.has_backlog = False

    def plan(self, transition: Transition, definition: Definition | None, now: datetime) -> Turn | None:
        """Claim the run's next attempt in the transition, or ask for another run's turn, or neither.

        `definition` is None after an attempt that did not return, whose process may be what is wrong.
        """
        before, run = transition.before, transition.run
        goes_on_here = (run.status, run.due_at, run.queue) == (Status.READY, run.updated_at, before.queue)
        # The pool times the message as a whole, so all its attempts must have the same limit. A deploy may change it.
        spec = definition.work_of(before) if definition else None
        timeout = (spec and spec.timeout) or before.options.overrides.timeout
        may_go_on = definition is not None and self._may_go_on(definition) and timeout in (None, self._claimant.timeout)
        if may_go_on and goes_on_here and run.timeout == timeout:
            claim_next_step(transition, now, self._engine.rules, str(uuid4()), self._claimant.timeout)
            return None
        self._place_message(run, goes_on_here)
        if not may_go_on or not self.has_backlog or transition.children or self._windows.is_crowded(before):
            return None
        return Turn(self._claimant, before, timeout, self._windows.last_place(before), str(uuid4()), now)

    def _may_go_on(self, definition: Definition) -> bool:
        if not self._engine.environment.hands_off(definition.express) or not self._received.may_hand_off():
            return False
        budget = BUDGET
        if self._claimant.timeout:
            # The time limit is counted from the message's start, and must not cut a later attempt much shorter.
            budget = min(budget, self._claimant.timeout / 100)
        return time.monotonic() - self.began < budget

    def _place_message(self, run: RunRow, goes_on_here: bool) -> None:
        """A run's next message takes the place of its last in the window, until the run has had its turn."""
        if not goes_on_here or run.resend_at is None:
            self._windows.admit(run)
        elif self.has_backlog and (time.monotonic() - self.began > BUDGET or run.fence % _MOVES_A_TURN == 0):
            backlog.add(run)
