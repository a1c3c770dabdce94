"""Writes a new run: once for each `dedupe`, and at most one at a time for a hero or key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import NewRun
from orchestrator.client.debouncing import Debouncing
from orchestrator.client.reading import as_left
from orchestrator.client.views import snapshot
from orchestrator.errors import DuplicateRun, InvalidInput
from orchestrator.machine.payloads import replacement
from orchestrator.runtime import delivery, publishing
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.new_runs import new_run
from orchestrator.runtime.transactions import UnitOfWork
from orchestrator_stores.application import schema_maps
from orchestrator_stores.engine_state import Debounce
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, starts


def insert_once(
    engine: Engine,
    unit: UnitOfWork,
    new: NewRun,
    fields: dict[str, Any],
    policy: str,
    token: str,
    debounce: Debouncing | None,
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
    run = insert_for_token(engine, unit, new, {**fields, "id": run_id}, policy, token, debounce)
    if run.id != run_id:  # "ignore" found a live run, and a repeat must give that one too
        starts.repoint(unit.connection, token, run_id, run.id)
    return run


def insert_for_token(
    engine: Engine,
    unit: UnitOfWork,
    new: NewRun,
    fields: dict[str, Any],
    policy: str,
    token: str,
    debounce: Debouncing | None = None,
) -> RunRow:
    """A refusal frees the token, since the caller may go on with its transaction."""
    try:
        return insert(engine, unit, new, fields, policy, debounce)
    except (DuplicateRun, InvalidInput):
        starts.remove(unit.connection, token, fields["id"])
        raise


def insert(
    engine: Engine,
    unit: UnitOfWork,
    new: NewRun,
    fields: dict[str, Any],
    policy: str,
    debounce: Debouncing | None = None,
) -> RunRow:
    if debounce:
        return _insert_debounced(engine, unit, new, fields, policy, debounce)
    now = engine.database.now()
    if policy == "allow":
        run = _new_run(engine, new, now, **fields)
        checkpoints.insert(unit.connection, [run])
        announce_later(engine, unit, [run])
        return run
    identity = _identity(new, fields, fields.get("schema_map"))
    find_rivals = partial(schema_maps.runs_with_key, key=identity, key_without_map=_identity(new, fields, None))
    # The index decides. Looking first finds a waiting replacement, and spares MySQL's lock on a duplicate.
    rivals = unit.committed(find_rivals)
    while not rivals:
        run = _new_run(engine, new, now, unique_key=identity, exclusive=True, **fields)
        if checkpoints.insert_unique(unit.connection, run):
            announce_later(engine, unit, [run])
            return run
        rivals = unit.latest(find_rivals)
    if policy != "replace" and ended_by_caller(engine, unit, rivals):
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
    announce_later(engine, unit, [run])
    unit.after_commit(lambda: delivery.deliver(engine, [rival.id for rival in rivals]))
    return run


def _identity(new: NewRun, fields: dict[str, Any], schema_map: str | None) -> str:
    parts = (new.definition.name, fields.get("hero_type"), fields.get("hero_id"), fields["run_key"])
    return schema_maps.unique_key(*parts, schema_map)


def _insert_debounced(
    engine: Engine, unit: UnitOfWork, new: NewRun, fields: dict[str, Any], policy: str, debouncing: Debouncing
) -> RunRow:
    identity = _identity(new, fields, fields["schema_map"])
    if policy != "allow":
        fields = fields | {"wanted_key": identity, "exclusive": True}
    new = replace(new, delay=debouncing.first_wait)
    run = _new_run(engine, new, engine.database.now(), debounce=Debounce(replaces=policy == "replace"), **fields)
    if waiting := debouncing.join(engine, unit, identity, run):
        return waiting
    checkpoints.insert(unit.connection, [run])
    announce_later(engine, unit, [run])
    return run


def ended_by_caller(engine: Engine, unit: UnitOfWork, runs: Sequence[RunRow]) -> bool:
    """Whether these runs will all have ended once the actions in the caller's transaction take effect."""
    if not unit.joined:
        return False
    afterwards = (as_left(engine, unit, run.id) for run in runs)
    return all(run is not None and run.status.ended for run in afterwards)


def _new_run(engine: Engine, new: NewRun, now: datetime, **fields: Any) -> RunRow:
    run = new_run(engine, new, now, **fields)
    keep_hidden(engine, [run])
    return run


def keep_hidden(engine: Engine, runs: Sequence[RunRow]) -> None:
    """What is redacted in a step's run is redacted in the runs that the step starts."""
    if step := step_of(engine):
        step.secrets.pass_on(runs)


def announce_later(engine: Engine, unit: UnitOfWork, runs: Sequence[RunRow]) -> None:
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
