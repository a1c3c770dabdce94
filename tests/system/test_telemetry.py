"""Metrics, traces and logs of one real prefork worker, whose children are replaced every few tasks."""

import json
import socket
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest

from orchestrator.errors import RunPaused
from tests import rig
from tests.contrib.scrapes import Scrape
from tests.system import telemetry_app as shop_app

IBAN = "DE02120300000000202051"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    spans, port = tmp_path_factory.mktemp("telemetry") / "spans", rig.free_port()
    env = {"SPANS": spans, "ORCHESTRATOR_METRICS_PORT": port}

    def scrape():
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
            return Scrape(response.read())

    with (
        rig.redis_broker() as broker,
        rig.postgres_database() as url,
        rig.Setup("tests.system.telemetry_app", broker, url, env=env) as setup,
    ):
        flows, tracer = shop_app.build(broker.url, url, spans)
        flows.migrate()
        worker = setup.start_worker(args=["--max-tasks-per-child", "10"], wait=False)
        # At the first moment, as a waiting Prometheus does: no child may inherit a scrape's locks.
        rig.eventually(scrape, ignoring=OSError, interval=0.002)
        yield SimpleNamespace(
            flows=flows, tracer=tracer, setup=setup, worker=worker, scrape=scrape, spans=spans, port=port
        )
        flows.engine.database.close()


def test_counts_are_exact_across_children_that_come_and_go(shop):
    before, children = shop.scrape(), set(shop.worker.children())
    for run in [shop.flows.start("Order", state={}) for _ in range(12)]:
        shop.flows.result(run.id, timeout=120)

    def grown():
        now = shop.scrape()
        series = [
            ("runs_ended_total", {"flow": "Order", "status": "finished"}),
            ("runs_started_total", {"flow": "Parcel"}),
            ("step_attempts_total", {"flow": "Parcel", "outcome": "done"}),
            ("step_duration_seconds_count", {"flow": "Order"}),
        ]
        return [(now(name, **labels) or 0) - (before(name, **labels) or 0) for name, labels in series]

    rig.eventually(grown, until=lambda counts: counts == [12, 24, 24, 24])
    assert set(shop.worker.children()) != children
    assert (shop.scrape()("workers"), shop.scrape()("unclassified_errors_total")) == (1, 0)


def test_a_killed_child_is_one_recovery(shop):
    shop.flows.result(shop.flows.start("Fatal", state={}).id, timeout=120)
    rig.eventually(lambda: shop.scrape()("recoveries_total", flow="Fatal", cause="crashed"), until=lambda n: n == 1)


def test_one_trace_spans_the_caller_and_the_workers_processes(shop):
    with shop.tracer.start_as_current_span("request") as request:
        run = shop.flows.start("Order", state={})
    shop.flows.result(run.id, timeout=120)

    def names():
        spans = map(json.loads, shop.spans.read_text().split("\n")[:-1])
        return sorted(s["name"] for s in spans if int(s["context"]["trace_id"], 16) == request.context.trace_id)

    expected = ["request", "start Order", "Order.split", "Order.ship", *["start Parcel", "Parcel.pack", "weigh"] * 2]
    rig.eventually(names, until=lambda found: found == sorted(expected))


def test_the_workers_log_names_the_run_and_holds_no_redacted_value(shop):
    run = shop.flows.start("Payout", state={"iban": IBAN})
    with pytest.raises(RunPaused):
        shop.flows.result(run.id, timeout=120)
    shop.worker.wait_for_log(f"ERROR <Payout pay {run.id}> Task Payout.pay[")
    log = shop.worker.logs()
    assert f"<Payout pay {run.id}> printing" in log
    assert "no account [redacted]" in log
    assert IBAN not in log


def test_a_worker_whose_port_is_taken_says_so_works_and_stops_cleanly(shop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"ORCHESTRATOR_METRICS_PORT": taken.getsockname()[1]}
        second = shop.setup.start_worker(queues=["second"], concurrency=1, env=env)
        second.wait_for_log("runs without metrics")
        shop.flows.result(shop.flows.start("Parcel", state={}, queue="second").id, timeout=120)
    assert second.stop() == 0
    assert "Traceback" not in second.logs()
