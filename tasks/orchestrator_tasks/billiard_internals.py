"""Every private name of billiard, Celery's process pool, that the library uses."""

from __future__ import annotations

from typing import Any

from billiard import common
from billiard.pool import ApplyResult


def missing() -> list[str]:
    """The names used here that the installed billiard does not have."""
    names = []
    if not hasattr(common, "terminate_handler_fired") and not hasattr(common, "_should_have_exited"):
        names.append("billiard.common._should_have_exited")
    if not hasattr(ApplyResult, "_write_to"):
        names.append("billiard.pool.ApplyResult._write_to")
    return names


def is_terminating() -> bool:
    """Whether this process is a prefork child that has been sent SIGTERM."""
    if hasattr(common, "terminate_handler_fired"):  # since billiard 4.3
        return bool(common.terminate_handler_fired())
    return bool(common._should_have_exited[0])


def receiving_pid(job: Any) -> int | None:
    """The id of the child process to which a prefork pool has written this job, if it has."""
    if isinstance(job, ApplyResult) and job._write_to:
        return int(job._write_to.pid)
    return None
