"""Ends the wait for an answer that will never come.

A stuck proxy acknowledges packets and passes nothing on, so keepalives do not notice it. A plain timeout would also
cut off a slow query. So when an answer is late, the watchdog asks the server, on a new connection, whether it is
working on the statement. If it is not, the watchdog ends the backend and shuts the socket down, and the driver
reports a lost connection.

Time is counted in ticks of the watchdog's thread, so that a process that was frozen does not blame the database.
"""

from __future__ import annotations

import contextlib
import logging
import selectors
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa

from orchestrator_stores.db import backends, drivers
from orchestrator_stores.db.backends import Backend, Identity
from orchestrator_stores.db.outages import NO_ANSWER

T = TypeVar("T")

log = logging.getLogger("orchestrator")

TICK_SECONDS = 0.5
_ASK_AFTER = 4
_ASK_AFTER_WITHOUT_COUNTERS = 12
_ASK_AGAIN_AFTER = 8
_GIVE_UP_AFTER = 20
_REST_AFTER = 20
# From Linux's `struct tcp_info`: milliseconds since data was last sent, bytes acknowledged, bytes received.
_TCP_INFO = struct.Struct("44xI72xQQ")


@dataclass(eq=False, slots=True)
class Link:
    """One open connection.

    One that `may_be_slow` is cut only on the server's word, never because the server cannot be asked. `name` is
    the application name of its transaction, by which its backend is found behind a pooler. `lost` is an error
    that the next call must raise.
    """

    descriptor: int
    identity: Identity | None = None
    may_be_slow: bool = False
    name: str | None = None
    lost: Exception | None = None


@dataclass(eq=False, slots=True)
class _Wait:
    """One call to the driver. `quiet` counts the ticks since the last sign of progress."""

    link: Link
    began: float
    quiet: int = 0
    ask_after: int = _ASK_AFTER
    transferred: int = 0
    was_cut: bool = False


class Watchdog:
    """Watches the connections of one engine. `connect` opens one more, outside the pool, to ask the server on."""

    def __init__(self, driver: str, where: str, connect: Callable[[], sa.PoolProxiedConnection]) -> None:
        self._driver, self._where, self._connect = driver, where, connect
        self.links: dict[int, Link] = {}  # by the `id` of the driver's connection
        self._waits: set[_Wait] = set()
        self._lock = threading.Lock()
        self._ticking = self._asking = False

    def watch(self, raw: Any, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Make a call that waits for an answer on the driver's connection `raw`."""
        link = self.links.get(id(raw))
        if link is None:
            return call(*arguments, **options)
        if link.lost:
            raise link.lost
        return self._watch_link(link, call, *arguments, **options)

    def _watch_link(self, link: Link, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        wait = _Wait(link, time.monotonic())
        try:
            self._waits.add(wait)
            if not self._ticking:
                self._start_ticking()
            return call(*arguments, **options)
        except Exception as error:
            if wait.was_cut:
                error.add_note(NO_ANSWER)
            raise
        finally:
            self._waits.discard(wait)

    def _start_ticking(self) -> None:
        with self._lock:
            if not self._ticking:
                self._ticking = _start_thread(self._keep_ticking)

    def _keep_ticking(self) -> None:
        while True:
            for _ in range(_REST_AFTER):
                time.sleep(TICK_SECONDS)
                self._tick()
            with self._lock:
                # In this order, so that a wait which begins now either is seen or starts a new thread.
                self._ticking = False
                if not self._waits:
                    return
                self._ticking = True

    def _tick(self) -> None:
        late = []
        for wait in self._waits.copy():
            if time.monotonic() - wait.began < TICK_SECONDS:
                continue
            wait.quiet += 1
            self._note_progress(wait)
            if wait.quiet >= _GIVE_UP_AFTER and not wait.link.may_be_slow:
                self._cut(wait)
            elif wait.quiet >= wait.ask_after:
                late.append(wait)
        if late and not self._asking:
            self._asking = True
            # In another thread, because the server may not answer that either.
            if not _start_thread(self._ask_about, late):
                self._asking = False

    def _note_progress(self, wait: _Wait) -> None:
        """Reset `quiet` if bytes are moving, or if it is this process that has yet to send or to read."""
        with contextlib.suppress(OSError), drivers.duplicate_socket(wait.link.descriptor) as link:
            since_sent, transferred = _traffic(link)
            unsent = since_sent > time.monotonic() - wait.began + TICK_SECONDS
            moved = wait.transferred not in (0, transferred)
            wait.transferred = transferred
            if not transferred:
                wait.ask_after = _ASK_AFTER_WITHOUT_COUNTERS
            if unsent or moved or _has_unread_data(link):
                wait.quiet = 0

    def _ask_about(self, late: list[_Wait]) -> None:
        began = time.monotonic()
        try:
            with contextlib.closing(self._connect()) as connection:
                # A server that has only now come back may not have got round to the statements that waited for it.
                if time.monotonic() - began > 2 * TICK_SECONDS:
                    time.sleep(2 * TICK_SECONDS)
                raw = connection.dbapi_connection
                self._watch_link(Link(drivers.descriptor_of(raw, self._driver)), self._judge, raw, late)
        except Exception as error:
            log.debug("Could not ask the database at %s about a late answer: %s", self._where, error)
            time.sleep(_ASK_AFTER * TICK_SECONDS)
        finally:
            self._asking = False

    def _judge(self, raw: Any, late: list[_Wait]) -> None:
        found = backends.others(raw, self._driver)
        abandoned = []
        for wait in late:
            backend = _backend_of(wait.link, found)
            if _may_be_working(wait.link, backend, found):
                wait.quiet, wait.ask_after = 0, max(wait.ask_after, _ASK_AGAIN_AFTER)
            elif backend is None or backend.seconds > TICK_SECONDS:  # or its answer may be on the way
                self._note_progress(wait)
                if wait.quiet >= wait.ask_after and self._cut(wait) and backend is not None:
                    abandoned.append(backend)
        for backend in abandoned:
            with contextlib.suppress(Exception):  # it may have ended by itself
                backends.end(raw, self._driver, backend)
        raw.rollback()

    def _cut(self, wait: _Wait) -> bool:
        """Shut the socket down, unless the wait has ended. True if it did."""
        with contextlib.suppress(OSError), drivers.duplicate_socket(wait.link.descriptor) as link:
            # Tested after duplicating: once the wait has ended, the descriptor may be another socket's.
            if wait in self._waits and not wait.was_cut:
                wait.was_cut = True
                log.warning("A connection to the database at %s has stopped answering, and is closed", self._where)
                link.shutdown(socket.SHUT_RDWR)
                return True
        return False


def _backend_of(link: Link, found: list[Backend]) -> Backend | None:
    identity = link.identity
    for backend in found:
        if identity and not identity.pooled:
            if (backend.id, backend.origin) == (identity.id, identity.origin):
                return backend
        elif link.name and backend.name == link.name:
            return backend
    return None


def _may_be_working(link: Link, backend: Backend | None, found: list[Backend]) -> bool:
    if backend is not None:
        return backend.working
    if link.identity and link.identity.pooled:
        # Any slow statement may be this connection's.
        return any(other.working and other.seconds > TICK_SECONDS for other in found)
    return False


def _traffic(link: Any) -> tuple[float, int]:
    """Seconds since the socket last sent, and the bytes that it has moved. Zeros where the system does not say."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            since_sent, acknowledged, received = _TCP_INFO.unpack(info)
            return since_sent / 1000, acknowledged + received
    return 0.0, 0


def _has_unread_data(link: Any) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(link, selectors.EVENT_READ)
        return bool(selector.select(0))


def _start_thread(target: Callable[..., None], *arguments: Any) -> bool:
    try:
        threading.Thread(target=target, args=arguments, name="orchestrator-watchdog", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting, or has too many threads
        return False
    return True
