"""Prometheus metrics. Needs the `metrics` extra; docs/how-to/telemetry.md lists them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from orchestrator_stores.errors import ConfigurationError

try:
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4 as CONTENT_TYPE
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Metrics need prometheus-client. Install the `metrics` extra.") from error

from orchestrator.contrib.prometheus.counters import Counters
from orchestrator.contrib.prometheus.endpoint import Endpoint
from orchestrator.contrib.prometheus.gauges import Gauges

if TYPE_CHECKING:
    from orchestrator.facade import Orchestrator

__all__ = ["CONTENT_TYPE", "count", "exposition", "instrument"]


def instrument(
    flows: Orchestrator,
    port: int | None = None,
    host: str | None = None,
    *,
    gauges: bool = True,
    registry: CollectorRegistry | None = None,
) -> None:
    """Count what `flows` does, and have each of its workers serve the metrics on `port`.

    ORCHESTRATOR_METRICS_PORT and ORCHESTRATOR_METRICS_HOST win over `port` and `host`, which is 127.0.0.1 by default.
    With `gauges` off a scrape reads nothing from the database. `registry` is one that the application serves itself.

    >>> instrument(flows, port=9808)
    """
    given = os.environ.get("ORCHESTRATOR_METRICS_PORT", "").strip() or port
    if given is not None and not (str(given).isdecimal() and 0 < int(given) < 65536):
        raise ConfigurationError(
            f"The metrics port (port=, or ORCHESTRATOR_METRICS_PORT) must be a number from 1 to 65535, not {given!r}."
        )
    counters = count(flows)
    if counters.instrumented:
        raise ConfigurationError("This Orchestrator already has metrics. Call instrument() once, where it is made.")
    counters.instrumented = True
    own = _registry(flows, gauges, CollectorRegistry())
    if registry is not None:
        _registry(flows, gauges, registry)
    host = os.environ.get("ORCHESTRATOR_METRICS_HOST", "").strip() or host or "127.0.0.1"
    Endpoint(flows.app, counters, own, host, None if given is None else int(given)).follow_workers()


def exposition(flows: Orchestrator) -> bytes:
    """The database's gauges and this process's counters, as the body of a response of type `CONTENT_TYPE`.

    Without `instrument` or `count`, counting begins at the first call.

    >>> Response(exposition(flows), media_type=CONTENT_TYPE)
    """
    return generate_latest(_registry(flows, True, CollectorRegistry()))


def _registry(flows: Orchestrator, gauges: bool, registry: CollectorRegistry) -> CollectorRegistry:
    registry.register(count(flows))
    if gauges:
        registry.register(Gauges(flows.engine))
    return registry


def count(flows: Orchestrator) -> Counters:
    """Begin to count what `flows` does in this process, unless that has begun."""
    observers = flows.engine.observers
    if not any(isinstance(observer, Counters) for observer in observers):
        observers.append(Counters(flows.engine))
    return next(observer for observer in observers if isinstance(observer, Counters))
