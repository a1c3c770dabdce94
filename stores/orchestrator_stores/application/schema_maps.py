"""Keeps a tenant's `schema_translate_map` with its runs, and the library's own tables out of that map's reach.

A run stores its map as a JSON object, in which "" stands for the key None. A run that was started without a map
stores `NO_MAP`. Version 0.1.0 stored nothing, so the tenant of such a run is unknown.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from orchestrator_stores.columns import MYSQL, digest
from orchestrator_stores.db.database import Database
from orchestrator_stores.records import NO_MAP, RunRow
from orchestrator_stores.runs import checkpoints

SchemaMap = Mapping[str | None, str | None]

_REMEMBERED = "orchestrator.schema_map"
_LIBRARY_SCHEMA = {
    "postgresql": (
        "SELECT nspname FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid "
        "WHERE c.oid = to_regclass('orchestrator_runs')"
    ),
    **dict.fromkeys(MYSQL, "SELECT DATABASE()"),
}
_library_schemas: weakref.WeakKeyDictionary[Database, str] = weakref.WeakKeyDictionary()
_connections: weakref.WeakKeyDictionary[orm.Session, dict[sa.Dialect, sa.Connection]] = weakref.WeakKeyDictionary()


def of_bind(bind: Any) -> SchemaMap | None:
    """The map of an Engine or a Connection. A URL has none."""
    if not isinstance(bind, sa.Engine | sa.Connection):
        return None
    found: SchemaMap | None = bind.get_execution_options().get("schema_translate_map")
    return found


def of_run(run: RunRow) -> SchemaMap | None:
    """The map that the run was started with, if it had one."""
    return {name or None: schema for name, schema in json.loads(run.schema_map or NO_MAP).items()} or None


def encode(given: SchemaMap | None, default: SchemaMap | None) -> str:
    """The same text for equal maps. It is `NO_MAP` for one that moves nothing, or is the lent Engine's `default`."""
    entries = _entries(given)
    if entries == _entries(default) or all(name == (schema or "") for name, schema in entries.items()):
        return NO_MAP
    return json.dumps(entries, sort_keys=True)


def _entries(given: SchemaMap | None) -> dict[str, str | None]:
    # SQLAlchemy adds "_none" to the application's own dict when it first uses it.
    return {name or "": schema for name, schema in (given or {}).items() if name != "_none"}


# A row does not know which schema it came from, and its session forgets a connection when the transaction ends.


@sa.event.listens_for(orm.Session, "after_begin")
def _remember_connection(session: orm.Session, _: Any, connection: sa.Connection) -> None:
    _connections.setdefault(session, {})[connection.dialect] = connection


@sa.event.listens_for(orm.Session, "persistent_to_detached", raw=True)
def _remember_on_row(session: orm.Session, state: orm.InstanceState[Any]) -> None:
    if found := last_used_by(session):
        state.info[_REMEMBERED] = found


def last_used_by(session: orm.Session) -> SchemaMap | None:
    """The map of the session's latest transaction. It does not use the database."""
    return next(filter(None, map(of_bind, _connections.get(session, {}).values())), None)


def of_detached(state: orm.InstanceState[Any]) -> SchemaMap | None:
    """The map of the session that a detached row was last in."""
    return state.info.get(_REMEMBERED)


def for_library(database: Database) -> SchemaMap | None:
    """The map for the library's statements on a connection that the application has set up.

    It names the tables' schema, so that a tenant's `search_path` or `USE` does not matter.
    """
    own = of_bind(database.target)
    query = _LIBRARY_SCHEMA.get(database.url.get_backend_name())
    if own or query is None:
        return own
    if database not in _library_schemas:
        with database.connect() as connection:
            _library_schemas[database] = connection.exec_driver_sql(query).scalar_one()
    return {None: _library_schemas[database]}


def scope(schema_map: str | None) -> tuple[str, ...]:
    """What to add to the parts of a digest, so that it is unique within one tenant. Nothing, without a map."""
    if schema_map is None or schema_map == NO_MAP:
        return ()
    return (schema_map,)


def unique_key(flow: str, hero_type: str | None, hero_id: str | None, key: str | None, schema_map: str | None) -> str:
    """What one live run at most may hold."""
    return digest(flow, hero_type, hero_id, key, *scope(schema_map))


def runs_with_key(connection: sa.Connection, key: str, key_without_map: str) -> list[RunRow]:
    """The live runs that hold or wait for a unique key, oldest first.

    A run of version 0.1.0 may be any tenant's, so it counts for all of them until it ends.
    """
    found = checkpoints.runs_with_key(connection, key)
    if key_without_map != key:
        found += [run for run in checkpoints.runs_with_key(connection, key_without_map) if run.schema_map is None]
    return sorted(found, key=lambda run: run.id)


def runs_with_key_of(connection: sa.Connection, run: RunRow) -> list[RunRow]:
    """The `runs_with_key` for the key that a replacing run waits for, including that run."""
    wanted = run.wanted_key or ""
    if not scope(run.schema_map):
        return checkpoints.runs_with_key(connection, wanted)
    return runs_with_key(connection, wanted, unique_key(run.flow, run.hero_type, run.hero_id, run.run_key, None))
