"""Fan-outs, sagas, limits and bulk actions on four prefork workers, Redis and PostgreSQL."""

import contextlib
import itertools
import random
import time
from collections import Counter
from datetime import timedelta

import pytest
import sqlalchemy as sa

from tests.rig import eventually
from tests.system.cluster import FULL, cluster
from tests.system.cluster_app import Alone, Branch, Crowded, Fan, Fragile, Paced, Payout, Tasks, Trip

LIVE = ["ready", "running", "waiting", "paused"]
IBAN = "DE02120300000000202051"


@pytest.fixture(scope="module")
def survivors(tmp_path_factory):
    """Four workers, less those that a test has killed. `site` starts them again."""
    with cluster(tmp_path_factory.mktemp("features")) as running:
        running.setup.start_worker(queues=["celery", "reports"], wait=False)
        running.setup.start_workers(3)
        running.setup.workers[0].container.wait_until_ready()
        yield running


@pytest.fixture
def site(survivors):
    for worker in survivors.setup.workers:
        if not worker.running:
            worker.start()
    return survivors


@pytest.fixture
def flows(site):
    return site.flows


def test_fan_outs_of_none_one_and_two_join_once(flows, site):
    runs = site.ended(*(flows.start(Fan(width=width)).id for width in (0, 1, 2)))

    assert [run.result for run in runs] == [0, 1, 2]
    assert [[note["right"] for note in site.notes(run.id)] for run in runs] == [[True]] * 3


@pytest.mark.full_size
@pytest.mark.timeout(1800)
def test_a_large_fan_out_joins_once_and_its_messages_stay_small(flows, site):
    for width in (1000, 10_000) if FULL else (300,):
        run_id, sizes = flows.start(Fan(width=width)).id, []

        def sample(run_id=run_id, sizes=sizes):
            sizes.append(len(site.redis.lindex("celery", 0) or ""))
            return flows.get(run_id)

        run = eventually(sample, 900 if FULL else 120, until=lambda run: run.status.ended, interval=0.1)

        assert (run.result, run.children.ended) == (width, width)
        assert [note["right"] for note in site.notes(run.id)] == [True]
        assert max(sizes) < 2048
        took = (run.ended_at - run.created_at).total_seconds()
        print(f"{width:,} children: {took:.1f} s, {1000 * took / width:.2f} ms each, messages of {max(sizes)} bytes")


@pytest.mark.full_size
@pytest.mark.timeout(900)
def test_many_fan_outs_at_once_each_join_once(flows, site):
    count, width = (50, 100) if FULL else (12, 20)
    runs = flows.start_many(Fan(width=width, limit=[None, 4][n % 2]) for n in range(count))
    ids = [run.id for run in runs]

    assert [run.result for run in site.ended(*ids, timeout=800 if FULL else 120)] == [width] * count
    assert sorted((note["run"], note["right"]) for note in site.notes(*ids)) == [(run, True) for run in sorted(ids)]


@pytest.mark.full_size
def test_messages_do_not_grow_from_stage_to_stage(flows, site):
    stages, width = (20, 50) if FULL else (8, 8)
    with site.redis.monitor() as monitor:
        (run,) = site.ended(flows.start(Fan(width=width, stages=stages)).id)
        site.redis.echo("enough")
        commands = itertools.takewhile(lambda seen: "enough" not in seen["command"], monitor.listen())
        sizes = [len(seen["command"]) for seen in commands if is_step_message(seen["command"])]

    assert [note["right"] for note in site.notes(run.id)] == [True] * stages
    assert len(sizes) >= stages * 2
    assert max(sizes) < min(min(sizes) + 100, 2048)


def is_step_message(command):
    return command.upper().startswith("LPUSH") and "orchestrator.step" in command


def test_a_nested_failure_names_its_branch_and_the_queues_go_quiet(flows, site):
    (run,) = site.ended(flows.start(Branch(shape=[[0.0, 3600.0], [3600.0, [0.0, "fail"]], 3600.0])).id)

    (culprit,) = [each for each in flows.runs(flow=Branch, status="failed") if each.state["shape"] == "fail"]
    assert run.status == "failed"
    assert culprit.id in run.reason
    assert flows.runs(flow=Branch, status=LIVE) == []
    eventually(lambda: site.redis.llen("celery") + site.redis.hlen("unacked") == 0)


@pytest.mark.full_size
@pytest.mark.timeout(900)
def test_cancelling_parents_as_their_children_end_neither_deadlocks_nor_leaves_one_live(flows, site):
    chance, ended = random.Random(4), []
    for round_ in range(100 if FULL else 8):
        run = flows.start(Branch(shape=[*[0.0] * 12, [0.0] * 4, [0.0, 3600.0], 3600.0]))
        enough = chance.randrange(12)
        eventually(lambda run=run: flows.get(run.id).children, until=lambda seen, n=enough: seen and seen.ended >= n)
        flows.cancel(run.id, force=round_ % 4 == 3)
        ended += site.ended(run.id)
        if round_ % 4 != 3:
            assert flows.runs(parent=run.id, status=LIVE) == []

    eventually(lambda: not flows.runs(flow=Branch, status=LIVE))
    assert {run.status for run in ended} == {"cancelled"}
    assert not any("deadlock" in worker.logs() for worker in site.setup.workers)
    with flows.engine.database.connect() as connection:
        assert not connection.scalar(
            sa.text("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()")
        )


def test_celery_tasks_keep_their_retries_time_limits_and_queue(flows, site):
    (run,) = site.ended(flows.start(Tasks()).id)

    flaky, tidy, endless, routed = run.result
    assert (flaky["value"], tidy["value"], routed["value"]) == (2, "cleaned up", site.setup.workers[0].hostname())
    assert "StepTimeout" in endless["error"]


def worker_logs(site):
    return "".join(worker.logs() for worker in site.setup.workers)


def test_a_failing_task_fails_once_for_signals_and_flower_and_shows_no_redacted_value(flows, site):
    app, heard = flows.app, []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": heard.append})
        with receiver.consumer_context(wakeup=False) as (events, _, _):

            def hear(kind):
                with contextlib.suppress(TimeoutError):
                    events.drain_events(timeout=0.1)
                return [event for event in heard if event["type"] == kind]

            eventually(lambda: len(app.control.enable_events(reply=True, limit=4)) == 4)
            eventually(lambda: hear("worker-heartbeat"))  # by now the receiver has subscribed
            (run,) = site.ended(flows.start(Payout(task="bounce", iban=IBAN)).id)
            (event,) = eventually(lambda: hear("task-failed"))
    app.control.disable_events()

    family = (run.id, flows.runs(parent=run.id)[0].id)
    failures = (site.folder / "failures").read_text().splitlines()
    assert [line for line in failures if line.endswith(family)] == [f"bounce {run.id}"]
    assert "[redacted] is closed" in event["exception"]
    assert "[redacted] is closed" in run.reason
    assert "Wiring to" in worker_logs(site)
    assert IBAN not in repr(event) + worker_logs(site)


def test_a_task_has_its_headers_and_a_retry_that_it_does_not_return(flows, site):
    (run,) = site.ended(flows.start(Payout(task="hesitate", iban=IBAN)).id)

    assert (run.result, run.masked().result) == (f"{IBAN} at b1, try 2", "[redacted] at b1, try 2")
    assert "Paid [redacted] at b1" in worker_logs(site)
    assert IBAN not in worker_logs(site)


def test_a_task_that_replaces_itself_is_followed_by_its_replacement(flows, site):
    (run,) = site.ended(flows.start(Payout(task="delegate", iban=IBAN)).id)

    assert run.status == "finished"
    assert [note["what"] for note in site.notes(run.id, None)][:2] == ["delegate", "hesitate"]


def test_four_workers_share_a_concurrency_of_three(flows, site):
    ids = [run.id for run in flows.start_many([Crowded()] * (300 if FULL else 30))]
    eventually(lambda: flows.count(flow=Crowded, status="waiting")[0]["count"] > 8 and len(site.notes(*ids)) >= 3)
    assert len(site.notes(*ids)) == 3
    (site.folder / "crowded").touch()
    site.ended(*ids)

    notes = site.notes(*ids)
    assert max(itertools.accumulate(1 if note["what"] == "in" else -1 for note in notes)) == 3
    assert len(notes) == 2 * len(ids)
    assert len({note["worker"] for note in notes}) > 1


@pytest.mark.full_size
def test_four_workers_share_a_rate_of_ten_a_second(flows, site):
    ids = [run.id for run in flows.start_many([Paced()] * (300 if FULL else 40))]
    site.ended(*ids)

    # A busy machine may hold a step up after its start is counted, but the start lies within its attempt.
    attempts = [entry for run in ids for entry in flows.history(run)]
    windows = [(entry.started_at, entry.started_at + timedelta(seconds=1)) for entry in attempts]
    assert max(sum(a <= each.started_at and each.ended_at < b for each in attempts) for a, b in windows) <= 10
    notes = site.notes(*ids)
    assert len(notes) == len(ids)
    assert len({note["worker"] for note in notes}) > 1
    times = sorted(note["at"] for note in notes)
    print(f"{(len(times) - 10) / (times[-10] - times[0]):.2f} starts a second")


def test_a_bulk_resume_runs_each_paused_run_once_at_its_rate(flows, site):
    ids = [run.id for run in flows.start_many([Fragile()] * 10)]
    eventually(lambda: flows.count(flow=Fragile, status="paused") == [{"count": 10}])
    (site.folder / "fixed").touch()
    began = time.monotonic()

    assert flows.bulk("resume", error=FileNotFoundError, rate=20).done == ids
    assert time.monotonic() - began >= 9 / 20
    site.ended(*ids)
    assert Counter(note["run"] for note in site.notes(*ids)) == dict.fromkeys(ids, 1)


@pytest.mark.parametrize("victim", ["process", "worker"])
def test_killing_the_holder_frees_its_slot(survivors, victim):
    site, flows = survivors, survivors.flows
    holder = flows.start(Alone(hangs=True)).id
    (note,) = eventually(lambda: site.notes(holder))
    following = flows.start(Alone()).id
    eventually(lambda: flows.get(following).status == "waiting")
    worker = site.worker(note)
    worker.kill_child(note["pid"]) if victim == "process" else worker.kill()

    assert [run.status for run in site.ended(following, holder)] == ["finished"] * 2
    assert [note["run"] for note in site.notes(holder, following)] == [holder, following, holder]


def test_a_saga_killed_while_compensating_still_undoes_each_step_newest_first(survivors):
    site, flows = survivors, survivors.flows
    run = flows.start(Trip()).id
    notes = eventually(lambda: site.notes(run), until=lambda notes: len(notes) == 2)
    site.worker(notes[-1]).kill()

    (ended,) = site.ended(run)
    notes = site.notes(run)
    assert (ended.status, ended.reason) == ("failed", "none left")
    assert [note["what"] for note in notes] == ["car", "hotel", "hotel", "flight"]
    assert notes[1]["key"] == notes[2]["key"]
