"""Column types that mean the same on every database."""

from __future__ import annotations

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeDecorator, TypeEngine, UserDefinedType

MYSQL = ("mysql", "mariadb")


class Instant(TypeDecorator[datetime]):
    """An aware time in UTC, to the microsecond."""

    impl = sa.DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name in MYSQL:
            from sqlalchemy.dialects import mysql

            return mysql.DATETIME(fsp=6)
        if dialect.name == "oracle":
            from sqlalchemy.dialects import oracle

            return oracle.TIMESTAMP()
        # Declared as text on SQLite, so that Django's converters leave it alone.
        return sa.String(26) if dialect.name == "sqlite" else sa.DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> Any:
        if value is None or dialect.name == "postgresql":
            return value
        plain = value.astimezone(UTC).replace(tzinfo=None)
        return plain.isoformat(" ", "microseconds") if dialect.name == "sqlite" else plain

    def process_result_value(self, value: Any, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        moment: datetime = datetime.fromisoformat(value) if isinstance(value, str) else value
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


class _PostgresJson(UserDefinedType[str]):
    """`json` rather than `jsonb`, which reorders keys. It travels as text: pydantic does the parsing."""

    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "JSON"

    def column_expression(self, colexpr: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
        return sa.cast(colexpr, sa.Text)


class _LongText(sa.Text):
    """MySQL's LONGTEXT, without importing its dialect into a process that uses another database."""


@compiles(_LongText)
def _long_text(element: _LongText, compiler: Any, **_: Any) -> str:
    return "LONGTEXT"


def long_text() -> TypeEngine[str]:
    return sa.Text().with_variant(_LongText(), *MYSQL)


def json_text() -> TypeEngine[str]:
    return long_text().with_variant(_PostgresJson(), "postgresql")


def ascii_id(length: int = 36) -> TypeEngine[str]:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def serial() -> TypeEngine[int]:
    return sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def digest(*parts: str | None) -> str:
    """Text of one length and case to compare in SQL, where MySQL would ignore case or trailing spaces."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class ServerTime(FunctionElement[datetime]):
    """The database's clock, which goes on ticking inside a transaction."""

    type = Instant()
    inherit_cache = True


@compiles(ServerTime)
def _server_time(element: ServerTime, compiler: Any, **_: Any) -> str:
    if compiler.dialect.name in MYSQL:
        return "UTC_TIMESTAMP(6)"
    return "SYS_EXTRACT_UTC(SYSTIMESTAMP)" if compiler.dialect.name == "oracle" else "clock_timestamp()"


class JsonText(FunctionElement[str]):
    """The value at a path in a JSON column, as text. It is null if there is none."""

    type = sa.String()
    inherit_cache = True

    def __init__(self, column: sa.Column[Any], *path: str) -> None:
        super().__init__(column, *(sa.literal_column(key) for key in path))


@compiles(JsonText)
def _json_text(element: JsonText, compiler: Any, **options: Any) -> str:
    column, *path = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "postgresql":
        return f"({column} #>> '{{{','.join(path)}}}')"
    function = "JSON_EXTRACT" if compiler.dialect.name == "sqlite" else "JSON_VALUE"
    return f"{function}({column}, '$.{'.'.join(path)}')"
