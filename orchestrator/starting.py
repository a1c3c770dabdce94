"""Starts runs: alone, many at once, or again; at most one at a time for a hero or key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from orchestrator import courier, names, restarts
from orchestrator.definition import Seed
from orchestrator.engine import Engine
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, nearest
from orchestrator.flow import Flow
from orchestrator.machine.outside import replacement
from orchestrator.options import one_of, whole
from orchestrator.reading import as_left, not_found
from orchestrator.seeding import new_run
from orchestrator.snapshots import snapshot
from orchestrator.state import FlowCodec
from orchestrator.writing import Writing, schema_map_of, step_of, viewing, writing
from orchestrator_stores import checkpoints, inbox, lineage, schema_maps, starts
from orchestrator_stores.columns import digest
from orchestrator_stores.records import RunRow

POLICIES = ("reject", "ignore", "replace", "allow")


@dataclass(frozen=True, slots=True)
class Placement:
    """The options that every way of starting takes."""

    context: Mapping[str, Any] | None = None
    delay: Any = None
    queue: str | None = None
    priority: int | None = None


def seed_for(engine: Engine, flow: Any, state: Mapping[str, Any] | None = None) -> Seed:
    if isinstance(flow, Seed):
        return flow
    if isinstance(flow, Flow):
        if state is not None:
            raise InvalidInput("state= goes with a flow's name. An instance already holds its state.")
        definition = engine.registry.of_class(type(flow))
        return Seed(definition, definition.codec.dump(flow))
    if not isinstance(flow, str):
        given = f"the class {flow.__name__}" if isinstance(flow, type) else type(flow).__name__
        raise InvalidInput(f"A flow is started from an instance, as in Checkout(order_id=1), or by name; not {given}.")
    codec = engine.registry.named(flow).codec
    assert isinstance(codec, FlowCodec)
    return seed_for(engine, codec.make(state or {}))


def _placed(engine: Engine, seed: Seed, where: Placement) -> tuple[Seed, str | None]:
    """The seed with its routing, and the context as JSON. A run started from a step inherits that step's context."""
    if where.priority is not None and whole(where.priority, 0, "priority", InvalidInput) > 255:
        raise InvalidInput(f"priority must be from 0 to 255, not {where.priority}.")
    queue = seed.queue if where.queue is None else names.name(where.queue, "queue")
    seed = replace(seed, queue=queue, priority=where.priority, delay=where.delay)
    if where.context is None:
        step = step_of(engine)
        return seed, step._run.context if step else None
    if not isinstance(where.context, Mapping):
        raise InvalidInput(f"context must be a dict, not {type(where.context).__name__}.")
    return seed, engine.bounds.encode(dict(where.context), "The context")


def start(
    engine: Engine,
    seed: Seed,
    where: Placement,
    hero: Any,
    key: Any,
    on_duplicate: str,
    session: Any,
    dedupe: Any = None,
) -> RunRow:
    one_of(on_duplicate, POLICIES, "on_duplicate", InvalidInput)
    seed, context = _placed(engine, seed, where)
    fields: dict[str, Any] = {"context": context, "run_key": None if key is None else names.key(key, "key")}
    exclusive = (hero is not None or key is not None) and on_duplicate != "allow"
    if hero is not None:
        found = engine.host.identify(hero)
        fields |= {"hero_type": found.type, "hero_id": found.id, "hero_model": found.model}
    fields["schema_map"] = schema_map_of(engine, session, hero)
    policy = on_duplicate if exclusive else "allow"
    dedupe = None if dedupe is None else names.key(dedupe, "dedupe")
    with writing(engine, session, hero, one_statement=policy != "replace" and dedupe is None) as unit:
        if dedupe is None:
            return _insert(engine, unit, seed, fields, policy)
        token = digest(seed.definition.name, dedupe, *schema_maps.scope(fields["schema_map"]))
        return _insert_once(engine, unit, seed, fields, policy, token)


def _insert_once(engine: Engine, unit: Writing, seed: Seed, fields: dict[str, Any], policy: str, token: str) -> RunRow:
    """Start a run, unless an earlier start with this token gave one that is still stored."""
    run_id = names.new_run_id()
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
    run = _insert_for_token(engine, unit, seed, {**fields, "id": run_id}, policy, token)
    if run.id != run_id:  # "ignore" found a live run, and a repeat must give that one too
        starts.repoint(unit.connection, token, run_id, run.id)
    return run


def _insert_for_token(
    engine: Engine, unit: Writing, seed: Seed, fields: dict[str, Any], policy: str, token: str
) -> RunRow:
    """A refusal frees the token, since the caller may go on with its transaction."""
    try:
        return _insert(engine, unit, seed, fields, policy)
    except (DuplicateRun, InvalidInput):
        starts.remove(unit.connection, token, fields["id"])
        raise


def _insert(engine: Engine, unit: Writing, seed: Seed, fields: dict[str, Any], policy: str) -> RunRow:
    now = engine.database.now()
    if policy == "allow":
        run = _new_run(engine, seed, now, **fields)
        checkpoints.insert(unit.connection, [run])
        _announce_later(engine, unit, [run])
        return run
    parts = (seed.definition.name, fields.get("hero_type"), fields.get("hero_id"), fields["run_key"])
    identity = schema_maps.unique_key(*parts, fields.get("schema_map"))
    find_rivals = partial(schema_maps.rivals, key=identity, key_without_map=schema_maps.unique_key(*parts, None))
    # The index decides. Looking first finds a waiting replacement, and spares MySQL's lock on a duplicate.
    rivals = unit.committed(find_rivals)
    while not rivals:
        run = _new_run(engine, seed, now, unique_key=identity, exclusive=True, **fields)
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
            f'{seed.definition.name} already has a live run for {what}: {rivals[-1].id}. Pass on_duplicate="ignore", '
            '"replace" or "allow" if that is expected.',
            snapshot(rivals[-1]),
        )
    run = _new_run(engine, seed, now, wanted_key=identity, exclusive=True, **fields)
    checkpoints.insert(unit.connection, [run])
    inbox.post(unit.connection, [replacement(rival.id, run.id) for rival in rivals], now)
    _announce_later(engine, unit, [run])
    unit.after_commit(lambda: courier.deliver(engine, [rival.id for rival in rivals]))
    return run


def _ended_by_caller(engine: Engine, unit: Writing, runs: Sequence[RunRow]) -> bool:
    """Whether these runs will all have ended once the actions in the caller's transaction take effect."""
    if not unit.joined:
        return False
    afterwards = (as_left(engine, unit, run.id) for run in runs)
    return all(run is not None and run.status.ended for run in afterwards)


def _new_run(engine: Engine, seed: Seed, now: datetime, **fields: Any) -> RunRow:
    run = new_run(engine, seed, now, **fields)
    _keep_hidden(engine, [run])
    return run


def _keep_hidden(engine: Engine, runs: Sequence[RunRow]) -> None:
    """What is redacted in a step's run is redacted in the runs that the step starts."""
    if step := step_of(engine):
        step._secrets.pass_on(runs)


def _announce_later(engine: Engine, unit: Writing, runs: Sequence[RunRow]) -> None:
    def announce() -> None:
        # A savepoint may have undone the start, and PostgreSQL answers COMMIT by rolling back a failed transaction.
        if unit.joined:
            with engine.database.connect() as connection:
                if checkpoints.read(connection, runs[0].id) is None:
                    return
        engine.announce_start(runs)

    if runs:
        unit.started.update(run.id for run in runs)
        unit.after_commit(announce)


def start_many(engine: Engine, flows: Iterable[Any], where: Placement, session: Any) -> list[RunRow]:
    if isinstance(flows, Flow | str):
        raise InvalidInput("start_many takes a list of flow instances. For one, use start.")
    placed = [_placed(engine, seed_for(engine, flow), where) for flow in flows]
    schema_map = schema_map_of(engine, session)
    with writing(engine, session) as unit:
        now = engine.database.now()
        runs = [new_run(engine, seed, now, context=context, schema_map=schema_map) for seed, context in placed]
        _keep_hidden(engine, runs)
        checkpoints.insert(unit.connection, runs)
        _announce_later(engine, unit, runs)
    return runs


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
        if not old.status.ended and _ended_by_caller(engine, view, [old]):
            raise InvalidTransition(
                f"Run {old.id} may move on until this transaction ends. Restart it after the commit."
            )
    if not old.status.ended:
        raise InvalidTransition(f"Cannot restart run {old.id}: it is {old.status}. Resume it, or cancel it first.")
    if old.compensated and step is None:
        raise InvalidTransition(f"Run {old.id} was compensated, so its steps are undone. Name the step to restart at.")
    plan = engine.registry.find(old) or engine.registry.named(old.flow)
    if plan.why_not_start and (reason := plan.why_not_start()):
        raise InvalidTransition(reason)
    spec = plan.find(step or old.step)
    if spec is None or spec.name == plan.finalizer:
        name = step or old.step
        raise InvalidTransition(
            f"{old.flow} has no step {name!r}.{nearest(name, plan.targets)} Name the step to restart at."
        )
    if old.version > plan.version or (old.version < plan.version and not plan.upgrades):
        raise InvalidTransition(
            f"Run {old.id} was saved by version {old.version}, which version {plan.version} cannot load."
        )
    state = plan.codec.dump(plan.codec.load(old.state or "", old.version))
    with writing(engine, session) as unit:
        # The lock keeps a second restart, and pruning, waiting. A caller's transaction may lock no run.
        if not unit.joined and checkpoints.lock(unit.connection, old.id) is None:
            raise not_found(old.id)
        token = digest("restart", old.id, str(lineage.count_restarts(unit.connection, old.id)), None)
        if check:
            check(unit.connection, old)
        attempted = bool(unit.latest(lambda connection: lineage.attempted(connection, [old])))
        fields = restarts.fields_after(old, plan, step and spec.name, attempted)
        # Of two restarts that cannot see each other, as in callers' transactions, the token lets one through.
        fields["id"] = names.new_run_id()
        if not starts.add(unit.connection, token, fields["id"]):
            raise InvalidTransition(f"Run {old.id} has been restarted by someone in the meantime. Look at it again.")
        policy = "reject" if old.exclusive else "allow"
        run = _insert_for_token(engine, unit, restarts.seed_of(old, plan, state), fields, policy, token)
        checkpoints.record(unit.connection, restarts.notes(old, run, by))
    return run
