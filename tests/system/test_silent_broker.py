"""A broker that stops answering on open connections, and a broker URL with several hosts."""

import json
import time

import pytest

from orchestrator.runtime import stalls
from tests import rig
from tests.system import shop
from tests.system.deployment import DEFAULTS, FULL, QUICK

WITH_EVENTS = {"worker_send_task_events": True}
CONFIRMED = {"broker_transport_options": {"confirm_publish": True}}


def proxied(request, make_site, postgres_url, broker, **options):
    proxy = rig.Proxy(request.getfixturevalue(broker).url).__enter__()
    request.addfinalizer(proxy.teardown)
    return proxy, make_site(proxy, postgres_url, **options)


def assert_goes_through_the_broker(site):
    """A worker also finds runs in the database, which is slow. Only the broker brings a step before it is overdue."""

    def steps_come_in_time():
        run = site.start(shop.Order())
        site.assert_completes_once(run)
        waits = [later.at - earlier.at for earlier, later in zip(site.notes(run), site.notes(run)[1:], strict=False)]
        return max(waits) < site.flows.engine.settings.resend_after

    rig.eventually(steps_come_in_time)


@pytest.mark.parametrize("broker", ["redis_server", "rabbitmq_server"] if FULL else ["redis_server"])
def test_a_worker_says_that_its_broker_is_silent_and_goes_on_when_it_answers(request, make_site, postgres_url, broker):
    proxy, site = proxied(request, make_site, postgres_url, broker, settings={**QUICK, "resend_after": 2})
    worker = site.start_worker(concurrency=1)
    site.assert_completes_once(site.start(shop.Order()))

    proxy.silence(new=True)
    rig.eventually(lambda: not any(row.report.connected for row in stalls.live_workers(site.flows.engine)))
    run = site.start(shop.Order())
    rig.eventually(lambda: "cannot reach the broker" in (site.flows.get(run).reason or ""), interval=0.2)
    assert any("cannot reach the broker" in finding.why for finding in site.flows.repair(dry_run=True).unfixable)
    proxy.restore()

    site.assert_completes_once(run)
    assert_goes_through_the_broker(site)
    assert site.app.control.ping([worker.hostname()], timeout=10)
    assert worker.stop() == 0


@pytest.mark.full_size
@pytest.mark.skipif(not FULL, reason="each case waits out the default timeouts")
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
@pytest.mark.parametrize(
    ("broker", "conf"), [("redis_server", {}), ("rabbitmq_server", CONFIRMED)], ids=["redis", "amqp"]
)
def test_a_lone_worker_leaves_a_stuck_proxys_connections_within_30_seconds(
    request, make_site, postgres_url, broker, conf, pool
):
    proxy, site = proxied(request, make_site, postgres_url, broker, settings=DEFAULTS, conf=conf | WITH_EVENTS)
    worker = site.start_worker(pool=pool, alone=False)
    site.assert_completes_once(site.start(shop.Order()))

    proxy.silence()
    silenced = time.time()
    run = site.start(shop.Order())

    took = site.wait_for_step(run, "reserve").at - silenced
    print(f"{broker}, {pool}: going again after {took:.1f} s")
    assert took < 30
    site.assert_completes_once(run)
    worker.wait_for_log("Connected to", count=2)
    assert_goes_through_the_broker(site)
    assert worker.stop() == 0


def test_publishing_fails_over_to_the_next_url_and_back(sqlite_url):
    with rig.RedisServer() as first, rig.RedisServer() as second:
        flows = shop.build(f"{first.url};{second.url}", sqlite_url, {}, DEFAULTS)

        def start_and_see_it_reach(broker):
            run = flows.start(shop.Hold())
            (message,) = rig.eventually(lambda: broker.client.lrange("celery", 0, -1))
            assert json.loads(message)["headers"]["root_id"] == run.id

        first.kill()
        start_and_see_it_reach(second)
        first.start()
        second.kill()
        start_and_see_it_reach(first)
        flows.engine.environment.sender.close()


@pytest.mark.parametrize("broker", ["redis_server", "rabbitmq_server"])
def test_a_run_needs_no_resending_when_the_first_url_is_dead(request, make_site, postgres_url, broker):
    live = request.getfixturevalue(broker)
    dead = live.url.replace(str(live.port), str(rig.free_port()))
    site = make_site(live, postgres_url, settings={"resend_after": 3600}, broker_url=f"{dead};{live.url}")
    site.start_worker(concurrency=1)

    site.assert_completes_once(site.start(shop.Order()))
