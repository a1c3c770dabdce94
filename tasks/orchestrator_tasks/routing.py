"""Finds the queue to which the application's `task_routes` sends a step."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

from celery import Celery
from kombu.entity import Queue

from orchestrator_tasks.messages import STEP_TASK

log = logging.getLogger("orchestrator.publisher")

_UNKNOWN_TASK = "unknown.task"


def default_queue(app: Celery) -> str:
    """The queue of the steps that have no route of their own."""
    return queue_of(app, _route(app, STEP_TASK) or {})


def step_queue(app: Celery, label: str) -> str:
    """The queue of the step that Flower shows as `label`, such as "Checkout.charge"."""
    try:
        route = _route(app, label)
        # A route that matches every name must not outrank the route of the step task.
        if route and route != _route(app, _UNKNOWN_TASK):
            return queue_of(app, route)
    except Exception as error:  # a router function may know only the names of registered tasks
        log.warning("task_routes gave no queue for %s, so it goes where %s does: %r", label, STEP_TASK, error)
    return default_queue(app)


def _route(app: Celery, name: str) -> dict[str, Any] | None:
    route = app.amqp.router.lookup_route(name, (), {}, {})
    if isinstance(route, str):
        return {"queue": route}
    return dict(route) if route else None


def queue_of(app: Celery, route: Mapping[str, Any]) -> str:
    """The name of the queue that a route reaches. Raises ValueError unless it reaches exactly one."""
    if queue := route.get("queue"):
        return str(getattr(queue, "name", queue))
    exchange, key = route.get("exchange"), route.get("routing_key")
    default = app.amqp.queues[app.conf.task_default_queue]
    if exchange is None:
        if not key or default.exchange is None or default.exchange.type == "direct":
            return str(default.name)
        exchange = default.exchange
    exchange = getattr(exchange, "name", exchange)
    if not exchange:  # the unnamed exchange delivers to the queue that the key names
        return str(key or default.name)
    key = key or app.conf.task_default_routing_key or ""
    names = [str(queue.name) for queue in list(app.amqp.queues.values()) if _is_bound(queue, exchange, key)]
    where = f"the exchange {exchange!r} with the routing key {key!r}"
    if not names:
        raise ValueError(f"no queue in task_queues is bound to {where}; declare that queue there, or give it a `queue`")
    if len(names) > 1:
        raise ValueError(f"{where} leads to the queues {', '.join(names)}, and a step runs once; give it a `queue`")
    return names[0]


def _is_bound(queue: Queue, exchange: str, key: str) -> bool:
    for binding in queue.bindings or [queue]:
        if binding.exchange is None or binding.exchange.name != exchange:
            continue
        if binding.exchange.type == "fanout" or binding.routing_key == key:
            return True
        if binding.exchange.type == "topic" and _matches_topic(binding.routing_key, key):
            return True
    return False


def _matches_topic(pattern: str, key: str) -> bool:
    """In a topic pattern, `*` stands for one word and `#` for any number of them."""
    wildcards = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    words = [wildcards.get(word, re.escape(f".{word}")) for word in pattern.split(".")]
    return re.fullmatch("".join(words), f".{key}") is not None
