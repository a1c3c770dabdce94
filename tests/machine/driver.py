"""A run that is moved by `decide` alone, with no database."""

from datetime import UTC, datetime, timedelta

from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.compiler import compile_flow
from orchestrator.machine import inputs
from orchestrator.machine.beginning import first
from orchestrator.machine.decide import decide
from orchestrator.machine.next_action import next_action
from orchestrator.machine.routing import Rules
from orchestrator.settings import Settings
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow

START = datetime(2030, 1, 1, tzinfo=UTC)
RULES = Rules(Settings(), lambda label: "celery", 30)


class Machine:
    def __init__(self, flow, **fields):
        self.definition, self.now = compile_flow(flow, lambda: Bounds(1000, 10)), START
        row = RunRow("run", flow.__name__, 1, self.definition.first, "", "run", START, START, state="{}", **fields)
        self.run = first(row, START, RULES, self.definition)

    def claim(self):
        """As a worker does, once the run is due."""
        self.now = max(self.now, self.run.due_at or self.now)
        self.run.status, self.run.claimed_at = Status.RUNNING, self.now

    def apply(self, *happened):
        for each in happened:
            output = None
            if isinstance(each, inputs.AttemptReport):
                self.claim()
                output = inputs.AttemptOutput("{}", 0) if isinstance(each, inputs.Returned) else None
            before = self.run.copy()
            self.transition = decide(self.run, each, self.now, RULES, self.definition, output)
            assert self.run == before, "decide changed its argument"
            self.run = self.transition.run
        return self

    @property
    def position(self):
        """Such as "ready at pay, TICK" and, if it is due later, " in 10"."""
        run = self.run
        if run.status.ended:
            return run.status.value
        later = run.due_at and (run.due_at - self.now) // timedelta(seconds=1)
        return f"{run.status} at {run.step}, {run.phase.name}" + (f" in {later}" if later else "")

    def next_action(self):
        self.claim()
        return next_action(self.run, self.definition.find(self.run.step), self.now)
