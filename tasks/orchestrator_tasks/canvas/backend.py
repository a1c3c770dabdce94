"""Copies tasks' states to the application's result backend, where `AsyncResult` reads them. SQL has the truth."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import ChordError, TaskRevokedError, TimeLimitExceeded
from celery.utils.serialization import ensure_serializable
from kombu.utils import json

from orchestrator_tasks.canvas.nodes import Node

__all__ = ["ChordError", "Mirror", "TaskRevokedError", "TimeLimitExceeded", "states"]

log = logging.getLogger("orchestrator.canvas")

_UNDER_WAY = (states.PENDING, states.STARTED, states.RETRY)


def has_backend(app: Celery) -> bool:
    return not isinstance(app.backend, DisabledBackend)


def sends_replies(backend: Any) -> bool:
    """True for `rpc://`, which only the caller can read. Its `persistent` says only how its messages are sent."""
    return isinstance(backend, RPCBackend)


def ignores_result(app: Celery, node: Node) -> bool:
    if (own := node.get("options", {}).get("ignore_result")) is not None:
        return bool(own)
    task = app.tasks.get(node["task"])
    return bool(task.ignore_result if task else app.conf.task_ignore_result)


def is_stored(app: Celery, node: Node, state: str = states.SUCCESS) -> bool:
    """Whether Celery would store this state of the task."""
    if not has_backend(app):
        return False
    if not ignores_result(app, node):
        return True
    return state in states.EXCEPTION_STATES and bool(
        getattr(app.tasks.get(node["task"]), "store_errors_even_if_ignored", False)
    )


def encode_error(error: BaseException) -> str:
    """In the form that Celery's JSON backends use."""
    kind, args = type(error), ensure_serializable(error.args, json.dumps)
    return str(json.dumps({"exc_type": kind.__qualname__, "exc_module": kind.__module__, "exc_message": args}))


def decode_error(app: Celery, text: str) -> BaseException:
    """It imports nothing, and makes nothing but an exception."""
    error: BaseException = app.backend.exception_to_python(json.loads(text))
    return error


def _outranks(state: str, found: str) -> bool:
    """A success replaces a failure from before a restart. A state of a task's own making outranks REVOKED."""
    if state == states.SUCCESS:
        return found != state
    if state == states.REVOKED:
        return found in _UNDER_WAY
    return found not in states.READY_STATES


class Mirror:
    """Each method but `attempt` raises what the backend raises."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._resting_until = 0.0

    def attempt(self, write: Callable[[], object]) -> bool:
        """False if that failed. A backend that hangs is then left alone for a while, so that tasks go on without it."""
        began = time.monotonic()
        if began < self._resting_until:
            return False
        try:
            write()
        except Exception as error:
            now = time.monotonic()
            if now - began > 0.1:
                self._resting_until = now + 5 * (now - began)
            log.warning("The result backend was not updated, and the canvas goes on: %r", error)
            return False
        return True

    def store(
        self, node: Node, state: str, value: Any, request: Mapping[str, Any], traceback: str | None = None
    ) -> None:
        if "id" in node and is_stored(self._app, node, state):
            context = Context({**request, "id": node["id"], "correlation_id": node["id"], "task": node["task"]})
            self._backend(node).store_result(node["id"], value, state, traceback=traceback, request=context)

    def complete(
        self, tasks: Iterable[Node], state: str, value: Any, request: Mapping[str, Any], traceback: str | None = None
    ) -> None:
        """Give a final state to each of the tasks that lacks one."""
        for node in tasks:
            if "id" in node and is_stored(self._app, node, state) and _outranks(state, self._state(node)):
                self.store(node, state, value, request, traceback)

    def reopen(self, tasks: Iterable[Node]) -> None:
        """Make the tasks that failed or were revoked pending again."""
        for node in tasks:
            if "id" in node and has_backend(self._app) and self._state(node) in states.PROPAGATE_STATES:
                self._backend(node).forget(node["id"])

    def _state(self, node: Node) -> str:
        backend = self._backend(node)
        if sends_replies(backend):
            return str(states.PENDING)
        return str(backend.get_task_meta(node["id"], cache=False)["status"])

    def _backend(self, node: Node) -> Any:
        return self._app.tasks.get(node["task"], self._app).backend
