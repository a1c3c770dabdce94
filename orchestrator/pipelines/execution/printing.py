"""Keeps what `io/print` wrote in the history entry of the step or hook that ran it."""

from __future__ import annotations

from dataclasses import replace

from orchestrator import redaction, validation
from orchestrator.authoring.definition import Code
from orchestrator.authoring.results import StepResult
from orchestrator.pipelines import effects
from orchestrator.pipelines.execution.job import Job
from orchestrator.runtime.current import active_step
from orchestrator.worker.context import StepContext

_LONGEST = 10_000


def with_printed_text(code: Code, job: Job, ctx: StepContext) -> StepResult | None:
    """Call the code. The text becomes the entry's `output` or, where that holds a result, a part of its `detail`."""
    done = effects.Effects()
    token = effects.current.set(done)
    try:
        result: StepResult | None = code(job, ctx)
    except Exception as error:
        if done.printed:
            error.add_note(f"Printed:\n{_text(done)}")
        raise
    finally:
        effects.current.reset(token)
    if not done.printed:
        return result
    if active_step().output is None:
        ctx.record(_text(done))
        return result
    if any(made is result for made in active_step().results_made):  # a handler's own, whose reason is the run's
        return result
    result = result or StepResult("done")
    return replace(result, reason="\n".join(filter(None, (result.reason, _text(done)))))


def _text(done: effects.Effects) -> str:
    return validation.storable(redaction.scrub("\n".join(done.printed), active_step().secrets.texts()), _LONGEST)
