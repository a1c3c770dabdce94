"""The step that calls one task of a canvas, and acts on what comes of it."""

from __future__ import annotations

import traceback
from datetime import timedelta
from functools import partial
from typing import Any

from orchestrator.authoring.results import Route, StepResult
from orchestrator.canvas import placing
from orchestrator.canvas.moves import Moves
from orchestrator.canvas.state import Failure, fetch_next, put_away
from orchestrator.errors import StepMisuse
from orchestrator.runtime.current import outside_steps
from orchestrator.runtime.faults import error_info
from orchestrator_tasks import serializing, signatures
from orchestrator_tasks.canvas import backend, nodes, reading, requests
from orchestrator_tasks.canvas.backend import states
from orchestrator_tasks.canvas.handles import Sent
from orchestrator_tasks.canvas.nodes import Node
from orchestrator_tasks.carriers import surroundings
from orchestrator_tasks.step_task import SoftTimeLimitExceeded

_REQUEUE_PAUSE = 1.0  # from the second time on, or a task that always rejects would fill its history


def run_task(moves: Moves) -> StepResult:
    if not moves.state.nodes:  # restarted after its last task had stopped it
        return moves.go_on()
    if nodes.is_group(moves.node) or not placing.is_step_of(moves.run.step, moves.node):
        return moves.go_to_node()
    return TaskCall(moves).perform()


class TaskCall:
    def __init__(self, moves: Moves) -> None:
        self.moves, self.state, self.run, self.app = moves, moves.state, moves.run, moves.app
        run, node = moves.run, moves.node
        if moves.is_restarted and "retries" in node:
            # A restart gives the task all of its retries again: only those of this run count.
            node["retries"] = max(min(node["retries"], run.attempt - 1 - run.attempts.crashes), 0)
        self.node, self.name, moves.task_id = node, node["task"], node["id"]
        self.placement = placing.placement_of(moves.engine, self.state, node)
        self.args, self.kwargs = nodes.arguments_of(node, self.state.value)
        self.request = self._request()
        self.events = requests.Events(self.request, hidden=bool(moves.step.secrets))

    def _request(self) -> dict[str, Any]:
        state, run, node = self.state, self.run, self.node
        request = requests.fields(self.app, node, self.args, self.kwargs, run.headers, self.placement, run.priority)
        request.update(root_id=state.root or node["id"], parent_id=state.parent)
        request.update(hostname=run.worker, reply_to=state.reply_to)
        if not state.has_more:
            request.update(group=state.group, group_index=state.index)
        return request

    def perform(self) -> StepResult:
        if instead := self.held_back():
            return instead
        moves, state = self.moves, self.state
        if self.run.error_type == "StepTimeout":  # the attempt before was killed, or came too late
            self.events.received()
            return self.failed(backend.TimeLimitExceeded(self.placement.hard_limit or self.placement.timeout), None)
        self._write_before()
        fetch_next(moves.engine, state)
        canvas = requests.canvas_fields(state.nodes, in_chord=state.in_chord)
        lengths = {name: len(canvas[name] or ()) for name in ("chain", "callbacks")}
        self.events.started()
        try:
            # What the task starts or sends is no part of this run, nor of its transaction.
            with outside_steps():
                called = signatures.invoke(self.app, self.name, self.args, self.kwargs, self.request, canvas)
            # A task may catch its soft limit and then return or retry, so only the hard one makes it late.
            moves.step.timeout = self.placement.hard_limit
            for added in called.calls.added:
                state.added += reading.read_additions(self.app, added)
            for name, before in lengths.items():
                if len(called.calls.canvas[name] or ()) not in (0, before):
                    raise ValueError(f"it changed self.request.{name}, which it may only clear")
            return self._outcome(called, cleared={name for name in lengths if not called.calls.canvas[name]})
        except (signatures.Unsupported, TypeError, ValueError) as error:
            raise StepMisuse(
                f"{self.name} has run, but {str(error).removesuffix('.')}. Resuming runs it again."
            ) from None

    def held_back(self) -> StepResult | None:
        """What happens in place of the call, if it is early, revoked or expired. A restart overrides the last two."""
        moves, options = self.moves, self.node.get("options", {})
        if (eta := signatures.time_of(options.get("eta"))) and "countdown" not in options and eta > moves.now:
            return StepResult("reattempt", (eta - moves.now).total_seconds())
        if (earlier := self.run.restart.earlier) and options.get("countdown"):  # a cancel may have cut it short
            left = (self.state.released or earlier.since.timestamp()) + options["countdown"] - moves.now.timestamp()
            if left > 0:
                return StepResult("reattempt", left)
        if moves.is_restarted:
            return None
        if surroundings.get().revocations.cover(self.node["id"], self.request["stamps"] or {}):
            return self.revoked("revoked")
        if "expires" in options and self._has_expired(options["expires"]):
            return self.revoked("expired")
        return None

    def _has_expired(self, expires: float | str) -> bool:
        if self.run.attempts.lost:  # it had begun in time
            return False
        if isinstance(expires, str):
            return self.moves.now > (signatures.time_of(expires) or self.moves.now)
        released = self.state.released or self.run.created_at.timestamp()
        return (self.moves.now - timedelta(seconds=expires)).timestamp() > released

    def _write_before(self) -> None:
        mirror, app = self.moves.mirror, self.app
        if self.state.cause:  # an errback reads the failure by its id, and a crash may have kept that unwritten
            (failed, failure), self.state.cause = self.state.cause, None
            error = backend.decode_error(app, failure["error"])
            mirror.attempt(partial(mirror.complete, [failed], states.FAILURE, error, {}, failure["traceback"]))
        if app.tasks[self.name].track_started:
            started = requests.started(self.run.worker)
            mirror.attempt(partial(mirror.store, self.node, states.STARTED, started, self.request))

    def _outcome(self, called: signatures.Invocation, cleared: set[str]) -> StepResult:
        if "callbacks" in cleared:
            self.node.pop("link", None)
        if called.again:
            return self._retried(called.again, called)
        stops = self.state.has_more and ("chain" in cleared or "stops" in self.node)
        if called.calls.replacement is not None:
            return self._replaced(called.calls.replacement, stops=stops)
        if called.state == states.SUCCESS:
            self.request["_children"] = list(called.calls.sent)
            return self._returned(called.value, stops=stops)
        if called.state == states.IGNORED:
            return self.moves.stop(f"{self.name} raised Ignore, so nothing follows it.")
        if called.requeued and self.app.tasks[self.name].acks_late:
            again, self.node["redelivered"] = self.node.get("redelivered"), True
            self._tell("rejected", requeue=True)
            return self.moves.result(StepResult("reattempt", _REQUEUE_PAUSE if again else 0, reason="It was requeued."))
        hard = self.placement.hard_limit
        if isinstance(called.value, SoftTimeLimitExceeded) and hard and hard == self.placement.timeout:
            return self.failed(backend.TimeLimitExceeded(hard), called.traceback)
        return self.failed(called.value, called.traceback)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self.events.are_heard:
            self.moves.after_commit.append(partial(self.events.send, kind, **fields))

    def _returned(self, value: Any, *, stops: bool) -> StepResult:
        try:
            text = serializing.encode_result(value)
            if backend.is_stored(self.app, self.node):
                serializing.check_result(self.app.conf.result_serializer, value)
        except serializing.EncodeError as error:
            if self._result_is_used():
                return self.failed(error, "".join(traceback.format_exception(error)))
            value, text = None, "null"
        serializers = {self.app.tasks[self.name].serializer, self.app.conf.result_serializer}
        serializing.refuse_changed_result(serializers, value, serializing.with_types)
        return self.succeeded(value, text, stops=stops)

    def _result_is_used(self) -> bool:
        state = self.state
        if self.node.get("link") or backend.is_stored(self.app, self.node):
            return True
        if state.has_more:
            return not all(node.get("immutable") for node in nodes.first_tasks(state.nodes[1:]))
        return state.in_chord or not backend.ignores_result(self.app, self.node)

    def succeeded(self, value: Any, text: str, *, stops: bool = False) -> StepResult:
        moves, node = self.moves, self.node
        moves.advance(text)
        links = [nodes.with_ids(link) for link in node.get("link", ())]
        for link in links:
            moves.start(link, value=text, parent=node["id"])
        if backend.is_stored(self.app, node):
            # Only `durable` gives ids in advance, and a replacement's group may have one that its members lack.
            following = [] if stops else self.state.nodes[:1]
            named = [[each] for each in following if all("id" in part for part in (each, *nodes.tasks_in([each])))]
            sent = (*(link[:1] for link in links), *map(nodes.with_ids, named))
            self.request.setdefault("_children", []).extend(map(Sent, sent))
            moves.store(node, states.SUCCESS, value, self.request)
        if self.events.are_heard:
            self._tell("succeeded", **self.events.success(value))
        if stops or "stops" in node:
            return moves.stop(f"{self.name} cleared its request's chain, so nothing follows it.")
        return moves.go_on()

    def failed(self, error: BaseException, trace: str | None) -> StepResult:
        moves, node = self.moves, self.node
        moves.step.timeout = None  # a late attempt is made again, which would call the errbacks twice
        moves.store(node, states.FAILURE, error, self.request, trace)
        self._tell("failed", **self.events.failure(error, trace))
        moves.call_errbacks(node, self.request, error, trace)
        failure = Failure(id=node["id"], error=backend.encode_error(error), traceback=trace)
        return moves.fail(failure, error, f"{self.name} raised {error_info(error)}")

    def revoked(self, why: str) -> StepResult:
        error = backend.TaskRevokedError(why)
        self.moves.store(self.node, states.REVOKED, error, self.request)
        self.events.received()
        self._tell("revoked", terminated=False, signum=None, expired=why == "expired")
        failure = Failure(id=self.node["id"], error=backend.encode_error(error), traceback=None)
        what = "expired before it began" if why == "expired" else "was revoked"
        return self.moves.stop(f"{self.name} {what}, so nothing follows it.", failure)

    def _retried(self, again: signatures.Again, called: signatures.Invocation) -> StepResult:
        options = called.calls.retry_options
        node = self.state.nodes[0] = reading.for_retry(self.app, self.node, options)
        if again.arguments is not None:
            node["arguments"], node["immutable"], self.state.value = again.arguments, True, None
        cause = again.retry.exc or again.retry
        self.moves.store(node, states.RETRY, cause, self.request, called.traceback)
        self._tell("retried", **self.events.failure(cause, called.traceback))
        placement = placing.placement_of(self.moves.engine, self.state, node)
        route = Route(placement.queue, options.get("priority", self.run.priority), placement.timeout)
        return self.moves.result(StepResult("reattempt", again.after, reason=str(again.retry), route=route))

    def _replaced(self, replacement: Any, *, stops: bool) -> StepResult:
        """The replacement's last task takes this one's id and links, and all of it takes this one's errbacks."""
        state, node = self.state, self.node
        chain = nodes.with_links(reading.read_replacement(self.app, replacement), node.get("link", ()))
        chain = nodes.with_errbacks(chain, node.get("link_error", ()))
        nesting: Node = {"nesting": node.get("nesting", 0) + 1}
        chain = [each | nesting for each in (*chain[:-1], chain[-1] | {"id": node["id"]})]
        if stops:
            chain[-1]["stops"] = True
        state.nodes[:1], state.value = chain, None
        state.root, state.parent = state.root or node["id"], node["id"]
        put_away(self.moves.step, state)
        return self.moves.go_to_node()
