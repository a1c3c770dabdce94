"""Gives log records the `run_id`, `flow` and `step` of the attempt that made them, and masks redacted values."""

from __future__ import annotations

import functools
import logging
import threading
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from orchestrator import redaction
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.runtime.observers import Observer, step_name
from orchestrator_stores.records import RunRow

_NO_RUN = {"run_id": "-", "flow": "-", "step": "-"}
_TASK_OUTCOMES = "celery.app.trace"
_OF_EVERY_RECORD = frozenset(vars(logging.makeLogRecord({})))


@dataclass(slots=True)
class _Scope:
    fields: dict[str, str]
    task_id: str | None
    secrets: Secrets | None = None


_current: ContextVar[_Scope | None] = ContextVar("orchestrator_log_scope", default=None)
_latest = threading.local()  # not a context variable: a message runs in a context that ends before Celery logs


def fields(run: RunRow) -> dict[str, str]:
    """The `extra` of a record about a run, made outside its attempts."""
    return {"run_id": run.id, "flow": run.flow, "step": step_name(run)}


def hide(secrets: Secrets) -> None:
    """Mask the rest of this attempt's records. `secrets` is asked at each, since a step changes its state."""
    if scope := _current.get():
        scope.secrets = secrets


class Logs(Observer):
    def __init__(self) -> None:
        _wrap_record_making()

    @contextmanager
    def attempt(self, run: RunRow) -> Iterator[None]:
        scope = _Scope(fields(run), run.celery_task_id)
        _latest.scope = scope
        token = _current.set(scope)
        try:
            yield
        finally:
            _current.reset(token)


@functools.cache
def _wrap_record_making() -> None:
    """Not a record factory: that never sees `extra`, and would make an application's `extra={"step": 1}` raise."""
    make = logging.Logger.makeRecord

    @functools.wraps(make)
    def make_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        scope = _current.get() or _just_ended(record)
        if scope and scope.secrets:
            try:
                _mask(record, scope.secrets.names, scope.secrets.texts())
            except Exception as error:
                _withhold(record, error)
        for name, value in (scope.fields if scope else _NO_RUN).items():
            vars(record).setdefault(name, value)
        return record

    logging.Logger.makeRecord = make_record  # type: ignore[method-assign]


def _just_ended(record: logging.LogRecord) -> _Scope | None:
    """Celery logs how a task ended once its attempt is over."""
    scope: _Scope | None = getattr(_latest, "scope", None)
    if scope is None or record.name != _TASK_OUTCOMES or not isinstance(record.args, Mapping):
        return None
    return scope if record.args.get("id") == scope.task_id else None


def _mask(record: logging.LogRecord, names: Collection[str], hidden: Collection[str]) -> None:
    def quotes(text: str) -> bool:
        return redaction.scrub(text, hidden) != text

    def clean(value: Any) -> Any:
        """A value that holds no secret stays as it is, and a dict stays a dict: handlers count on their types."""
        if type(value) is dict:
            return {clean(key): redaction.MASK if key in names else clean(item) for key, item in value.items()}
        shown = str(value)
        return redaction.scrub(shown, hidden) if quotes(shown) or quotes(repr(value)) else value

    if record.args:
        message = record.getMessage()
        if clean(message) is not message or quotes(repr(record.args)):
            record.msg, record.args = clean(message), ()
    else:
        record.msg = clean(record.msg)
    if record.exc_info and record.exc_info[1] is not None:
        trace = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
        if clean(trace) is not trace:
            record.exc_info, record.exc_text = None, clean(trace)
    vars(record).update(clean({name: vars(record)[name] for name in vars(record).keys() - _OF_EVERY_RECORD}))


def _withhold(record: logging.LogRecord, error: Exception) -> None:
    """Logging reports a record that it cannot format by printing its arguments."""
    record.msg = f"(Withheld: this record could not be searched for redacted values, for a {type(error).__name__}.)"
    record.args, record.exc_info = (), None
    vars(record).update(dict.fromkeys(vars(record).keys() - _OF_EVERY_RECORD, redaction.MASK))
