"""Every use of what Django and asgiref do not make public. A worker calls `missing` when it starts.

A model's `_meta`, `_state` and `_base_manager` are documented, despite their names.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import transaction


def missing(wrapper: Any) -> list[str]:
    """The names of the private attributes that the installed Django or asgiref lacks."""
    needed = {
        "django.db.connection": (
            wrapper,
            ["atomic_blocks", "run_on_commit", "closed_in_transaction", "execute_wrappers"],
        ),
        "django.db.transaction.Atomic": (transaction.atomic(wrapper.alias), ["_from_testcase"]),
        "asgiref.sync.SyncToAsync": (SyncToAsync, ["threadlocal"]),
    }
    return [f"{path}.{name}" for path, (owner, names) in needed.items() for name in names if not hasattr(owner, name)]


def is_testing() -> bool:
    """Whether Django's test environment is set up."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def open_blocks(wrapper: Any) -> list[Any]:
    """The `atomic()` blocks that are open, outermost first."""
    return list(wrapper.atomic_blocks)


def in_own_atomic(wrapper: Any) -> bool:
    """Whether an `atomic()` block is open, other than those that a test case wraps around a test."""
    return any(not block._from_testcase for block in wrapper.atomic_blocks)


def commit_callbacks(wrapper: Any) -> list[Callable[[], Any]]:
    """What `on_commit` has been given in this transaction."""
    return [callback for _, callback, _ in wrapper.run_on_commit]


def take_commit_callbacks(wrapper: Any, first: int) -> list[Callable[[], Any]]:
    """Remove and return the `commit_callbacks` from this position on."""
    callbacks = commit_callbacks(wrapper)[first:]
    del wrapper.run_on_commit[first:]
    return callbacks


def closed_in_transaction(wrapper: Any) -> bool:
    return bool(wrapper.closed_in_transaction)


@contextlib.contextmanager
def beginning_immediately(wrapper: Any) -> Iterator[None]:
    """Make a connected SQLite wrapper take the write lock when a transaction begins.

    SQLite refuses a write that follows a read if anyone else, such as a heartbeat, has written in between.
    """
    if wrapper.vendor != "sqlite":
        yield
        return
    mode, wrapper.transaction_mode = wrapper.transaction_mode, "IMMEDIATE"
    try:
        yield
    finally:
        wrapper.transaction_mode = mode


@contextlib.contextmanager
def checking_statements(wrapper: Any, check: Callable[..., Any]) -> Iterator[None]:
    """Like `execute_wrapper`, which would end by removing a wrapper that the block has added and not its own."""
    wrapper.execute_wrappers.append(check)
    try:
        yield
    finally:
        wrapper.execute_wrappers.remove(check)


@contextlib.contextmanager
def forgetting_loop() -> Iterator[None]:
    """A thread that has served `sync_to_async` would run every later `async_to_sync` on that call's loop."""
    before = getattr(SyncToAsync.threadlocal, "main_event_loop", None)
    try:
        yield
    finally:
        SyncToAsync.threadlocal.main_event_loop = before
