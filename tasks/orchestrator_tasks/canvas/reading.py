"""Reads Celery's signatures into nodes, and refuses what cannot run durably. It never changes what it is given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from celery import Celery
from celery.canvas import Signature
from celery.utils.functional import chunks
from celery.utils.time import maybe_make_aware
from kombu.utils import json

from orchestrator_tasks import celery_internals, signatures
from orchestrator_tasks.canvas import nodes
from orchestrator_tasks.canvas.nodes import Chain, Node
from orchestrator_tasks.serializing import encode_arguments

MOST_MEMBERS = 100_000
DURABLE = "orchestrator_durable"  # the option that marks a durable signature
_LONGEST_NAME = 230  # a step's name holds it, and its rate
_DELAYS = ("countdown", "eta")
_KEPT = frozenset(
    (*_DELAYS, "expires", "queue", "exchange", "routing_key", "priority", "time_limit", "soft_time_limit")
) | {"shadow", "serializer", "ignore_result", "route_name"}
# These say where a signature stands in its canvas, which its place among the nodes says too.
_STRUCTURAL = frozenset(
    ("task_id", "link", "link_error", "chord", "group_id", "group_index", "root_id", "parent_id", "reply_to")
) | {"replaced_task_nesting", "immutable", "use_link", DURABLE}
# These are about a task's own message, and it has none.
_OF_THE_MESSAGE = frozenset(
    ("producer", "publisher", "connection", "retry", "retry_policy", "timeout", "confirm_timeout", "compression")
) | {"delivery_mode", "mandatory", "immediate", "add_to_parent", "interval", "argsrepr", "kwargsrepr", "max_retries"}
_KNOWN = _KEPT | _STRUCTURAL | _OF_THE_MESSAGE | {"headers", "stamped_headers"}
_ACCUMULATE = Node(task="celery.accumulate", arguments='[[], {"index": 0}]')

Options = Mapping[str, Any]


def is_signature(value: Any) -> bool:
    return isinstance(value, Signature)


def needs_interpreter(signature: Signature) -> bool:
    """True for anything but a lone task."""
    plain = type(signature) is Signature and not signature.subtask_type
    return not plain or any(signature.options.get(name) for name in ("link", "link_error", "expires"))


def read(
    app: Celery,
    canvas: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Options | None = None,
) -> Chain:
    """What `canvas.apply_async(args, kwargs, **options)` would run. Raises ValueError or TypeError."""
    options = {name: value for name, value in (options or {}).items() if value is not None}
    if _kind(canvas) == "group" and (options.get("link") or options.get("link_error")):
        raise TypeError("A group takes no link or link_error when it is sent. Use a chord, or link its tasks")
    reader = _Reader(app)
    chain = reader.bind(reader.any(canvas, options), args, kwargs)
    if not chain:
        return [_ACCUMULATE | {"arguments": '[[null], {"index": 0}]'}]
    # Celery unwraps a group whose one member ends in a group.
    if len(chain) == 1 and chain[0].get("size") == 1 and nodes.is_group(chain[0]["members"][0][-1]):
        return chain[0]["members"][0]
    return chain


def read_replacement(app: Celery, canvas: Any) -> Chain:
    """A replacement ends in one task, which can take the place of the task that is replaced."""
    chain = _Reader(app).any(canvas, {})
    return chain if chain and not nodes.is_group(chain[-1]) else [*(chain or [nodes.group_of([])]), _ACCUMULATE]


def read_additions(app: Celery, canvas: Any) -> list[Chain]:
    """The members that `add_to_chord` adds. They take no result of another task."""
    return [nodes.immutable(member) for member in _Reader(app).members([canvas], {})]


def check_first_arguments(app: Celery, chain: Chain) -> None:
    """Raise TypeError if `apply_async` would refuse the arguments of a task that the chain begins with."""
    for node in nodes.first_tasks(chain):
        if task := app.tasks.get(node["task"]):
            celery_internals.check_arguments(task, *nodes.arguments_of(node))


def with_options(app: Celery, node: Node, options: Options) -> Node:
    """A task with options that outrank its own."""
    changed = node.copy()
    if kept := {name: _plain(value) for name, value in options.items() if name in _KEPT and value is not None}:
        changed["options"] = node.get("options", {}) | kept
    if options.get("headers"):
        changed["headers"] = json.dumps(options["headers"])
    if stamped := options.get("stamped_headers"):
        changed["stamps"] = json.dumps({name: options[name] for name in stamped if name in options})
    if signatures.routes_by_name(app):  # to refuse a route that leads nowhere
        signatures.place(app, node["task"], changed.get("options", {}), lambda: ((), {}))
    return changed


def for_retry(app: Celery, node: Node, options: Options) -> Node:
    """The task with the options that it gave to `retry`. Links and errbacks among them replace its own."""
    changed = with_options(app, node, {name: value for name, value in options.items() if name not in _DELAYS})
    for kind in ("link", "link_error"):
        if kind in options:
            changed[kind] = _Reader(app).callbacks(options, kind)
    changed["retries"] = node.get("retries", 0) + 1
    return changed


def _plain(option: Any) -> Any:
    if isinstance(option, datetime):
        return maybe_make_aware(option).isoformat()
    if isinstance(option, timedelta):
        return option.total_seconds()
    return getattr(option, "name", option)  # of a queue or an exchange


def _kind(signature: Any) -> str:
    if not isinstance(signature, Mapping) or not isinstance(signature.get("task"), str):
        raise TypeError(f"a canvas is made of signatures, as in task.s(), and this holds {type(signature).__name__}")
    if signature["task"] == "celery.chunks":
        return "chunks"
    return str(signature.get("subtask_type") or "task")


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Mapping) else list(value or ())


def _passed_down(options: Options, without: Iterable[str] = ()) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _STRUCTURAL and name not in without}


def _id(task_id: Any) -> str:
    if len(str(task_id)) > _LONGEST_NAME:
        raise ValueError(f"a task_id may have up to {_LONGEST_NAME} characters")
    return str(task_id)


def _named(chain: Chain, task_id: str | None) -> Chain:
    """The id of a chain or a chord is that of its last node, unless that has its own."""
    if not chain or not task_id or "id" in chain[-1]:
        return chain
    return [*chain[:-1], chain[-1] | {"id": _id(task_id)}]


class _Reader:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._errbacks_in_headers = bool(app.conf.get("task_allow_error_cb_on_chord_header"))
        self._serializer = app.conf.task_serializer

    def any(self, signature: Any, outer: Options, *, spliced: bool = False) -> Chain:
        """`outer` are the options of what holds the signature. `spliced` is for a step of a chain."""
        chain = self._of_kind(signature, outer, spliced)
        # A durable signature keeps the arguments of its `clone` apart.
        return self.bind(chain, getattr(signature, "given_args", ()), getattr(signature, "given_kwargs", None))

    def _of_kind(self, signature: Any, outer: Options, spliced: bool) -> Chain:
        kind, own = _kind(signature), signature.get("options") or {}
        options = {**own, **outer}
        if "stamped_headers" in own:
            options["stamped_headers"] = list({*own["stamped_headers"], *outer.get("stamped_headers", ())})
            options |= {name: own[name] for name in own["stamped_headers"] if name in own}
        if kind == "task":
            return [self._task(signature, options)]
        if kind == "chain":
            chain = self._chain(signature, options, _passed_down(outer if spliced else options))
        elif kind in ("group", "chunks"):
            chain = self._group(signature, options)
        elif kind == "chord":
            chain = self._chord(signature, options)
        else:
            raise ValueError(f"a signature of the type {kind!r} is not supported")
        stored = signature["kwargs"].get("kwargs") if kind == "chord" else None
        chain = self.bind(chain, signature.get("args") or (), stored)
        return nodes.immutable(chain) if signature.get("immutable") and not (spliced and kind == "chain") else chain

    def bind(self, chain: Chain, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Chain:
        """Give arguments to the tasks that the chain begins with."""

        def give(node: Node) -> Node:
            if node.get("immutable"):
                return node
            own_args, own_kwargs = nodes.arguments_of(node)
            return node | {
                "arguments": self._encode(node, [*(args or ()), *own_args], {**own_kwargs, **(kwargs or {})})
            }

        return nodes.change_first(chain, give) if args or kwargs else chain

    def _encode(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        task = self._app.tasks.get(node["task"])
        serializer = node.get("options", {}).get("serializer") or (task and task.serializer) or self._serializer
        try:
            return encode_arguments(serializer, *celery_internals.dump_models(task, args, kwargs))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{node['task']} cannot be called: {error}") from None

    def _task(self, signature: Any, options: Options) -> Node:
        name, args, kwargs = signature["task"], signature.get("args") or (), signature.get("kwargs") or {}
        if not 0 < len(name) <= _LONGEST_NAME:
            raise ValueError(f"the name of a task must have 1 to {_LONGEST_NAME} characters, and {name[:40]!r} has not")
        for option in options.keys() - _KNOWN - set(options.get("stamped_headers") or ()):
            if options[option] is not None:
                raise ValueError(f"the option `{option}` of {name} is not supported")
        if name in ("celery.map", "celery.starmap"):
            kwargs = {"task": {"task": kwargs["task"]["task"]}, "it": list(kwargs["it"])}
            options = {"route_name": kwargs["task"]["task"], **options}
        node = with_options(self._app, Node(task=name), options)
        if args or kwargs:
            node["arguments"] = self._encode(node, args, kwargs)
        if signature.get("immutable"):
            node["immutable"] = True
        if options.get("task_id"):
            node["id"] = _id(options["task_id"])
        if links := self.callbacks(options, "link"):
            node["link"] = links
        if errbacks := self.callbacks(options, "link_error"):
            node["link_error"] = errbacks
        return node

    def callbacks(self, options: Options, kind: str) -> list[Chain]:
        return list(filter(None, (self.any(callback, {}) for callback in _listed(options.get(kind)))))

    def _chain(self, signature: Any, options: Options, first_options: Options) -> Chain:
        steps = list(signature["kwargs"]["tasks"])
        chain: Chain = []
        for step in steps:
            found = self.any(step, {} if chain else first_options, spliced=True)
            # In a chain, Celery takes a group of one for that one, and skips an empty one.
            if _kind(step) == "group" and found[0]["size"] == 1:
                found = found[0]["members"][0]
            elif _kind(step) == "group" and found[0]["size"] == 0 and (chain or step is not steps[-1]):
                continue
            chain += found
        chain = nodes.with_links(_named(chain, options.get("task_id")), self.callbacks(options, "link"))
        errbacks = self.callbacks(options, "link_error")
        return nodes.with_errbacks(chain, errbacks, in_headers=self._errbacks_in_headers)

    def _group(self, signature: Any, options: Options) -> Chain:
        group = nodes.group_of(self.members(self._tasks_of(signature), _passed_down(options)), options.get("task_id"))
        chain = nodes.with_links([group], self.callbacks(options, "link"))
        return nodes.with_errbacks(chain, self.callbacks(options, "link_error"))

    def _tasks_of(self, group: Any) -> Iterable[Any]:
        given = group["kwargs"]
        if _kind(group) == "group":
            return [given["tasks"]] if isinstance(given["tasks"], Mapping) else given["tasks"]
        parts = chunks(iter(given["it"]), given["n"])
        kwargs = ({"task": given["task"], "it": part} for part in parts)
        return ({"task": "celery.starmap", "kwargs": each, "immutable": True} for each in kwargs)

    def members(self, signatures: Iterable[Any], options: Options) -> list[Chain]:
        """A group within a group is flattened, and an empty chain is dropped."""
        members: list[Chain] = []
        for signature in signatures:
            chain = self.any(signature, options)
            if _kind(signature) == "group":
                members += nodes.members_of(chain[0])
            elif chain:
                members.append(chain)
            if len(members) > MOST_MEMBERS:
                raise ValueError(f"a group has more than {MOST_MEMBERS:,} members; give each a batch, as `chunks` does")
        return members

    def _chord(self, signature: Any, options: Options) -> Chain:
        header, body = signature["kwargs"]["header"], signature["kwargs"].get("body")
        if body is None:
            raise ValueError("a chord has no body; write chord(header, body), since chord(header)(body) sends it")
        members = self.members(_listed(header), _passed_down(options))
        group_id = header["options"].get("task_id") if isinstance(header, Mapping) else None
        rest = self.any(body, _passed_down(options, without=_DELAYS))
        # Freezing a chord gives it the id of its header.
        rest = _named(rest, None if options.get("task_id") == group_id else options.get("task_id"))
        rest = nodes.with_links(rest, self.callbacks(options, "link"))
        return [nodes.group_of(members, group_id), *nodes.with_errbacks(rest, self.callbacks(options, "link_error"))]
