"""Every use of what SQLAlchemy does not make public. A worker calls `missing` when it starts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm import mapperlib
from sqlalchemy.util import concurrency

T = TypeVar("T")


def missing() -> list[str]:
    """The names of the private attributes that the installed SQLAlchemy lacks."""
    engine = sa.create_engine("sqlite://", poolclass=sa.QueuePool)
    needed = {
        "sqlalchemy.orm.mapperlib": (mapperlib, ["_all_registries"]),
        "sqlalchemy.util.concurrency": (concurrency, ["in_greenlet", "await_only"]),
        "sqlalchemy.Dialect": (engine.dialect, ["_on_connect_isolation_level"]),
        "sqlalchemy.Pool": (engine.pool, ["_creator", "_invoke_creator", "_recycle", "_dialect", "_max_overflow"]),
    }
    return [f"{path}.{name}" for path, (owner, names) in needed.items() for name in names if not hasattr(owner, name)]


def all_mappers() -> list[orm.Mapper[Any]]:
    """The mappers of every model that has been imported."""
    return [mapper for registry in mapperlib._all_registries() for mapper in registry.mappers]


def given_isolation_level(engine: sa.Engine) -> str | None:
    """The `isolation_level` that was passed to `create_engine`. The public way to learn it needs a connection."""
    dialect: Any = engine.dialect
    level: str | None = dialect._on_connect_isolation_level
    return level


def pool_limit(pool: sa.QueuePool) -> int | None:
    """The most connections that the pool would open, if it has a limit."""
    if pool._max_overflow < 0:
        return None
    return pool.size() + pool._max_overflow


def pool_options(pool: sa.Pool) -> dict[str, Any]:
    """The arguments that give a new pool this one's listeners, dialect and `recycle`."""
    return {"recycle": pool._recycle, "_dispatch": pool.dispatch, "dialect": pool._dialect}


def pool_creator(pool: sa.Pool) -> Callable[..., Any]:
    """The function that the pool was given to connect with."""
    return pool._creator


def connect_for(pool: sa.Pool, record: Any) -> Any:
    """Open a driver's connection as the pool would, for an entry of another pool."""
    return pool._invoke_creator(record)


def in_async_call() -> bool:
    """Whether an AsyncSession or AsyncConnection is running the current code."""
    return bool(concurrency.in_greenlet())


def wait_in_async_call(awaitable: Awaitable[T]) -> T:
    """Await from blocking code that an AsyncSession or AsyncConnection is running."""
    return concurrency.await_only(awaitable)
