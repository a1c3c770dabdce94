"""The async twins of `Orchestrator`'s methods. Each makes the plain call where it cannot block the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, Unpack

from orchestrator.authoring.flow import Flow, Result
from orchestrator.authoring.options import Event, Payload, Signal
from orchestrator.client import asking, bulk_actions, reading, streams
from orchestrator.client.reading import Filters
from orchestrator.durations import Duration
from orchestrator.maintenance.repair import RepairReport
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import implied_session
from orchestrator.snapshots import HistoryEntry, Run, RunUpdate

T = TypeVar("T")
OnDuplicate = Literal["reject", "ignore", "replace", "allow"]
NO_PAYLOAD: Any = None  # a default that suits every type of payload


class Canvas(Protocol):
    """Celery's `Signature`. To mypy that is `Any`, which in a union would take the type from the flow beside it."""

    def freeze(self) -> Any: ...


class AsyncCalls:
    """A twin has the arguments, result and errors of its plain method. Its `session` may be an AsyncSession."""

    engine: Engine
    start: Callable[..., Run]
    start_many: Callable[..., list[Run]]
    signal: Callable[..., bool]
    publish: Callable[..., bool]
    get: Callable[..., Run]
    runs: Callable[..., list[Run]]
    count: Callable[..., list[dict[str, Any]]]
    history: Callable[..., list[HistoryEntry]]
    dump: Callable[..., dict[str, Any]]
    pause: Callable[..., Run]
    resume: Callable[..., Run]
    skip: Callable[..., Run]
    cancel: Callable[..., Run]
    restart: Callable[..., Run]
    wake: Callable[..., Run]
    patch: Callable[..., Run]
    bulk: Callable[..., bulk_actions.BulkReport]
    repair: Callable[..., RepairReport]
    prune: Callable[..., int]
    erase: Callable[..., int]
    migrate: Callable[..., None]

    # Starting and signalling.

    async def astart(
        self,
        flow: Flow[Result] | Canvas | str,
        *,
        state: Mapping[str, Any] | None = None,
        hero: Any = None,
        key: Any = None,
        on_duplicate: OnDuplicate = "reject",
        dedupe: Any = None,
        debounce: Duration | None = None,
        max_wait: Duration | None = None,
        session: Any = None,
        context: Mapping[str, Any] | None = None,
        delay: Duration | datetime | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fair_key: Any = None,
    ) -> Run[Result]:
        """`start` for async callers.

        >>> run = await flows.astart(Checkout(order_id=order.id), hero=order)
        """
        call = partial(self.start, flow, state=state, hero=hero, key=key, on_duplicate=on_duplicate, dedupe=dedupe)
        call = partial(call, context=context, delay=delay, queue=queue, priority=priority, fair_key=fair_key)
        return await self._write(partial(call, debounce=debounce, max_wait=max_wait), session, hero)

    async def astart_many(
        self,
        flows: Iterable[Flow[Result] | Canvas],
        *,
        session: Any = None,
        context: Mapping[str, Any] | None = None,
        delay: Duration | datetime | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fair_key: Any = None,
    ) -> list[Run[Result]]:
        """`start_many` for async callers."""
        call = partial(self.start_many, flows, context=context, delay=delay, queue=queue, priority=priority)
        return await self._write(partial(call, fair_key=fair_key), session)

    async def asignal(
        self,
        id: str | Run,
        name: str | Signal[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        dedupe: Any = None,
        visit: int | None = None,
        session: Any = None,
        by: str | None = None,
    ) -> bool:
        """`signal` for async callers."""
        return await self._write(partial(self.signal, id, name, payload, dedupe=dedupe, visit=visit, by=by), session)

    async def aask(
        self,
        id: str | Run,
        name: str | Signal[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        timeout: Duration | None = asking.TIMEOUT,
        dedupe: Any = None,
        by: str | None = None,
    ) -> Any:
        """`ask` for async callers. It holds no thread and no connection while it waits."""
        return await asking.aask(self.engine, id, name, payload, timeout, dedupe, by)

    async def apublish(
        self,
        name: str | Event[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        key: Any = None,
        dedupe: Any = None,
        session: Any = None,
    ) -> bool:
        """`publish` for async callers."""
        return await self._write(partial(self.publish, name, payload, key=key, dedupe=dedupe), session)

    # Reading.

    async def aget(self, id: str | Run[Result], *, session: Any = None) -> Run[Result]:
        """`get` for async callers."""
        return await self._read(partial(self.get, id), session)

    async def aruns(
        self,
        *,
        limit: int | None = 100,
        after: str | Run | None = None,
        session: Any = None,
        **filters: Unpack[Filters],
    ) -> list[Run]:
        """`runs` for async callers."""
        return await self._read(partial(self.runs, limit=limit, after=after, **filters), session)

    async def acount(
        self, group_by: Sequence[str] = (), *, session: Any = None, **filters: Unpack[Filters]
    ) -> list[dict[str, Any]]:
        """`count` for async callers."""
        return await self._read(partial(self.count, group_by, **filters), session)

    async def ahistory(
        self, id: str | Run, *, limit: int | None = None, after: int | None = None, session: Any = None
    ) -> list[HistoryEntry]:
        """`history` for async callers."""
        return await self._read(partial(self.history, id, limit=limit, after=after), session)

    async def aresult(self, id: str | Run[Result], timeout: Duration | None = None) -> Result:
        """`result` for async callers. It holds no thread and no connection while it waits."""
        result: Result = await reading.aresult(self.engine, id, timeout)
        return result

    def awatch(
        self, id: str | Run, after: str | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[RunUpdate]:
        """`watch` for async callers. It holds no thread and no connection while it waits.

        >>> async for update in flows.awatch(run.id):
        ...     print(update.kind, update.value)
        """
        return streams.awatch(self.engine, id, after, timeout)

    async def adump(self, limit: int = 1000) -> dict[str, Any]:
        """`dump` for async callers."""
        return await self.engine.integration.call_long(partial(self.dump, limit))

    # Operating.

    async def apause(
        self, id: str | Run[Result], reason: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """`pause` for async callers."""
        return await self._write(partial(self.pause, id, reason, by=by), session)

    async def aresume(
        self, id: str | Run[Result], step: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """`resume` for async callers."""
        return await self._write(partial(self.resume, id, step, by=by), session)

    async def askip(
        self, id: str | Run[Result], *, by: str | None = None, visit: int | None = None, session: Any = None
    ) -> Run[Result]:
        """`skip` for async callers."""
        return await self._write(partial(self.skip, id, by=by, visit=visit), session)

    async def acancel(
        self,
        id: str | Run[Result],
        reason: str | None = None,
        force: bool = False,
        *,
        by: str | None = None,
        session: Any = None,
    ) -> Run[Result]:
        """`cancel` for async callers."""
        return await self._write(partial(self.cancel, id, reason, force, by=by), session)

    async def arestart(
        self, id: str | Run[Result], step: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """`restart` for async callers."""
        return await self._write(partial(self.restart, id, step, by=by), session)

    async def awake(self, id: str | Run[Result], *, by: str | None = None, session: Any = None) -> Run[Result]:
        """`wake` for async callers."""
        return await self._write(partial(self.wake, id, by=by), session)

    async def apatch(
        self, id: str | Run[Result], changes: Mapping[str, Any], *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """`patch` for async callers."""
        return await self._write(partial(self.patch, id, changes, by=by), session)

    async def abulk(
        self,
        action: Literal["pause", "resume", "skip", "cancel", "restart", "wake"],
        *,
        dry_run: bool = False,
        rate: float | None = None,
        progress: Callable[[int, int], Any] | None = None,
        by: str | None = None,
        reason: str | None = None,
        force: bool = False,
        to_step: str | None = None,
        session: Any = None,
        **filters: Unpack[Filters],
    ) -> bulk_actions.BulkReport:
        """`bulk` for async callers. If the task is cancelled, it stops after the next run."""
        abandoned = threading.Event()

        def report(done: int, total: int) -> None:
            if abandoned.is_set():
                raise asyncio.CancelledError
            if progress:
                progress(done, total)

        call = partial(self.bulk, action, dry_run=dry_run, rate=rate, progress=report, by=by, reason=reason)
        try:
            return await self._write(partial(call, force=force, to_step=to_step, **filters), session, long=True)
        finally:
            abandoned.set()

    async def arepair(self, dry_run: bool = False, *, limit: int | None = None) -> RepairReport:
        """`repair` for async callers."""
        return await self.engine.integration.call_long(partial(self.repair, dry_run, limit=limit))

    async def aprune(self, older_than: Duration, *, dry_run: bool = False) -> int:
        """`prune` for async callers."""
        return await self.engine.integration.call_long(partial(self.prune, older_than, dry_run=dry_run))

    async def aerase(
        self,
        id: str | Run | None = None,
        *,
        hero: Any = None,
        key: Any = None,
        dry_run: bool = False,
        force: bool = False,
        session: Any = None,
    ) -> int:
        """`erase` for async callers."""
        call = partial(self.erase, id, hero=hero, key=key, dry_run=dry_run, force=force)
        return await self._write(call, session, hero, long=True)

    async def amigrate(self) -> None:
        """`migrate` for async callers."""
        await self.engine.integration.call_long(self.migrate)

    async def _write(self, call: Callable[..., T], session: Any, hero: Any = None, *, long: bool = False) -> T:
        """Make a call that joins its `session`, or else its hero's, or else that of the step that is calling."""
        integration = self.engine.integration
        if session is None and integration.session_of(hero) is None:
            session = implied_session(self.engine, None)
            if session is None and long:
                return await integration.call_long(call)
        return await integration.call_async(lambda blocking: call(session=blocking), session, hero)

    async def _read(self, call: Callable[..., T], session: Any) -> T:
        """Make a call that joins its `session`, or that of a step which has used it."""
        step = step_of(self.engine)
        if session is None and step is not None and step.transaction.used:
            session = implied_session(self.engine, None)
        return await self.engine.integration.call_async(lambda blocking: call(session=blocking), session)
