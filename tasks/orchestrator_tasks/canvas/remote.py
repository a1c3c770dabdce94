"""A task of another service: it is sent as a plain message, and its result is read from the result backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery import Celery
from kombu.entity import Queue

from orchestrator_tasks.canvas.nodes import Node


@contextmanager
def connected(app: Celery) -> Iterator[Any]:
    with app.connection_for_write(connect_timeout=4) as connection:
        yield connection.ensure_connection(max_retries=0)


def _marker(task_id: str) -> Queue:
    """A queue with one message, which nobody consumes. If that is gone, the broker has lost what it held."""
    return Queue(f"orchestrator.sent.{task_id}")


def send(app: Celery, connection: Any, node: Node, request: Mapping[str, Any]) -> None:
    """Send the message of which a worker would make this request."""
    marker, producer = _marker(node["id"]), app.amqp.Producer(connection, auto_declare=False)
    producer.publish("", routing_key=marker.name, declare=[marker], delivery_mode=2)
    options = {name: value for name, value in node.get("options", {}).items() if name not in ("countdown", "eta")}
    options |= {name: request[name] for name in ("root_id", "parent_id", "headers")}
    options |= {"queue": request["delivery_info"]["routing_key"], "priority": request["delivery_info"]["priority"]}
    options |= {"task_id": node["id"], "ignore_result": False, "retry": False, "add_to_parent": False}
    if request["stamps"]:
        options |= {**request["stamps"], "stamped_headers": request["stamped_headers"]}
    app.send_task(node["task"], request["args"], request["kwargs"], producer=producer, **options)


def was_lost(app: Celery, task_id: str) -> bool:
    with connected(app) as connection:
        return not _marker(task_id)(connection.default_channel).queue_declare().message_count


def remove_marker(app: Celery, task_id: str) -> None:
    with connected(app) as connection:
        marker = _marker(task_id)(connection.default_channel)
        marker.queue_declare()
        marker.purge()
        marker.delete()
