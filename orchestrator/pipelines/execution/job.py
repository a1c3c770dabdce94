"""The state of a job or a branch. It holds variables, and nothing that grows with the steps taken."""

from __future__ import annotations

import json
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import StateError
from orchestrator.runtime.engine import Engine


@dataclass
class Job:
    """`inputs` stay as they were at the start. A variable of the same name hides one."""

    inputs: dict[str, Any]
    variables: dict[str, Any] = field(default_factory=dict)
    depth: int = 0  # of subflows
    carried: dict[str, Any] = field(default_factory=dict)  # a result, under the name of the step that will take it
    passed: str = ""  # the latest step to have opened or closed a switch that has a `finalize`
    last_visit: str = ""  # the key of the visit that completed the last task before the job's `finalize`
    # Of the `cancellable` task that is under way, or has just ended: its step, and the key that it still listens for.
    cancellable: str = ""
    event_key: str | None = None

    @property
    def names(self) -> ChainMap[str, Any]:
        return ChainMap(self.variables, self.inputs)


class JobCodec:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def load(self, text: str, version: int) -> Job:
        try:
            return Job(**json.loads(text))
        except (TypeError, ValueError):
            raise StateError("The saved state is not that of a pipeline's job.") from None

    def dump(self, state: Job) -> str:
        members = {name: value for name, value in vars(state).items() if value or name in ("inputs", "variables")}
        try:
            text = json.dumps(members, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            return self._engine.bounds.check(text, "The job's state, with all of its variables,")
        except UnicodeError:
            raise StateError("A name or a value of the job holds a lone surrogate, which is not text.") from None
