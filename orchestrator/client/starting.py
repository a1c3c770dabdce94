"""Checks the arguments of `start` and `start_many`, and starts the runs in the right transaction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import CANVAS, FieldCodec, NewRun
from orchestrator.authoring.flow import Flow
from orchestrator.client.debouncing import Debouncing
from orchestrator.client.inserting import announce_later, insert, insert_once, keep_hidden
from orchestrator.errors import InvalidInput, InvalidTransition
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.new_runs import new_run
from orchestrator.runtime.transactions import schema_map_of, writing
from orchestrator.validation import one_of, whole
from orchestrator_stores.application import schema_maps
from orchestrator_stores.columns import digest
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, erasure
from orchestrator_tasks.canvas.reading import is_signature

POLICIES = ("reject", "ignore", "replace", "allow")


@dataclass(frozen=True, slots=True)
class Placement:
    """The options that every way of starting takes."""

    context: Mapping[str, Any] | None = None
    delay: Any = None
    queue: str | None = None
    priority: int | None = None
    fair_key: Any = None


def refused_canvas(error: ValueError) -> InvalidInput:
    return InvalidInput(f"This canvas cannot run durably: {str(error).removesuffix('.')}.")


def new_run_for(
    engine: Engine, flow: Any, state: Mapping[str, Any] | None = None, where: Placement | None = None
) -> NewRun:
    """A canvas takes the queue and priority of `where` for each of its tasks."""
    if isinstance(flow, NewRun):
        return flow
    if is_signature(flow):
        if state is not None:
            raise InvalidInput("state= goes with a flow's name. A canvas holds its arguments.")
        try:
            return engine.registry.canvases.new_run(flow, *_routing(where or Placement()))
        except ValueError as error:
            raise refused_canvas(error) from None
    if isinstance(flow, Flow):
        if state is not None:
            raise InvalidInput("state= goes with a flow's name. An instance already holds its state.")
        definition = engine.registry.of_class(type(flow))
        return NewRun(definition, definition.codec.dump(flow))
    if not isinstance(flow, str):
        given = f"the class {flow.__name__}" if isinstance(flow, type) else type(flow).__name__
        raise InvalidInput(
            f"A flow is started from an instance, as in Checkout(order_id=1), by name, or from a Celery signature; "
            f"not {given}."
        )
    definition = engine.registry.named(flow)
    assert isinstance(definition.codec, FieldCodec)
    return NewRun(definition, definition.codec.dump(definition.codec.make(state or {})))


def _routing(where: Placement) -> tuple[str | None, int | None]:
    if where.priority is not None and whole(where.priority, 0, "priority", InvalidInput) > 255:
        raise InvalidInput(f"priority must be from 0 to 255, not {where.priority}.")
    return None if where.queue is None else validation.name(where.queue, "queue"), where.priority


def _placed(engine: Engine, new: NewRun, where: Placement) -> tuple[NewRun, str | None]:
    """The new run with its routing, and the context as JSON. A run started from a step inherits that step's context."""
    queue, priority = _routing(where)
    if not new.definition.name.startswith(CANVAS):
        new = replace(new, queue=queue or new.queue, priority=priority, delay=where.delay)
    elif where.delay is not None:
        new = replace(new, delay=where.delay)
    if where.context is None:
        step = step_of(engine)
        return new, step.run.context if step else None
    if not isinstance(where.context, Mapping):
        raise InvalidInput(f"context must be a dict, not {type(where.context).__name__}.")
    return new, engine.bounds.encode(dict(where.context), "The context")


def _fair_key(where: Placement) -> str | None:
    return None if where.fair_key is None else validation.key(where.fair_key, "fair_key")


def start(
    engine: Engine,
    new: NewRun,
    where: Placement,
    hero: Any,
    key: Any,
    on_duplicate: str,
    session: Any,
    dedupe: Any = None,
    debounce: Debouncing | None = None,
) -> RunRow:
    one_of(on_duplicate, POLICIES, "on_duplicate", InvalidInput)
    new, context = _placed(engine, new, where)
    fields: dict[str, Any] = {"context": context, "run_key": None if key is None else validation.key(key, "key")}
    fields["fair_key"] = _fair_key(where)
    exclusive = (hero is not None or key is not None) and on_duplicate != "allow"
    if hero is not None:
        found = engine.integration.identify(hero)
        fields |= {"hero_type": found.type, "hero_id": found.id, "hero_model": found.model}
    fields["schema_map"] = schema_map_of(engine, session, hero)
    policy = on_duplicate if exclusive else "allow"
    dedupe = None if dedupe is None else validation.key(dedupe, "dedupe")
    if debounce:
        debounce.check(new, where.delay, has_identity=hero is not None or key is not None)
    one_statement = policy != "replace" and not (dedupe or debounce or new.definition.handler_events)
    with writing(engine, session, hero, one_statement=one_statement) as unit:
        if dedupe is None:
            run = insert(engine, unit, new, fields, policy, debounce)
        else:
            token = digest(new.definition.name, dedupe, *schema_maps.scope(fields["schema_map"]))
            run = insert_once(engine, unit, new, fields, policy, token, debounce)
        if run.id not in unit.started and erasure.lists_run(unit.connection, run.id):
            raise InvalidTransition(
                f"This start would join run {run.id}, which is being erased. Make it once the erasure has committed."
            )
        return run


def start_many(engine: Engine, flows: Iterable[Any], where: Placement, session: Any) -> list[RunRow]:
    if isinstance(flows, Flow | str) or is_signature(flows):
        raise InvalidInput("start_many takes a list of flow instances. For one, use start.")
    placed = [_placed(engine, new_run_for(engine, flow, where=where), where) for flow in flows]
    fields: dict[str, Any] = {"schema_map": schema_map_of(engine, session), "fair_key": _fair_key(where)}
    fields["batch"] = validation.new_run_id()
    with writing(engine, session) as unit:
        now = engine.database.now()
        runs = [new_run(engine, new, now, context=context, **fields) for new, context in placed]
        keep_hidden(engine, runs)
        checkpoints.insert(unit.connection, runs)
        announce_later(engine, unit, runs)
    return runs
