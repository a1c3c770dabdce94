"""Chooses the runs to erase, and refuses what would harm others. `runtime/erasure.py` does the deleting."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import CANVAS
from orchestrator.client.reading import run_id_of, to_filter
from orchestrator.errors import InvalidInput, InvalidTransition
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.erasure import Erasure
from orchestrator.runtime.transactions import schema_map_of, writing
from orchestrator_stores.application import schema_maps
from orchestrator_stores.enums import Status
from orchestrator_stores.runs import erasure, relatives
from orchestrator_stores.runs.queries import RunFilter


def erase(engine: Engine, run_id: Any, hero: Any, key: Any, dry_run: bool, force: bool, session: Any) -> int:
    if (run_id is None) == (hero is None and key is None):
        raise InvalidInput("Name the runs to erase either by id, or by hero= or key=.")
    if run_id is None:
        choose = partial(relatives.matching, conditions=_filter(engine, hero, key, session).where())
    else:
        choose = partial(relatives.lineage_of, run_id=run_id_of(run_id))
    work = Erasure(engine, validation.new_run_id())
    with writing(engine, session, hero, one_statement=True) as unit:
        # A caller's snapshot may hide a run that is committed, and only it shows those that it has started.
        ids = choose(unit.connection) | (unit.committed(choose) if unit.joined else set())
        count = partial(_count, ids=ids, force=force)
        total = max(count(unit.connection), unit.committed(count) if unit.joined else 0)
        if dry_run or not total:
            return total
        erasure.add(unit.connection, work.request, erasure.Kind.RUN, map(erasure.Item, ids), engine.database.estimate())
        if unit.joined:  # a caller's transaction locks no run
            unit.after_commit(work.complete)
            return total
    work.complete()
    return total


def _filter(engine: Engine, hero: Any, key: Any, session: Any) -> RunFilter:
    which = to_filter(engine, {"hero": hero, "key": key})
    tenant = schema_map_of(engine, session, hero)
    return replace(which, tenant=tenant) if schema_maps.scope(tenant) else which


def _count(connection: sa.Connection, ids: set[str], force: bool) -> int:
    """How many runs go with these. Raises `InvalidTransition` if they may not."""
    chosen = relatives.read(connection, ids)
    for parent in relatives.read(connection, {run.parent_id for run in chosen if run.parent_id}):
        if parent.flow.startswith(CANVAS):
            raise InvalidTransition(
                f"Cannot erase a member alone: its canvas holds its arguments and its result. Erase run {parent.id}."
            )
        if not force and not Status(parent.status).ended:
            raise InvalidTransition(
                f"Cannot erase a child of run {parent.id}, which is {parent.status} and may yet read its result. "
                "Let that run end, or pass force=True."
            )
    total = 0
    for run in relatives.walk(connection, ids):
        if not force and not Status(run.status).ended:
            raise InvalidTransition(
                f"Cannot erase run {run.id}: it is {run.status}. Cancel it and let it end, or pass force=True, "
                "which runs no hook or compensation."
            )
        total += 1
    return total
