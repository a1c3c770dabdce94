"""`shell/bash`: a script that is written in the pipeline, with the job's values in its environment."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import StringConstraints

from orchestrator import redaction
from orchestrator.errors import StepTimeout
from orchestrator.pipelines import effects, secrets
from orchestrator.pipelines.errors import TaskFailed, TaskRefused
from orchestrator.pipelines.handlers import killing
from orchestrator.pipelines.handlers.base import Evaluation
from orchestrator.pipelines.handlers.builtin import Printable, loggable
from orchestrator.pipelines.limits import DEFAULT_LIMITS
from orchestrator.pipelines.values import as_text

_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR")
_MAX_OUTPUT = DEFAULT_LIMITS.max_state_bytes
# The script begins only once its watcher is there.
_WHEN_TOLD = 'read -r _ && exec bash -euo pipefail -c "$1" </dev/null'

_Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _tell(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), b"\n")


@dataclass(frozen=True)
class Shell:
    """The application's settings for scripts."""

    timeout: float
    env: Mapping[str, str]

    def bash(
        self,
        script: Annotated[str, Evaluation.NEVER],
        env: Annotated[dict[_Variable, Printable] | None, Evaluation.VALUES_ONLY] = None,
    ) -> str:
        """Runs `script` with `env` as its variables, and gives what it printed."""
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(self.env)
        environment |= {name: "" if value is None else as_text(value) for name, value in (env or {}).items()}
        try:
            process = subprocess.Popen(
                ["bash", "-c", _WHEN_TOLD, "bash", script],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise TaskRefused(f"bash could not start with this script and env: {error}.") from None
        watch = [sys.executable, "-I", "-S", killing.__file__, str(process.pid), str(self.timeout)]
        # An error, such as the task's own time limit, closes the watcher's input untold, so it kills the script.
        with process, subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watcher:
            output, complaint = _collect(process)
            _tell(watcher)
        if watcher.returncode == 1:
            raise StepTimeout(f"The script ran past enable_shell's timeout of {self.timeout:g} s.")
        if process.returncode:
            hint = " A job's values reach a script through 'env'." if "unbound variable" in complaint else ""
            raise TaskFailed(f"The script ended with status {process.returncode}. {complaint}{hint}".strip())
        return output.decode(errors="replace").rstrip("\n")


def _collect(process: subprocess.Popen[bytes]) -> tuple[bytes, str]:
    """Let the script run, and give its output and the end of its standard error."""
    stdout, stderr = process.stdout, process.stderr
    assert stdout and stderr
    tail: deque[bytes] = deque(maxlen=20)
    reader = threading.Thread(target=tail.extend, args=[iter(lambda: stderr.read(1000), b"")], daemon=True)
    reader.start()
    _tell(process)
    output = stdout.read(_MAX_OUTPUT + 1)
    if len(output) > _MAX_OUTPUT:
        raise TaskRefused(f"The script printed more than the limit of {_MAX_OUTPUT:,} bytes.")
    process.wait()
    reader.join()
    # Masked before it is cut, since half of a secret would not be recognised.
    hidden = secrets.to_mask(effects.of_this_attempt().secrets)
    return output, loggable(redaction.scrub(b"".join(tail).decode(errors="replace"), hidden)[-1500:])
