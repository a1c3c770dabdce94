"""What the caller of a durable canvas holds: a signature that starts it, and Celery's own results."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from celery import Celery
from celery.canvas import Signature
from kombu.exceptions import OperationalError
from vine import barrier

from orchestrator_tasks.canvas import nodes, reading
from orchestrator_tasks.canvas.backend import has_backend, is_stored, sends_replies
from orchestrator_tasks.canvas.nodes import Chain, Node

Start = Callable[[Callable[[], Chain]], Any]  # starts what the function reads, and gives its result

_ONLY_AS_A_WHOLE = (
    "A durable canvas cannot be a link, an errback, a chord's body, a later part of a chain or an argument of a plain "
    "task: it would run as plain Celery. Make the whole canvas durable, or call its delay() from a task."
)


class _DurableCanvasInPlainMessage:
    """An option that no serializer can encode, so that Celery refuses a message that holds a durable canvas.

    A method of `Durable` could not do that, since Celery copies and encodes signatures as plain dicts.
    """

    def __json__(self) -> NoReturn:
        raise TypeError(_ONLY_AS_A_WHOLE)

    def __reduce__(self) -> NoReturn:
        raise TypeError(_ONLY_AS_A_WHOLE)

    def __deepcopy__(self, memo: Any) -> _DurableCanvasInPlainMessage:
        return self


class Durable(Signature):  # type: ignore[misc]
    """A canvas that is sent as a run."""

    def __init__(self, canvas: Signature, app: Celery, start: Start) -> None:
        super().__init__(canvas, app=app)
        self._canvas, self._start = canvas, start
        # From `clone`. Celery's own chains and groups would lose them.
        self.given_args: tuple[Any, ...] = ()
        self.given_kwargs: dict[str, Any] = {}
        self["options"] = {**canvas.options, reading.DURABLE: _DurableCanvasInPlainMessage()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.subtask_type == "chord" and len(args) == 1 and self.kwargs.get("body") is None:
            return self._like(self.from_dict({**self, "kwargs": {**self.kwargs, "body": args[0]}}))(**kwargs)
        if self.subtask_type in ("group", "chord") or self.task == "celery.chunks":  # their keywords are options
            return self.apply_async(args, **kwargs)
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Any:
        """Start one run. Returns what Celery would, with `run_id` added."""
        if any(options.get(name) or self.options.get(name) for name in ("chain", "chord")):
            raise TypeError(
                "What follows a durable canvas in a plain one would not run. Make the whole canvas durable."
            )
        result = self._start(lambda: reading.read(self.app, self, args or (), kwargs, options))
        if options.get("add_to_parent", True) and (sender := self.app.current_worker_task):
            sender.add_trail(result)
        return result

    def apply(self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """Run the canvas in this process, as Celery does. No run is made."""
        return self._plain().apply(
            (*(args or ()), *self.given_args), {**self.given_kwargs, **(kwargs or {})}, **options
        )

    def clone(self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Any:
        copy = self._like(self._plain().clone(**options))
        copy.immutable = self.immutable
        copy.given_args, copy.given_kwargs = (*(args or ()), *self.given_args), {**self.given_kwargs, **(kwargs or {})}
        return copy

    partial = clone

    def __or__(self, other: Any) -> Any:
        following = other._plain() if isinstance(other, Durable) else other
        joined = self._like(self._plain() | following)
        joined.given_args, joined.given_kwargs = self.given_args, self.given_kwargs
        return joined

    def __ror__(self, other: Any) -> Any:
        raise TypeError("A part of a plain chain cannot be durable. Make the whole canvas durable.")

    def freeze(self, *args: Any, **options: Any) -> Any:
        return self._change("freeze", *args, **options)

    def link(self, callback: Any) -> Any:
        return self._change("link", callback)

    def link_error(self, errback: Any) -> Any:
        return self._change("link_error", errback)

    def stamp(self, *args: Any, **headers: Any) -> Any:
        self._change("stamp", *args, **headers)
        return self

    def set_immutable(self, immutable: bool) -> None:
        self._change("set_immutable", immutable)

    def __repr__(self) -> str:
        return f"durable({self._canvas!r})"

    def _like(self, canvas: Signature) -> Durable:
        return Durable(canvas, self.app, self._start)

    def _plain(self) -> Signature:
        """The canvas as its own class, with what has been set on this one."""
        plain = dict.__new__(type(self._canvas))
        plain.update(self)
        vars(plain).update(vars(self._canvas))
        return plain

    def _change(self, method: str, *args: Any, **options: Any) -> Any:
        """Each kind of canvas does these in its own way."""
        plain = self._plain()
        answer = getattr(plain, method)(*args, **options)
        self.update(plain)
        return answer


def result_of(app: Celery, chain: Sequence[Node]) -> Any:
    """The result of the chain's last node, with the earlier ones as its parents."""
    result = None
    for node in chain:
        if nodes.is_group(node):
            members = [result_of(app, member) for member in nodes.members_of(node)]
            result = _group_result(app, node["id"], members, result)
        else:
            result = app.AsyncResult(node["id"], parent=result)
            result.ignored = len(chain) == 1 and has_backend(app) and not is_stored(app, node)
    return result


class _LazyBarrier(barrier):  # type: ignore[misc]
    """Celery's own subscribes to each member at once, so that a start would need the result backend.

    This one does so when it is finalized, which is just before a wait.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self._unwatched = deque(members)

    def finalize(self) -> None:
        while self._unwatched:
            self.add(self._unwatched[0])
            self._unwatched.popleft()  # only now, since the backend may be away
        super().finalize()


def _group_result(app: Celery, group_id: str, members: list[Any], parent: Any) -> Any:
    all_ready = _LazyBarrier(members)
    result = app.GroupResult(group_id, members, parent=parent, ready_barrier=all_ready)
    on_ready, plain_iter_native = result.on_ready, result.iter_native

    def iter_native(*args: Any, **options: Any) -> Any:
        all_ready.finalize()  # Celery 5.4 does not
        return plain_iter_native(*args, **options)

    def then(callback: Any, on_error: Any = None, weak: bool = False) -> Any:
        """A group around this one waits for it this way too."""
        promised = on_ready.then(callback, on_error)
        all_ready.finalize()
        if not sends_replies(app.backend):
            for member in members:  # a subscription does not tell of those that had ended before it
                member.ready()
        return promised

    result.then, result.iter_native = then, iter_native
    return result


class Sent(NamedTuple):
    """A chain as the backend lists it among the `children` of the task before it."""

    chain: Sequence[Node]

    def as_tuple(self) -> Any:
        saved: Any = None
        for node in self.chain:
            members = [Sent(each).as_tuple() for each in nodes.members_of(node)] if nodes.is_group(node) else None
            saved = ((node["id"], saved), members)
        return saved


def sender_ids(app: Celery) -> tuple[str | None, str | None]:
    """The `root_id` and `parent_id` of what is sent from here."""
    task = app.current_worker_task
    return (task.request.root_id or task.request.id, task.request.id) if task else (None, None)


def reply_queue(app: Celery, task_id: str) -> str | None:
    """The `rpc://` backend sends results to a queue of the caller's, which has to exist."""
    if not sends_replies(app.backend):
        return None
    with contextlib.suppress(OperationalError, OSError), app.producer_or_acquire() as producer:
        producer.connection.ensure_connection(max_retries=0)
        app.backend.on_task_call(producer, task_id)
    return str(app.thread_oid)
