"""A worker's estimate of the time may lag. That must shorten no wait, and add none."""

from datetime import timedelta

import pytest

from orchestrator import Flow, Retry, step
from orchestrator.authoring.results import StepResult
from orchestrator.machine import inputs
from orchestrator.machine.decide import decide
from orchestrator.runtime.new_runs import arrival_of
from tests.machine.driver import RULES, START, Machine

LAG = 2


def after(report, delay=0):
    class Two(Flow):
        @step(retry=Retry(max_retries=1, delay=10))
        def first(self, ctx):
            pass

        @step(delay=delay)
        def second(self, ctx):
            pass

    machine = Machine(Two)
    machine.claim()
    run = decide(machine.run, report, START, RULES, machine.definition, inputs.AttemptOutput("{}", 0), lag=LAG).run
    return ((arrival_of(run, machine.definition, START, LAG) or run.due_at) - START).total_seconds()


@pytest.mark.parametrize(
    "report",
    [
        inputs.Raised(inputs.ErrorInfo("Declined", "no"), None, retryable=True),
        inputs.Returned(StepResult("stay", after=10), None),
        inputs.Returned(StepResult("goto", step="second", after=10), None),
    ],
    ids=["retry", "stay", "goto"],
)
def test_a_wait_that_a_step_asks_for_is_longer_by_the_lag(report):
    assert after(report) == 10 + LAG


@pytest.mark.parametrize(
    ("delay", "seconds"),
    [(10, 10 + LAG), (lambda _: 10, 10 + LAG), (0, 0), (lambda _: 0, 0), (lambda _: START + timedelta(seconds=1), 1)],
    ids=["duration", "computed", "none", "computed-none", "fixed-time"],
)
def test_only_a_delay_that_is_a_duration_is_longer(delay, seconds):
    assert after(inputs.Returned(StepResult("done"), None), delay) == seconds
