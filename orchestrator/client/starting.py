"""Starts runs: alone, many at once, or again; at most one at a time for a hero or key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import CANVAS, Definition, FieldCodec, NewRun
from orchestrator.authoring.flow import Flow
from orchestrator.client.debouncing import Debouncing
from orchestrator.client.reading import as_left, not_found
from orchestrator.client.views import snapshot
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, nearest
from orchestrator.machine.payloads import replacement
from orchestrator.runtime import delivery, publishing, restarts
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.new_runs import new_run
from orchestrator.runtime.transactions import UnitOfWork, schema_map_of, viewing, writing
from orchestrator.validation import one_of, whole
from orchestrator_stores.application import schema_maps
from orchestrator_stores.columns import digest
from orchestrator_stores.engine_state import Debounce
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, debounces, erasure, lineage, starts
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
        fields["debouncing"] = debounce
    one_statement = policy != "replace" and not (dedupe or debounce or new.definition.handler_events)
    with writing(engine, session, hero, one_statement=one_statement) as unit:
        if dedupe is None:
            run = _insert(engine, unit, new, fields, policy)
        else:
            token = digest(new.definition.name, dedupe, *schema_maps.scope(fields["schema_map"]))
            run = _insert_once(engine, unit, new, fields, policy, token)
        if run.id not in unit.started and erasure.lists_run(unit.connection, run.id):
            raise InvalidTransition(
                f"This start would join run {run.id}, which is being erased. Make it once the erasure has committed."
            )
        return run


def _insert_once(
    engine: Engine, unit: UnitOfWork, new: NewRun, fields: dict[str, Any], policy: str, token: str
) -> RunRow:
    """Start a run, unless an earlier start with this token gave one that is still stored."""
    run_id = validation.new_run_id()
    while True:
        if first := unit.latest(lambda connection: starts.run_of(connection, token)):
            return first
        if starts.add(unit.connection, token, run_id):
            break
        # Another start has just committed, or the token has outlived its run.
        taken_by = unit.latest(lambda connection: starts.run_id_of(connection, token))
        if first := unit.latest(lambda connection: starts.run_of(connection, token)):
            return first
        if taken_by and starts.repoint(unit.connection, token, taken_by, run_id):
            break
    run = _insert_for_token(engine, unit, new, {**fields, "id": run_id}, policy, token)
    if run.id != run_id:  # "ignore" found a live run, and a repeat must give that one too
        starts.repoint(unit.connection, token, run_id, run.id)
    return run


def _insert_for_token(
    engine: Engine, unit: UnitOfWork, new: NewRun, fields: dict[str, Any], policy: str, token: str
) -> RunRow:
    """A refusal frees the token, since the caller may go on with its transaction."""
    try:
        return _insert(engine, unit, new, fields, policy)
    except (DuplicateRun, InvalidInput):
        starts.remove(unit.connection, token, fields["id"])
        raise


def _insert(engine: Engine, unit: UnitOfWork, new: NewRun, fields: dict[str, Any], policy: str) -> RunRow:
    now = engine.database.now()
    if "debouncing" in fields:
        return _insert_debounced(engine, unit, new, dict(fields), policy)
    if policy == "allow":
        run = _new_run(engine, new, now, **fields)
        checkpoints.insert(unit.connection, [run])
        _announce_later(engine, unit, [run])
        return run
    identity = _identity(new, fields, fields.get("schema_map"))
    find_rivals = partial(schema_maps.runs_with_key, key=identity, key_without_map=_identity(new, fields, None))
    # The index decides. Looking first finds a waiting replacement, and spares MySQL's lock on a duplicate.
    rivals = unit.committed(find_rivals)
    while not rivals:
        run = _new_run(engine, new, now, unique_key=identity, exclusive=True, **fields)
        if checkpoints.insert_unique(unit.connection, run):
            _announce_later(engine, unit, [run])
            return run
        rivals = unit.latest(find_rivals)
    if policy != "replace" and _ended_by_caller(engine, unit, rivals):
        # They end only with the commit, so the new run waits for them, unless the caller has started one already.
        if own := [rival for rival in find_rivals(unit.connection) if not unit.is_committed(rival.id)]:
            rivals = own
        else:
            policy = "replace"
    if policy == "ignore":
        return rivals[-1]
    if policy == "reject":
        what = f"{fields['hero_type']} {fields['hero_id']}" if fields.get("hero_type") else f"key {fields['run_key']!r}"
        raise DuplicateRun(
            f'{new.definition.name} already has a live run for {what}: {rivals[-1].id}. Pass on_duplicate="ignore", '
            '"replace" or "allow" if that is expected.',
            snapshot(rivals[-1]),
        )
    run = _new_run(engine, new, now, wanted_key=identity, exclusive=True, **fields)
    checkpoints.insert(unit.connection, [run])
    inbox.post(unit.connection, [replacement(rival.id, run.id) for rival in rivals], now)
    _announce_later(engine, unit, [run])
    unit.after_commit(lambda: delivery.deliver(engine, [rival.id for rival in rivals]))
    return run


def _identity(new: NewRun, fields: dict[str, Any], schema_map: str | None) -> str:
    parts = (new.definition.name, fields.get("hero_type"), fields.get("hero_id"), fields["run_key"])
    return schema_maps.unique_key(*parts, schema_map)


def _insert_debounced(engine: Engine, unit: UnitOfWork, new: NewRun, fields: dict[str, Any], policy: str) -> RunRow:
    debouncing: Debouncing = fields.pop("debouncing")
    identity = _identity(new, fields, fields["schema_map"])
    if policy != "allow":
        fields |= {"wanted_key": identity, "exclusive": True}
    new = replace(new, delay=debouncing.first_wait)
    run = _new_run(engine, new, engine.database.now(), debounce=Debounce(replaces=policy == "replace"), **fields)
    if waiting := debouncing.join(engine, unit, identity, run):
        return waiting
    checkpoints.insert(unit.connection, [run])
    _announce_later(engine, unit, [run])
    return run


def _ended_by_caller(engine: Engine, unit: UnitOfWork, runs: Sequence[RunRow]) -> bool:
    """Whether these runs will all have ended once the actions in the caller's transaction take effect."""
    if not unit.joined:
        return False
    afterwards = (as_left(engine, unit, run.id) for run in runs)
    return all(run is not None and run.status.ended for run in afterwards)


def _new_run(engine: Engine, new: NewRun, now: datetime, **fields: Any) -> RunRow:
    run = new_run(engine, new, now, **fields)
    _keep_hidden(engine, [run])
    return run


def _keep_hidden(engine: Engine, runs: Sequence[RunRow]) -> None:
    """What is redacted in a step's run is redacted in the runs that the step starts."""
    if step := step_of(engine):
        step.secrets.pass_on(runs)


def _announce_later(engine: Engine, unit: UnitOfWork, runs: Sequence[RunRow]) -> None:
    def announce() -> None:
        # A savepoint may have undone the start, and PostgreSQL answers COMMIT by rolling back a failed transaction.
        if unit.joined:
            with engine.database.connect() as connection:
                if checkpoints.read(connection, runs[0].id) is None:
                    return
        publishing.announce_start(engine, runs)

    if runs:
        unit.started.update(run.id for run in runs)
        unit.after_commit(announce)


def start_many(engine: Engine, flows: Iterable[Any], where: Placement, session: Any) -> list[RunRow]:
    if isinstance(flows, Flow | str) or is_signature(flows):
        raise InvalidInput("start_many takes a list of flow instances. For one, use start.")
    placed = [_placed(engine, new_run_for(engine, flow, where=where), where) for flow in flows]
    fields: dict[str, Any] = {"schema_map": schema_map_of(engine, session), "fair_key": _fair_key(where)}
    fields["batch"] = validation.new_run_id()
    with writing(engine, session) as unit:
        now = engine.database.now()
        runs = [new_run(engine, new, now, context=context, **fields) for new, context in placed]
        _keep_hidden(engine, runs)
        checkpoints.insert(unit.connection, runs)
        _announce_later(engine, unit, runs)
    return runs


def restart_refusal(engine: Engine, run: RunRow) -> str | None:
    """Why the run cannot be restarted at any step, if it cannot."""
    if not run.status.ended:
        return f"Cannot restart run {run.id}: it is {run.status}. Resume it, or cancel it first."
    if run.restart.undoes:
        return f"Run {run.id} only undoes run {run.restart.effects_in}. Restart that one, or its parent."
    definition = engine.registry.find(run)
    return definition.why_not_start() if definition and definition.why_not_start else None


def refuse_jump(definition: Definition, step: str | None) -> None:
    if step is not None and not definition.takes_jumps:
        raise InvalidTransition("A canvas goes on only from where it stopped. Name no step.")


def restart(
    engine: Engine,
    run_id: str,
    step: str | None,
    by: str | None,
    *,
    check: Callable[[sa.Connection, RunRow], None] | None = None,
    session: Any = None,
) -> RunRow:
    """`check` may refuse the restart, once no other can be under way."""
    with viewing(engine, session) as view:
        old = view.latest(lambda connection: checkpoints.read(connection, run_id, state=True))
        if old is None:
            raise not_found(run_id)
        if old.options.debounce and (latest := view.latest(lambda connection: debounces.of_run(connection, run_id))):
            latest.give_to(old)
        if not old.status.ended and _ended_by_caller(engine, view, [old]):
            raise InvalidTransition(
                f"Run {old.id} may move on until this transaction ends. Restart it after the commit."
            )
    if reason := restart_refusal(engine, old):
        raise InvalidTransition(reason)
    if old.cleanup.compensated and step is None:
        raise InvalidTransition(f"Run {old.id} was compensated, so its steps are undone. Name the step to restart at.")
    definition = engine.registry.find(old) or engine.registry.named(old.flow)
    refuse_jump(definition, step)
    spec = definition.find(step or old.step)
    if spec is None or spec.name == definition.finalizer:
        name = step or old.step
        raise InvalidTransition(
            f"{old.flow} has no step {name!r}.{nearest(name, definition.targets)} Name the step to restart at."
        )
    if not definition.can_load(old.version):
        raise InvalidTransition(
            f"Run {old.id} was saved by version {old.version}, which version {definition.version} cannot load."
        )
    state = definition.codec.dump(definition.codec.load(old.state or "", old.version))
    with writing(engine, session) as unit:
        # The lock keeps a second restart, and pruning, waiting. A caller's transaction may lock no run.
        if not unit.joined and checkpoints.lock(unit.connection, old.id) is None:
            raise not_found(old.id)
        token = digest("restart", old.id, str(lineage.count_restarts(unit.connection, old.id)), None)
        if check:
            check(unit.connection, old)
        attempted = bool(unit.latest(lambda connection: lineage.attempted(connection, [old])))
        fields = restarts.fields_after(old, definition, step and spec.name, attempted)
        # Of two restarts that cannot see each other, as in callers' transactions, the token lets one through.
        fields["id"] = validation.new_run_id()
        if not starts.add(unit.connection, token, fields["id"]):
            raise InvalidTransition(f"Run {old.id} has been restarted by someone in the meantime. Look at it again.")
        policy = "reject" if old.options.exclusive else "allow"
        run = _insert_for_token(engine, unit, restarts.like(old, definition, state), fields, policy, token)
        checkpoints.record(unit.connection, restarts.notes(old, run, by))
    return run
