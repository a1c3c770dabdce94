"""The async twins of `Orchestrator`'s methods."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from celery.canvas import Signature

from orchestrator.authoring.flow import Flow
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import implied_session
from orchestrator.snapshots import Run

T = TypeVar("T")


class AsyncCalls:
    engine: Engine
    start: Callable[..., Run]
    signal: Callable[..., bool]
    publish: Callable[..., bool]

    async def astart(self, flow: Flow | Signature | str, **options: Any) -> Run:
        """`start` for async callers. Its `session` may be an AsyncSession."""
        return await self._call_async(partial(self.start, flow), options)

    async def asignal(self, id: str, name: str, payload: Any = None, **options: Any) -> bool:
        """`signal` for async callers."""
        return await self._call_async(partial(self.signal, id, name, payload), options)

    async def apublish(self, name: str, payload: Any = None, **options: Any) -> bool:
        """`publish` for async callers."""
        return await self._call_async(partial(self.publish, name, payload), options)

    async def _call_async(self, call: Callable[..., T], options: dict[str, Any]) -> T:
        session = options.pop("session", None)
        hero = options.get("hero")
        if session is None and self.engine.integration.session_of(hero) is None:
            session = implied_session(self.engine, None)
        return await self.engine.integration.call_async(lambda sync: call(session=sync, **options), session, hero)
