"""Names a SQLAlchemy model's row in text, and finds it again."""

from __future__ import annotations

import enum
import functools
import json
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy import orm

from orchestrator_stores.application import lent_engines, schema_maps
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db import sqlalchemy_internals
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.outages import is_outage
from orchestrator_stores.records import RunRow

_adapter = functools.cache(TypeAdapter)


def model_name(mapper: orm.Mapper[Any]) -> str:
    """The module tells apart two models of one table, which may have different columns and methods."""
    return f"{mapper.class_.__module__}:{_table_name(mapper)}"


def _table_name(mapper: orm.Mapper[Any]) -> str:
    return str(getattr(mapper.local_table, "fullname", mapper.class_.__name__))


def id_text(identity: tuple[Any, ...]) -> str:
    """One key as it prints, and a composite key as a JSON list of such."""
    values = [part.value if isinstance(part, enum.Enum) else part for part in identity]
    parts = [value.hex() if isinstance(value, bytes) else str(value) for value in values]
    return parts[0] if len(parts) == 1 else json.dumps(parts)


def identity_of(mapper: orm.Mapper[Any], text: str) -> tuple[Any, ...]:
    """The reverse of `id_text`. Raises ValueError for what cannot be a key of this model."""
    parts = [text] if len(mapper.primary_key) == 1 else json.loads(text)
    if not isinstance(parts, list):
        raise ValueError(text)
    return tuple(_typed(column.type, part) for column, part in zip(mapper.primary_key, parts, strict=True))


def _typed(column_type: Any, text: str) -> Any:
    try:
        kind = column_type.python_type
    except NotImplementedError:
        return text
    if kind is bytes:
        return bytes.fromhex(text)
    if issubclass(kind, enum.Enum):
        return kind(next((member for member in kind if str(member.value) == text), text))
    return _adapter(kind).validate_strings(text)


def locate(run: RunRow) -> tuple[orm.Mapper[Any], tuple[Any, ...]]:
    """By table, so that moving or renaming the class strands no run."""
    module, _, table = (run.options.hero_model or "").partition(":")
    mappers = [mapper for mapper in sqlalchemy_internals.all_mappers() if mapper.base_mapper is mapper]
    found = [mapper for mapper in mappers if _table_name(mapper) == table]
    if not found:
        raise LookupError(f"The run's hero is a row of {table!r}. Import its model in this worker.")
    found = [mapper for mapper in found if mapper.class_.__module__ == module] or found
    found = [mapper for mapper in found if mapper.class_.__name__ == run.hero_type] or found
    names = sorted({f"{mapper.class_.__module__}.{mapper.class_.__name__}" for mapper in found})
    if len(names) > 1:
        raise LookupError(
            f"The run's hero was a {module}.{run.hero_type}, and could now be {' or '.join(names)}. Import only one "
            "of them in this worker, or put the model back."
        )
    return found[0], identity_of(found[0], run.hero_id or "")


def lookup(mapper: orm.Mapper[Any], identity: tuple[Any, ...]) -> sa.Select[Any]:
    same = [column == value for column, value in zip(mapper.primary_key, identity, strict=True)]
    return sa.select(*mapper.primary_key).where(*same)


def exists(database: Database, run: RunRow, transaction: StepTransaction) -> bool:
    """Whether the run's step would find its hero's row."""
    mapper, identity = locate(run)
    query = lookup(mapper, identity)
    with database.reporting_outages():
        try:
            if transaction.set_up is None and not lent_engines.listeners(database) and _exists(database, run, query):
                return True
            # Only the step's own session can say no: a listener on the Session class may be what shows it the row.
            return transaction.peek(lambda session: session.execute(query).first()) is not None
        except sa.exc.OperationalError as error:
            if is_outage(error):
                raise
            # SQLite and MySQL report a missing table or column like an outage, which a worker would wait out.
            raise LookupError(f"Cannot read the run's hero, a {run.hero_type}: {error.orig}") from error


def _exists(database: Database, run: RunRow, query: sa.Select[Any]) -> bool:
    """Looks with a single statement, outside any transaction."""
    database.check_schema()
    with database.checkout() as connection:
        if tenant := schema_maps.of_run(run):
            connection.execution_options(schema_translate_map=tenant)
        return connection.execute(query).first() is not None
