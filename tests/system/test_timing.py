"""Timeouts are Celery's time limits, and delays are countdowns within the horizon and SQL timers beyond it."""

import json

import pytest

from tests import rig
from tests.system import shop
from tests.system.deployment import FULL, QUICK, SIZED


def assert_timed_out(site, run_id):
    run = site.wait_for(run_id, "failed")
    assert run.error_type == "StepTimeout"
    assert site.attempts(run_id) == [("call", "timeout")]
    assert not run.state.get("returned") and site.ledger(run_id) == []


def test_on_prefork_a_timeout_is_a_soft_limit_and_then_a_hard_one(site):
    worker = site.start_worker(concurrency=5)
    soft, swallowed, hard = (site.start(shop.Slow(how=how)) for how in ("sleep", "swallow", "ignore"))
    coroutine, retried = site.start(shop.SlowCoroutine()), site.start(shop.SlowOnce())

    for run in (soft, swallowed, hard, coroutine):
        assert_timed_out(site, run)
    assert site.began(soft) == site.began(hard) == ["call", "soft-limit"]
    assert site.began(swallowed) == ["call", "soft-limit", "return"]
    worker.wait_for_log("Hard time limit (8.0s) exceeded")
    site.wait_for(retried)
    assert site.attempts(retried) == [("call", "timeout"), ("call", "done")]


def test_pools_without_soft_limits_time_out_in_sql_and_refuse_the_late_result(site):
    workers = site.start_pools("threads", "solo", "gevent")
    runs = [site.start(shop.Slow(), queue=pool) for pool in workers]
    rig.eventually(lambda: all(("call", "timeout") in site.attempts(run) for run in runs), interval=0.2)

    site.open("late")
    coroutines = [site.start(shop.SlowCoroutine(), queue=pool) for pool in workers]

    for pool in ("threads", "solo"):  # gevent's hard limit may have come first
        workers[pool].wait_for_log("its result is dropped")
    for run in runs + coroutines:
        assert_timed_out(site, run)


def test_a_timeout_holds_while_the_broker_is_down_and_no_limit_fires(site, redis_server):
    site.start_worker()
    run = site.start(shop.Slow(how="ignore"))
    site.wait_for_step(run, "call")

    redis_server.kill()
    rig.eventually(lambda: ("call", "timeout") in site.attempts(run), interval=0.2)
    site.open("late")
    redis_server.start()

    assert_timed_out(site, run)


def test_the_applications_own_time_limit_is_the_default_timeout(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, conf={"task_time_limit": 2})
    site.start_worker()

    run = site.wait_for(site.start(shop.Hold(gate="never")), "paused")

    assert "timeout of 2 s" in run.reason
    assert site.attempts(run.id) == [("hold", "timeout")]


def test_a_near_delay_is_a_countdown_and_a_far_one_holds_no_message(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings={**QUICK, "horizon": 3})
    near, far, remote = (site.flows.start(shop.Hold(), delay=delay) for delay in (2.9, 8, 3600))

    (message,) = [json.loads(text)["headers"] for text in redis_server.client.lrange("celery", 0, -1)]
    assert (message["root_id"], message["shadow"], bool(message["eta"])) == (near.id, "Hold.hold", True)

    site.start_worker()
    for run in (near, far):
        assert site.wait_for_step(run.id, "hold").at >= run.due_at.timestamp()
    assert (site.sends(remote.id), site.began(remote.id)) == (0, [])


def test_a_slow_answer_to_a_claim_cuts_no_wait_short(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings={**QUICK, "horizon": 0.5})
    with site.sql.begin() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION stall() RETURNS trigger AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END' LANGUAGE plpgsql;"
            "CREATE TRIGGER stall AFTER UPDATE ON orchestrator_runs FOR EACH ROW "
            "WHEN (OLD.status = 'ready' AND NEW.status = 'running' AND NEW.step = 'plan') EXECUTE FUNCTION stall()"
        )
    site.start_worker()

    planned, reminded = site.notes(site.wait_for(site.start(shop.Later(seconds=1.5))).id)

    assert reminded.at >= planned.at + 1.5


@pytest.mark.full_size
def test_a_sleep_longer_than_the_visibility_timeout_wakes_once_and_never_early(make_site, redis_server, postgres_url):
    visibility, seconds = (5, 60) if FULL else (1, 6)
    conf = {"broker_transport_options": {"visibility_timeout": visibility}}
    site = make_site(redis_server, postgres_url, settings=SIZED, conf=conf)
    site.start_workers(3, concurrency=1)
    run = site.start(shop.Later(seconds=seconds))

    # Redis redelivers only now and then, so the test also does.
    held = rig.eventually(lambda: [m for m in redis_server.client.hvals("unacked") if "Later.remind" in m], 90)
    redis_server.client.lpush("celery", *[json.dumps(json.loads(held[0])[0])] * 3)
    site.wait_for(run)
    rig.eventually(lambda: sum(worker.logs().count("'not due'") for worker in site.workers) >= 3)

    planned, reminded = site.notes(run)
    assert reminded.at >= planned.at + seconds


def test_a_message_that_comes_early_is_sent_again_for_the_remainder(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings={"resend_after": 3600})
    site.start_worker()
    run = site.flows.start(shop.Hold(), delay=3600)
    site.query("UPDATE orchestrator_runs SET due_at = now() + '3 s', resend_at = now() + '1 h', send_at = NULL")
    due = site.flows.get(run.id).due_at.timestamp()

    ((fence,),) = site.query("SELECT fence FROM orchestrator_runs")
    site.app.send_task("orchestrator.step", kwargs={"run_id": run.id, "fence": fence})

    assert due <= site.wait_for_step(run.id, "hold").at
