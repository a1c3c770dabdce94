import re
from datetime import timedelta

import pytest
import sqlalchemy as sa
from celery import Celery
from prometheus_client import CollectorRegistry, generate_latest
from ruamel.yaml import YAML

from orchestrator import Flow, Orchestrator, Retry, step
from orchestrator.contrib import prometheus
from orchestrator.testing import Harness
from orchestrator_stores.errors import ConfigurationError
from orchestrator_stores.reports import gauges
from tests import rig
from tests.contrib.scrapes import Scrape


class Job(Flow):
    outcome: str = "finish"

    @step(retry=Retry(max_retries=1, delay=0))
    def work(self, ctx):
        if self.outcome == "raise":
            raise ValueError("customer 42")
        if self.outcome == "fail":
            return ctx.fail("customer 42")

    @work.compensate
    def undo(self, ctx):
        pass


class Approval(Flow):
    @step(wait_for="ok", deadline=timedelta(days=1))
    def review(self, ctx):
        pass


def instrumented(flows):
    flows.register(Job)
    flows.register(Approval)
    prometheus.instrument(flows)
    return lambda: Scrape(prometheus.exposition(flows))


def app_on(database, broker="memory://"):
    return Orchestrator(Celery(broker=broker, set_as_current=False), database)


@pytest.fixture
def scrape(flows, h):
    return instrumented(flows)


def test_starts_attempts_and_endings_are_counted_by_outcome(flows, h, scrape):
    flows.start_many([Job(), Job(), Job(outcome="raise"), Job(outcome="fail")])
    h.drain()
    seen = scrape()
    assert seen("runs_started_total", flow="Job") == 4
    assert [seen("runs_ended_total", status=status) for status in ("finished", "failed", "cancelled")] == [2, 1, 0]
    attempts = {(s.labels["hook"], s.labels["outcome"]): s.value for s in seen.samples if "outcome" in s.labels}
    assert attempts == {("", "done"): 2, ("", "error"): 2, ("", "failed"): 1, ("compensate", "done"): 1}
    assert "customer" not in seen.text


def test_a_duration_is_the_attempts_own_without_its_time_in_the_queue(flows, h, scrape):
    @flows.register
    class Slow(Flow):
        @step
        def work(self, ctx):
            h.jump(7)

    flows.start(Slow())
    h.jump(100)
    h.drain()
    seen = scrape()
    assert seen("step_duration_seconds_sum", flow="Slow", step="work") == 7
    assert [seen("step_duration_seconds_bucket", le=le) for le in ("5.0", "10.0")] == [0, 1]


def test_gauges_describe_the_live_runs(flows, database_url):
    scrape = instrumented(flows)
    with Harness(flows, database_url) as h:
        flows.start_many([Job(), Job(outcome="raise"), Approval(), Approval()])
        h.drain()
        flows.pause(flows.start(Job(), queue="held").id)
        h.crash_next_step()
        flows.start(Job())
        h.drain()
        h.jump(4)
        flows.start(Job(), queue="mail")
        flows.start(Job(), queue="later", delay=3600)
        h.jump(6)
        seen = scrape()
    runs = {(s.labels["flow"], s.labels["status"]): s.value for s in seen.samples if s.name == "orchestrator_runs"}
    assert {key: size for key, size in runs.items() if size} == {
        ("Job", "paused"): 2,
        ("Job", "running"): 1,
        ("Job", "ready"): 2,
        ("Approval", "waiting"): 2,
    }
    assert runs["Approval", "paused"] == 0
    ages = [seen("oldest_due_run_age_seconds", queue=queue) for queue in ("mail", "held", "later", "celery")]
    assert ages == [6, 0, 0, 0]
    assert seen("oldest_attempt_age_seconds", flow="Job") == 10
    assert (seen("database_up"), seen("workers")) == (1, 1)


def test_recoveries_are_counted_by_cause_and_a_timer_is_none(flows, h, scrape):
    flows.start(Job(), delay=3600)
    h.advance(4000)
    assert scrape()("recoveries_total") == 0
    flows.start(Job())
    h.lose_messages()
    h.advance(60)
    h.crash_next_step()
    flows.start(Job())
    h.advance(60)
    seen = scrape()
    assert [seen("recoveries_total", cause=cause) for cause in ("resent", "crashed", "timeout")] == [1, 1, 0]
    assert seen("step_duration_seconds_count") == 3


def test_a_start_with_the_broker_down_counts_as_a_failed_publish(sqlite_url, redis_server):
    flows = app_on(sqlite_url, redis_server.url)
    scrape = instrumented(flows)
    redis_server.kill()
    flows.start(Job())
    rig.eventually(lambda: scrape()("publish_failures_total"), until=lambda count: count == 1)


def test_a_damaged_row_is_an_unclassified_error(flows, h, scrape):
    flows.start(Approval())
    h.drain()
    with flows.engine.database.connect() as connection:
        connection.execute(sa.text("UPDATE orchestrator_runs SET phase = 'damaged'"))
        insert = "INSERT INTO orchestrator_inbox (run_id, kind, state, created_at, pending_since) "
        connection.execute(sa.text(insert + "SELECT id, 'turn', 'new', created_at, created_at FROM orchestrator_runs"))
    h.drain()
    assert scrape()("unclassified_errors_total") == 1


def test_a_scrape_without_the_database_still_has_the_counters(tmp_path):
    flows = app_on(f"sqlite:///{tmp_path}/no/such/folder.db")
    seen = instrumented(flows)()
    assert (seen("database_up"), seen("runs"), seen("publish_failures_total")) == (0, None, 0)


def test_the_gauges_query_reads_no_ended_run(flows, postgres_url):
    flows.register(Job)
    with Harness(flows, postgres_url) as h:
        flows.start(Job())
        h.drain()
        flows.start(Job())
        with flows.engine.database.connect() as connection:
            copies = """
                INSERT INTO orchestrator_runs
                SELECT (jsonb_populate_record(run, jsonb_build_object('id', n))).*
                FROM orchestrator_runs run, generate_series(1, 500) n WHERE status = 'finished'"""
            connection.execute(sa.text(copies))
            connection.execute(sa.text("ANALYZE orchestrator_runs"))
            query = gauges.LIVE_GROUPS.compile(connection)
            plan = "\n".join(connection.exec_driver_sql(f"EXPLAIN ANALYZE {query}").scalars())
    assert "Index" in plan
    assert "Seq Scan" not in plan
    assert "Rows Removed" not in plan


def test_an_application_can_serve_the_metrics_from_its_own_registry(flows, h):
    registry = CollectorRegistry()
    flows.register(Job)
    prometheus.instrument(flows, gauges=False, registry=registry)
    flows.start(Job())
    seen = Scrape(generate_latest(registry))
    assert (seen("runs_started_total"), seen("runs")) == (1, None)


def test_instrumenting_twice_is_refused(flows, scrape):
    with pytest.raises(ConfigurationError, match="once"):
        prometheus.instrument(flows)


@pytest.mark.parametrize("port", ["metrics", "0", "70000", "-1"])
def test_a_bad_port_is_refused_by_name(flows, monkeypatch, port):
    monkeypatch.setenv("ORCHESTRATOR_METRICS_PORT", port)
    with pytest.raises(ConfigurationError, match="ORCHESTRATOR_METRICS_PORT"):
        prometheus.instrument(flows)


@pytest.fixture
def busy(flows, h, scrape):
    """A scrape that has every metric."""

    @flows.register
    class Late(Flow):
        @step(timeout=1)
        def work(self, ctx):
            h.jump(2)

    flows.start_many([Job(), Job(outcome="raise"), Late()])
    h.drain()
    return scrape()


def test_the_example_alerts_use_only_series_and_labels_that_exist(busy):
    [group] = YAML(typ="safe").load(rig.ROOT / "examples/alerts.yml")["groups"]
    assert len(group["rules"]) > 5
    for rule in group["rules"]:
        selectors = re.findall(r"orchestrator_(\w+)(?:\{(.*?)\})?", rule["expr"])
        assert selectors, rule
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"]))))
        for name, matchers in selectors:
            series = [sample for sample in busy.samples if sample.name == f"orchestrator_{name}"]
            assert series, name
            assert grouped <= {*series[0].labels, "instance"}, rule
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert all(busy(name, **{label: value}) is not None for value in values.split("|")), rule
        assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= (grouped or {"instance"}), rule


def test_the_manual_lists_every_metric_and_no_other(busy):
    page = (rig.ROOT / "docs/how-to/telemetry.md").read_text()
    assert set(re.findall(r"^\| `(orchestrator_\w+)`", page, re.M)) == set(re.findall(r"# TYPE (\w+)", busy.text))
