import os
import random
import signal
import statistics
import time

import pytest

from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.runs import checkpoints
from tests import rig
from tests.system import shop
from tests.system.deployment import DEFAULTS, FULL, SIZED


def test_at_default_settings_a_run_outlives_its_worker_and_its_broker(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings=DEFAULTS)
    first = site.start_worker()
    site.assert_completes_once(site.start(shop.Order()))
    killed = site.start(shop.Order(gate="go"))
    site.wait_for_step(killed, "charge")

    first.kill()
    flushed = site.start(shop.Order())
    redis_server.flush()
    site.open("go")
    site.start_worker()

    site.assert_completes_once(killed)
    site.assert_completes_once(flushed)
    assert site.began(killed) == ["reserve", "charge", "charge", "ship"]
    assert site.began(flushed) == ["reserve", "charge", "ship"]
    assert len({note.key for note in site.notes(killed, "charge")}) == 1
    assert site.attempts(killed)[1] == ("charge", "crashed")


def test_the_sweeper_of_a_worker_recovers_its_own_dead_child(site):
    worker = site.start_worker()
    for count, how in enumerate([signal.SIGKILL, signal.SIGTERM], 1):
        run = site.start(shop.Order(gate=f"go{count}"))
        os.kill(site.wait_for_step(run, "charge").pid, how)
        site.wait_for_step(run, "charge", count=2)
        site.open(f"go{count}")

        site.assert_completes_once(run)
        # SIGTERM reaches the step as SystemExit, which is not its own error.
        assert site.attempts(run)[1] == ("charge", "crashed")
    assert worker.running


def test_a_step_that_kills_its_process_pauses_after_three_recoveries_while_others_go_on(site):
    site.start_worker()
    fatal = [site.start(shop.Poison(how=how)) for how in ("sigkill", "os._exit", "interrupt")]
    polite = site.start(shop.Poison(how="sys.exit"))

    for order in [site.start(shop.Order()) for _ in range(5)]:
        site.assert_completes_once(order)
    for run in fatal:
        assert "lost its worker 4 times in a row" in site.wait_for(run, "paused").reason
        assert site.attempts(run) == [("die", "crashed")] * 4
        assert (site.began(run), site.ledger(run)) == (["die"] * 4, [])
    assert site.wait_for(polite, "paused").error_type == "SystemExit"
    assert (site.began(polite), site.ledger(polite)) == (["die"], [])


def test_another_worker_takes_over_what_a_dead_one_held(site):
    dead = site.start_worker(concurrency=3)
    holder, once = site.start(shop.Exclusive(gate="go")), site.start(shop.AtMostOnce())
    site.wait_for_step(holder, "hold")
    site.wait_for_step(once, "wire")
    next_in_line = site.start(shop.Exclusive())
    site.wait_for(next_in_line, "waiting")
    running = site.start(shop.Order(gate="go"))
    site.wait_for_step(running, "charge")
    prefetched = site.start(shop.Order())
    dead.wait_for_log("Task Order.reserve", count=3)

    dead.kill()
    site.open("go")
    site.start_worker()

    site.assert_completes_once(running)
    site.assert_completes_once(prefetched)
    site.wait_for(holder)
    site.wait_for(next_in_line)
    assert "at most once" in site.wait_for(once, "paused").reason
    assert site.began(once) == ["wire"]


@pytest.mark.parametrize("database", ["postgres_url", "pgbouncer_url", "mysql_url"])
def test_a_frozen_worker_loses_its_row_locks_and_cannot_write_when_it_thaws(request, make_site, redis_server, database):
    site = make_site(redis_server, request.getfixturevalue(database))
    frozen = site.start_worker()
    locking = site.start(shop.Order(gate="go", locks=True))
    plain = site.start(shop.Order(gate="go", books=False))
    site.wait_for_step(locking, "charge")
    site.wait_for_step(plain, "charge")

    frozen.freeze()
    site.open("go")
    site.start_worker()
    site.wait_for(locking)
    site.wait_for(plain)
    frozen.thaw()
    frozen.wait_for_log("its result is dropped", count=2)

    site.assert_completes_once(locking)
    site.assert_completes_once(plain)
    assert site.query("SELECT total FROM account") == [(1,)]


@pytest.mark.parametrize("database", ["postgres_url", "mysql_url"])
def test_a_process_frozen_inside_the_engines_own_transaction_lets_go_of_the_run(
    request, make_site, redis_server, monkeypatch, database
):
    monkeypatch.setattr("orchestrator_stores.db.database._IDLE_SECONDS", 1)
    site = make_site(redis_server, request.getfixturevalue(database))
    run, store = site.start(shop.Order()), site.flows.engine.database

    with store.transaction() as connection:
        used = connection.connection.driver_connection
    with store.connect() as connection:  # as a step that holds its transaction open does
        assert connection.connection.driver_connection is used
        connection.exec_driver_sql("BEGIN")
        time.sleep(1.5)
        assert checkpoints.read(connection, run), "the limit of the engine's transaction stayed on"
        connection.exec_driver_sql("ROLLBACK")
    with pytest.raises(DatabaseUnavailable), store.transaction() as connection:
        checkpoints.lock(connection, run)
        assert site.query("SELECT id FROM orchestrator_runs FOR UPDATE") == [(run,)]


def test_an_idle_worker_relieves_a_busy_one_of_what_it_prefetched(make_site, redis_server, postgres_url):
    # It hands the message to itself, which must also work with a serializer that Kombu refuses by default.
    site = make_site(redis_server, postgres_url, conf={"task_serializer": "yaml", "accept_content": ["yaml", "json"]})
    busy = site.start_worker(concurrency=1)
    site.wait_for_step(site.start(shop.Hold(gate="never")), "hold")
    stuck = site.start(shop.Order())
    busy.wait_for_log("Task Order.reserve")

    site.start_worker()

    def keep_it_from_falling_quiet():
        site.start(shop.Hold())
        return site.flows.get(stuck).status == "finished"

    rig.eventually(keep_it_from_falling_quiet, interval=0.2)
    site.assert_completes_once(stuck)


@pytest.mark.full_size
@pytest.mark.parametrize("loss", ["worker", "child", "flush", "broker"])
def test_a_run_is_going_again_within_30_seconds(make_site, redis_server, postgres_url, loss):
    # The loss of a worker takes longest, since its lease must lapse. That case always has the default settings.
    site, took = make_site(redis_server, postgres_url, settings=DEFAULTS if loss == "worker" else SIZED), []
    site.start_workers(2 if loss == "worker" else 1, concurrency=1)
    for number in range(15 if FULL else 1):
        time.sleep(random.Random(number).uniform(0, 3) * FULL)  # not in step with the heartbeats
        gate = f"go{number}"
        run = site.start(shop.Hold(gate=gate))
        pid = site.wait_for_step(run, "hold").pid
        worker = next(worker for worker in site.workers if pid in worker.children())
        if loss in ("flush", "broker"):
            # Redis may hand the first message to the frozen worker. The last one it cannot.
            worker.freeze()
            run = [site.start(shop.Hold()) for _ in range(3)][-1]
        lost_at = time.time()
        match loss:
            case "worker":
                worker.kill()
            case "child":
                worker.kill_child(pid)
            case "flush":
                redis_server.flush()
            case "broker":
                redis_server.kill()
                redis_server.start()
        worker.thaw()
        site.open(gate)
        took.append(site.wait_for_step(run, "hold", count=1 + (loss in ("worker", "child"))).at - lost_at)
        rig.eventually(lambda: not site.flows.runs(status=["ready", "running"]), interval=0.2)
        if FULL:
            worker.start()

    print(f"\nLoss of {loss}: median {statistics.median(took):.1f} s, worst {max(took):.1f} s, of {len(took)}")
    assert max(took) < 30
