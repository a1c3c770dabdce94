"""Tells that a worker on this machine has died, which is known sooner than its lease would lapse."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from pathlib import Path

from orchestrator_stores.columns import digest
from orchestrator_stores.workers import Report


@functools.cache
def this_machine() -> str | None:
    """The same for processes that see each other's ids. None where Linux does not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest(boot, os.readlink("/proc/self/ns/pid"), socket.gethostname())[:16]
    except OSError:
        return None


def has_died(report: Report) -> bool:
    """True only if the worker's main process is certainly gone. Celery has Linux kill its children with it."""
    if not report.pid or report.machine is None or report.machine != this_machine():
        return False
    try:
        os.kill(report.pid, 0)
    except ProcessLookupError:
        return True
    except OSError:  # another user's
        return False
    with contextlib.suppress(OSError):
        return Path(f"/proc/{report.pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return False
