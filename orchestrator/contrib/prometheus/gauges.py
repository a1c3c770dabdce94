"""The metrics that describe the database. Every process reports the same ones."""

from __future__ import annotations

from collections import Counter
from datetime import timedelta

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.runtime.engine import Engine, log
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.errors import OrchestratorError
from orchestrator_stores.reports import gauges
from orchestrator_tasks.forks import between_forks

_FAMILIES = {
    "database_up": ("1 if this scrape could read the database.", []),
    "runs": ("Runs that have not ended.", ["flow", "status"]),
    "oldest_due_run_age_seconds": ("How long the most overdue run has waited for a worker.", ["queue"]),
    "oldest_attempt_age_seconds": ("How long the oldest running attempt has run.", ["flow"]),
    "workers": ("Workers with a live lease.", []),
}


def _families() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"orchestrator_{name}", text, labels=labels)
        for name, (text, labels) in _FAMILIES.items()
    }


class Gauges(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def describe(self) -> list[Metric]:
        """Without this, a registry would query the database while the application is being imported."""
        return list(_families().values())

    def collect(self) -> list[Metric]:
        families, up = _families(), 1
        try:
            with between_forks():
                self._read(families)
        except OrchestratorError as error:
            # The counters matter most during an outage, so the scrape goes on.
            log.warning("The gauges are missing from a scrape. %s", error)
            up = 0
        families["database_up"].add_metric([], up)
        return list(families.values())

    def _read(self, families: dict[str, GaugeMetricFamily]) -> None:
        engine = self._engine
        now = engine.database.now()
        with engine.database.connect() as connection:
            groups = gauges.live_groups(connection)
            workers = gauges.count_workers(connection, now - timedelta(seconds=engine.settings.lease))
        sizes: Counter[tuple[str, str]] = Counter()
        flows = sorted({*engine.registry.flows, *(group.flow for group in groups)})
        due = dict.fromkeys(sorted({engine.default_queue, *(group.queue for group in groups)}), now)
        claimed = dict.fromkeys(flows, now)
        for group in groups:
            sizes[group.flow, group.status] += group.size
            if group.status == Status.RUNNING:
                claimed[group.flow] = min(claimed[group.flow], group.claimed_at or now)
            else:
                due[group.queue] = min(due[group.queue], group.due_at or now)
        for flow in flows:
            families["oldest_attempt_age_seconds"].add_metric([flow], (now - claimed[flow]).total_seconds())
            for status in LIVE:
                families["runs"].add_metric([flow, status.value], sizes[flow, status])
        for queue, since in due.items():
            families["oldest_due_run_age_seconds"].add_metric([queue], (now - since).total_seconds())
        families["workers"].add_metric([], workers)
