"""What a task of a canvas finds in `self.request`, and what monitors hear of it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from celery import Celery
from celery.utils.saferepr import saferepr

from orchestrator_tasks import headers
from orchestrator_tasks.canvas.nodes import Chain, Node
from orchestrator_tasks.carriers import surroundings
from orchestrator_tasks.signatures import Placement

_HIDDEN = "(not shown)"
_LONGEST_REPR = 1024


def fields(
    app: Celery,
    node: Node,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    run_headers: str | None,
    placement: Placement,
    priority: int | None,
) -> dict[str, Any]:
    """The request that a worker would make of the task's own message."""
    options, task = node.get("options", {}), app.tasks.get(node["task"])
    custom = headers.decode(run_headers) | headers.decode(node.get("headers"))
    stamps = headers.decode(node.get("stamps"))
    soft = placement.timeout if placement.timeout != placement.hard_limit else None
    delivery = {"exchange": "", "routing_key": placement.queue, "priority": priority}
    return {
        **custom,
        "headers": custom,
        "id": node["id"],
        "correlation_id": node["id"],
        "task": node["task"],
        "args": args,
        "kwargs": kwargs,
        "retries": node.get("retries", 0),
        "replaced_task_nesting": node.get("nesting", 0),
        "shadow": options.get("shadow") or (task and task.shadow_name(args, kwargs, options)),
        "eta": options.get("eta"),
        "timelimit": [placement.hard_limit, soft],
        "stamps": stamps or None,
        "stamped_headers": list(stamps) or None,
        "delivery_info": {**delivery, "redelivered": node.get("redelivered", False)},
    }


def canvas_fields(chain: Chain, *, in_chord: bool) -> dict[str, Any]:
    """The fields that tell the chain's first task what follows it. They name the signatures, without arguments."""
    node = chain[0]
    return {
        "chain": [_outline(later) for later in chain[:0:-1]] or None,
        "callbacks": [_outline(link[0]) for link in node.get("link", ())] or None,
        "errbacks": [_outline(errback[0]) for errback in node.get("link_error", ())] or None,
        "chord": {"task": "celery.chord", "options": {}} if in_chord and len(chain) == 1 else None,
    }


def _outline(node: Node) -> dict[str, Any]:
    return {"task": node.get("task", "celery.group"), "options": {"task_id": node.get("id")}}


def started(worker: str | None) -> dict[str, Any]:
    """What Celery stores with the state STARTED."""
    return {"pid": os.getpid(), "hostname": worker}


class Events:
    """The events of one call of a task. With `hidden`, they leave out its values, among which are redacted ones."""

    def __init__(self, request: dict[str, Any], *, hidden: bool) -> None:
        self._request, self._hidden = request, hidden
        self._send = surroundings.get().send_event
        self._began = time.monotonic()
        self.are_heard = self._send is not None

    def send(self, kind: str, **fields: Any) -> None:
        if self._send:
            self._send(kind, self._request["id"], **fields)

    def received(self) -> None:
        if self._send:
            request = self._request
            same = {name: request[name] for name in ("root_id", "parent_id", "retries", "eta")}
            arguments = {name: self._shown(request[name]) for name in ("args", "kwargs")}
            self.send("received", name=request["shadow"] or request["task"], **same, **arguments)

    def started(self) -> None:
        self.received()
        self.send("started")

    def success(self, value: Any) -> dict[str, Any]:
        return {"result": self._shown(value), "runtime": time.monotonic() - self._began}

    def failure(self, error: BaseException, traceback: str | None) -> dict[str, Any]:
        if self._hidden:
            return {"exception": f"{type(error).__name__}{_HIDDEN}", "traceback": None}
        return {"exception": self._shown(error), "traceback": traceback}

    def _shown(self, value: Any) -> str:
        return _HIDDEN if self._hidden else str(saferepr(value, _LONGEST_REPR))
