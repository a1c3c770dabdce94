import time

import celery
import pytest

from tests import rig
from tests.system import shop
from tests.system.deployment import DEFAULTS


def test_a_worker_outlives_a_restart_of_redis_while_it_runs_a_step_and_holds_a_countdown(site, redis_server):
    worker = site.start_worker()
    running, sleeping = site.start(shop.Order(gate="go")), site.start(shop.Later(seconds=5))
    site.wait_for_step(running, "charge")
    worker.wait_for_log("Task Later.remind")

    redis_server.kill()
    during = site.start(shop.Order())
    rig.eventually(lambda: "cannot reach the broker" in (site.flows.get(during).reason or ""), interval=0.2)
    site.open("go")
    rig.eventually(lambda: site.flows.get(running).step == "ship", interval=0.1)
    redis_server.start()

    for run in (running, during):
        site.assert_completes_once(run)
        assert site.began(run) == ["reserve", "charge", "ship"]
    site.wait_for(sleeping)
    assert site.began(sleeping) == ["plan", "remind"]
    assert worker.running


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="the fault came with Celery 5.7")
def test_celery_alone_still_exits_when_redis_dies_while_it_holds_a_countdown(make_setup, redis_server):
    """When this fails, `survive_closing` in orchestrator_tasks.install can go."""
    setup = make_setup("plain_app", redis_server, cwd=rig.ROOT / "tests/rig")
    worker = setup.start_worker(concurrency=1)
    setup.app.send_task("hold", ["never"], countdown=600)
    worker.wait_for_log("received")

    redis_server.kill()

    assert worker.wait() != 0
    assert "AttributeError" in worker.logs()


def test_a_start_made_with_everything_down_goes_on_once_it_is_back(site, redis_server):
    redis_server.kill()
    run, cancelled = site.start(shop.Order()), site.start(shop.Order())
    rig.eventually(lambda: "No worker consumes the queue 'celery'" in (site.flows.get(run).reason or ""))
    site.start_worker(wait=False)
    site.flows.cancel(cancelled)
    rig.eventually(lambda: "cannot reach the broker" in (site.flows.get(run).reason or ""), interval=0.2)

    redis_server.start()

    site.assert_completes_once(run)
    assert (site.flows.get(cancelled).status, site.began(cancelled)) == ("cancelled", [])


def test_a_queued_run_that_is_cancelled_while_workers_are_down_runs_no_step(site):
    cancelled, after = site.start(shop.Order()), site.start(shop.Order())
    site.flows.cancel(cancelled)

    site.start_worker(concurrency=1)

    site.assert_completes_once(after)
    assert (site.flows.get(cancelled).status, site.began(cancelled)) == ("cancelled", [])


def test_lost_messages_are_found_while_the_worker_never_has_a_free_slot(site, monkeypatch):
    # It is busy first. A worker that has just started is idle, and would simply take the overdue runs.
    worker = site.start_worker(concurrency=1)
    site.wait_for_step(site.start(shop.Hold(gate="go")), "hold")
    with monkeypatch.context() as patch:
        patch.setattr(site.flows.engine.environment.sender, "send_promptly", lambda messages: None)
        lost = [site.start(shop.Hold(), priority=priority) for priority in (None, 3)]
    site.flows.start_many([shop.Hold(seconds=0.3)] * 10, priority=3)
    site.open("go")

    def keep_it_busy():
        if len(site.flows.runs(status="ready")) < 12:
            site.flows.start_many([shop.Hold(seconds=0.3)] * 5, priority=3)
        return all(site.flows.get(run).status == "finished" for run in lost[:1])

    rig.eventually(keep_it_busy, interval=0.1)
    site.wait_for(lost[1])
    assert "their messages were lost" in worker.logs()


def test_a_busy_worker_that_may_grow_does_so_for_a_lost_message(site):
    site.start_worker(args=["--autoscale", "2,1"], env={"AUTOSCALE_KEEPALIVE": "3600"})
    site.wait_for_step(site.start(shop.Hold(gate="never")), "hold")
    run = site.start(shop.Hold(), delay=3600)

    lose = "UPDATE orchestrator_runs SET due_at = now(), send_at = NULL, resend_at = now() WHERE id = :id"
    site.query(lose, id=run)

    site.wait_for(run)


def test_a_flush_does_not_leave_a_topic_exchange_without_its_binding(make_site, redis_server, postgres_url):
    queues = {"celery": {"exchange": "events", "exchange_type": "topic", "routing_key": "flows.step"}}
    site = make_site(redis_server, postgres_url, conf={"task_queues": queues})
    site.start_worker()
    for _ in range(3):  # the last flush finds every publisher of the worker believing in its binding
        site.assert_completes_once(site.start(shop.Order()))
        redis_server.flush()
    site.assert_completes_once(site.start(shop.Order()))

    assert redis_server.client.scard("_kombu.binding.events") == 1


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
@pytest.mark.parametrize("broker", ["refusing", "silent"])
def test_start_returns_within_two_seconds_without_a_broker(sqlite_url, silent_port, scheme, broker):
    port = silent_port if broker == "silent" else rig.free_port()
    url = f"{scheme}://127.0.0.1:{port}"
    flows = shop.build(url, sqlite_url, {"result_backend": f"redis://127.0.0.1:{port}"}, DEFAULTS)
    flows.start(shop.Order(), delay=3600)  # makes the tables, and sends nothing

    for _ in range(3):
        began, computing = time.monotonic(), time.process_time()
        run = flows.start(shop.Order())
        took = time.monotonic() - began
        print(f"{scheme}, {broker}: {took:.2f} s")
        assert took < 2 + 10 * (time.process_time() - computing)  # on a busy machine, computing takes longer
        assert flows.get(run.id).status == "ready"
