"""The lines that tell a job's story in the log, at INFO: [REGISTER_JOB], [STARTED_TASK] and their kin."""

from __future__ import annotations

import logging

from orchestrator.machine import children
from orchestrator.machine.results import COMPLETED
from orchestrator.pipelines import naming
from orchestrator.runtime.observers import Observer
from orchestrator_stores.engine_state import End, Goto
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.reports.jobs import PREFIX, TASK_MARK

log = logging.getLogger("orchestrator.pipelines.jobs")

_WORDS = {Status.FINISHED: "COMPLETED", Status.FAILED: "FAILED", Status.CANCELLED: "CANCELLED"}


def task_id(run_id: str, visit: int) -> str:
    return f"{run_id}.{visit}"


def task_started(run: RunRow) -> None:
    if run.tick or not log.isEnabledFor(logging.INFO):
        return
    if (run.visit, run.attempt) == (1, 1):
        _about_job("STARTED", run)
    _about_task("STARTED", run, f" attempt={run.attempt}" if run.attempt > 1 else "")


def _about_job(word: str, run: RunRow) -> None:
    if naming.is_job(run.flow):
        log.info("[%s_JOB] workflowId=%s jobId=%s", word, naming.id_in(run.flow), run.id)


def _about_task(word: str, run: RunRow, more: str = "") -> None:
    if TASK_MARK in run.step:
        pipeline_id, task = naming.id_in(run.flow), task_id(run.id, run.visit)
        log.info("[%s_TASK] workflowId=%s taskId=%s step=%s%s", word, pipeline_id, task, run.step, more)


class JobLog(Observer):
    """Says that something has ended only once that is committed."""

    def started(self, run: RunRow) -> None:
        _about_job("REGISTER", run)

    def committed(self, transition: Transition) -> None:
        before, run = transition.before, transition.run
        if not (run.flow.startswith(PREFIX) and log.isEnabledFor(logging.INFO)):
            return
        outcomes = {entry.outcome for entry in transition.history}
        if "waiting" in outcomes:  # a wait for a signal begins without any of the pipeline's code
            task_started(before)
        if ("step_left", before.step) in transition.notices:
            _about_task(_how_it_ended(transition, outcomes), before)
        if run.status.ended and not before.status.ended:
            _about_job(_WORDS[run.status], run)


def _how_it_ended(transition: Transition, outcomes: set[str]) -> str:
    before, run = transition.before, transition.run
    if outcomes & {"error", "timeout", "deadline", "failed"}:
        return "FAILED"
    move = before.control.next_move
    goes_on = isinstance(move, Goto) or (isinstance(move, End) and move.status is Status.FINISHED)
    if goes_on and before.step.endswith(f"{TASK_MARK}cancellable"):  # only its event leads out of it so
        return "CANCELLED"
    status = Status.FINISHED
    if run.status.ended:
        status = run.status
    elif run.cleanup.ending:
        status = run.cleanup.ending.status
    # In the job's `finalize`, a task may well succeed while the job fails.
    child_failed = run.related.child_group is not None and children.failure_of(run.related.child_group)
    if before.cleanup.ending is not None and (outcomes & set(COMPLETED) or not child_failed):
        return "COMPLETED"
    return _WORDS[status]
