"""OpenTelemetry spans. Needs the `tracing` extra; docs/how-to/telemetry.md describes them.

A run keeps its place in the trace in its own row, so the trace survives whatever becomes of its messages.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from orchestrator.runtime.observers import Observer, step_name
from orchestrator_stores.errors import ConfigurationError
from orchestrator_stores.records import Entry, RunRow, Transition

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Tracing needs opentelemetry-api. Install the `tracing` extra.") from error

if TYPE_CHECKING:
    from orchestrator.facade import Orchestrator

__all__ = ["instrument"]

# Not the global propagator, which would also write the caller's baggage into the database.
_W3C = TraceContextTextMapPropagator()
_attempt: ContextVar[tuple[RunRow, trace.Span] | None] = ContextVar("orchestrator_attempt_span", default=None)


def instrument(flows: Orchestrator, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Trace each run of `flows`, by default with the global provider, which may be set later.

    >>> instrument(flows)
    """
    if any(isinstance(observer, _Tracing) for observer in flows.engine.observers):
        raise ConfigurationError("This Orchestrator is already traced. Call instrument() once, where it is made.")
    flows.engine.observers.append(_Tracing(trace.get_tracer("orchestrator", tracer_provider=tracer_provider)))


class _Tracing(Observer):
    """Spans hold names from the code and the types of errors: no state, key, payload or error message."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def starting(self, run: RunRow) -> None:
        span = self._tracer.start_span(f"start {run.flow}", kind=trace.SpanKind.PRODUCER, attributes=_about(run))
        run.options.trace = _carrier(span)
        span.end()

    @contextmanager
    def attempt(self, run: RunRow) -> Iterator[None]:
        span = self._in_trace(run, run.label or run.flow, trace.SpanKind.CONSUMER)
        span.set_attributes({"orchestrator.visit": run.visit, "orchestrator.attempt": run.attempt})
        token = _attempt.set((run, span))
        try:
            with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
                yield
        finally:
            _attempt.reset(token)

    def checkpointing(self, transition: Transition) -> None:
        """A run that was started where there is no tracing begins its trace at its first attempt."""
        span = _own_span(transition)
        if span and transition.run.options.trace is None:
            transition.run.options.trace = _carrier(span)

    def committed(self, transition: Transition) -> None:
        own = _own_span(transition)
        for entry in transition.history:
            if own and entry.kind == "attempt":
                _describe(own, entry)
            elif transition.run.options.trace:
                span = self._in_trace(transition.before, f"{entry.kind} {entry.outcome}", trace.SpanKind.INTERNAL)
                _describe(span, entry)
                span.set_attribute("orchestrator.status", transition.run.status.value)
                span.end()
        if own:
            own.set_attribute("orchestrator.status", transition.run.status.value)

    def _in_trace(self, run: RunRow, name: str, kind: trace.SpanKind) -> trace.Span:
        """A span in the run's trace, linked to what this thread is doing: a request, or Celery's own task span."""
        here = trace.get_current_span().get_span_context()
        return self._tracer.start_span(
            name,
            _W3C.extract(run.options.trace or {}, Context()),
            kind,
            {**_about(run), "orchestrator.step": step_name(run)},
            [trace.Link(here)] if here.is_valid else None,
        )


def _own_span(transition: Transition) -> trace.Span | None:
    """An attempt also commits for other runs, and for its own next position, as it delivers their inbox messages."""
    current = _attempt.get()
    if current is None:
        return None
    (run, span), before = current, transition.before
    ends_it = (before.id, before.fence) == (run.id, run.fence) and transition.run.fence != run.fence
    return span if ends_it else None


def _about(run: RunRow) -> dict[str, str]:
    return {"orchestrator.run_id": run.id, "orchestrator.flow": run.flow}


def _carrier(span: trace.Span) -> dict[str, str] | None:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, trace.set_span_in_context(span))
    return carrier or None


def _describe(span: trace.Span, entry: Entry) -> None:
    span.set_attribute("orchestrator.outcome", entry.outcome)
    if entry.hook:
        span.set_attribute("orchestrator.hook", entry.hook)
    if entry.kind == "signal" and entry.detail:
        span.set_attribute("orchestrator.signal", entry.detail)
    if entry.error_type:
        span.set_attribute("error.type", entry.error_type)
        span.set_status(trace.StatusCode.ERROR, entry.error_type)
