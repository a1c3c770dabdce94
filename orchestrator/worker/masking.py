"""Takes redacted values out of what an attempt reports, before the history, Flower or the log see it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from orchestrator import redaction
from orchestrator.machine import inputs
from orchestrator.runtime import logs
from orchestrator.runtime.faults import error_info
from orchestrator.worker.attempt import Attempt
from orchestrator.worker.children import TASK_FLOW
from orchestrator_stores.records import RunRow


def perform(attempt: Attempt) -> inputs.AttemptReport:
    """Perform an attempt with its log masked, and return its report without redacted values."""
    logs.hide(attempt.secrets)
    report = attempt.perform()
    if not attempt.secrets:
        return report
    _keep_hidden(attempt, report)
    return _scrubbed(attempt, report)


def _keep_hidden(attempt: Attempt, report: inputs.AttemptReport) -> None:
    """Note on the run, and on its new children, the redacted values that they hold outside marked fields."""
    secrets, result = attempt.secrets, None
    if isinstance(report, inputs.Returned):
        result = report.result.value
        secrets.pass_on([*report.children, *report.started])
        for child in report.children:
            _mark_arguments(child)
    if attempt.output:
        attempt.output = replace(attempt.output, hidden=secrets.to_save(attempt.output.state, result))


def _mark_arguments(child: RunRow) -> None:
    """A task that is given a redacted value shows none of its arguments."""
    if child.flow == TASK_FLOW and child.hidden:
        child.options.overrides = child.options.overrides.model_copy(update={"redacted": ("arguments",)})


def _scrubbed(attempt: Attempt, report: inputs.AttemptReport) -> inputs.AttemptReport:
    names, hidden = attempt.secrets.names, attempt.secrets.texts()

    def clean(info: inputs.ErrorInfo) -> inputs.ErrorInfo:
        return inputs.ErrorInfo(
            info.type, redaction.scrub(info.message, hidden), redaction.scrub(info.traceback or "", hidden)
        )

    if attempt.error and (clean(info := error_info(attempt.error)) != info or _repr_quotes(attempt.error, hidden)):
        attempt.error = redaction.RedactedError(str(clean(info))).with_traceback(attempt.error.__traceback__)
    if attempt.output and attempt.output.output:
        output = redaction.mask(json.loads(attempt.output.output), names, hidden)
        attempt.output = replace(attempt.output, output=json.dumps(output))
    match report:
        case inputs.Raised() | inputs.RolledBack():
            return replace(report, error=clean(report.error))
        case inputs.NeedsOperator():
            return replace(report, error=clean(report.error), reason=redaction.scrub(report.reason, hidden))
        case inputs.Refused():
            return replace(report, reason=redaction.scrub(report.reason, hidden))
        case inputs.Returned(result) if result.reason:
            result = replace(result, reason=redaction.scrub(result.reason, hidden))
            return replace(report, result=result, error=clean(report.error) if report.error else None)
    return report


def _repr_quotes(error: BaseException, hidden: Sequence[str]) -> bool:
    """Celery's events, and so Flower, carry an exception's `repr`, which may hold more than its message."""
    try:
        shown = repr(error)
    except Exception:
        return False
    return redaction.scrub(shown, hidden) != shown
