"""The backlog waits in SQL and takes turns, while the broker holds a window of it."""

import contextvars
from datetime import timedelta

import pytest
from celery import signals

from orchestrator import Flow, Limit, step
from orchestrator.errors import DatabaseUnavailable
from orchestrator.maintenance import processes, recovery
from orchestrator.runtime.windows import Windows
from orchestrator.worker import handoff
from orchestrator_stores import workers
from orchestrator_stores.db import schema
from orchestrator_stores.runs import backlog, checkpoints, claims
from orchestrator_stores.workers import Report, WorkerRow

WINDOW = 4


@pytest.fixture
def h(each, flows, monkeypatch):
    flows.engine.environment.windows = Windows(smallest=WINDOW)
    monkeypatch.setattr(handoff, "BUDGET", 60)
    return each


@pytest.fixture(params=[True, False], ids=["express", "brokered"])
def Job(request, flows, calls):
    @flows.register
    class Job(Flow, express=request.param):
        name: str

        @step
        def work(self, ctx):
            calls.append(self.name)

    return Job


@pytest.fixture
def Fan(flows, Job):
    @flows.register
    class Fan(Flow):
        size: int
        name: str = "child"

        @step
        def spawn(self, ctx):
            return ctx.spawn(Job(name=self.name) for _ in range(self.size))

    return Fan


def most_messages(h):
    """Runs everything, and returns the longest that the queue has been."""
    most = len(h.messages)
    while h.tick():
        most = max(most, len(h.messages))
    return most


@pytest.mark.parametrize("source", ["starts", "start_many", "spawn"])
def test_the_broker_holds_only_a_window_and_no_sweep_is_needed(flows, h, Job, Fan, calls, source, monkeypatch):
    monkeypatch.setattr(h, "_sweep", lambda: None)
    if source == "starts":
        for _ in range(30):
            flows.start(Job(name="child"))
    elif source == "start_many":
        flows.start_many([Job(name="child")] * 30)
    else:
        flows.start(Fan(size=30))
    assert most_messages(h) <= WINDOW
    assert calls == ["child"] * 30
    assert [group["status"] for group in flows.count(["status"])] == ["finished"]


@pytest.mark.parametrize("Job", [True], indirect=True)
def test_timers_that_fall_due_together_are_not_all_sent(flows, h, Job, calls):
    flows.start_many([Job(name="timer")] * 50, delay=20)
    h.advance(19)
    assert (len(h.messages), calls) == (32, [])
    h.advance(1)
    assert len(calls) == 50


def test_each_batch_and_each_fair_key_takes_turns(flows, h, Job, calls):
    flows.start_many([Job(name="first")] * 20)
    flows.start_many([Job(name="second")] * 20)
    flows.start(Job(name="single"))
    for _ in range(20):
        flows.start(Job(name="tenant"), fair_key="tenant")
    h.drain()
    early = calls[: WINDOW + 20]
    assert "single" in early
    assert min(early.count(name) for name in ("first", "second", "tenant")) >= 4


def test_the_runs_of_one_key_go_in_order(flows, h, Job, calls):
    flows.start_many([Job(name=f"{number:02}") for number in range(20)])
    h.drain()
    from_backlog = [name for name in calls if int(name) >= WINDOW]
    assert from_backlog == sorted(from_backlog)


def test_children_share_the_turns_of_a_given_key(flows, h, Fan, rows):
    parents = [flows.start(Fan(size=3), fair_key="a") for _ in range(2)]
    h.drain()
    with flows.engine.database.connect() as connection:
        everyone = checkpoints.read_many(connection, [run.id for run in flows.runs()])
    assert len(everyone) == 4 * len(parents)
    assert len({(run.fair_key, run.turn_key) for run in everyone}) == 1


def test_a_tenant_does_not_wait_behind_another_under_a_keyed_limit(flows, h, calls):
    @flows.register
    class Bill(Flow):
        tenant: str

        @step
        def prepare(self, ctx):
            calls.append(self.tenant)

        @step(limit=Limit(concurrency=1, key=lambda flow: flow.tenant))
        def charge(self, ctx):
            pass

    flows.start_many([Bill(tenant="a")] * 20 + [Bill(tenant="b")])
    h.drain()
    assert calls.index("b") <= 2 * WINDOW


def test_another_priority_or_queue_has_a_window_of_its_own(flows, h, Job):
    flows.start_many([Job(name="low")] * 20)
    urgent, elsewhere = flows.start(Job(name="high"), priority=9), flows.start(Job(name="other"), queue="other")
    assert [message.run_id for message in h.messages[-2:]] == [urgent.id, elsewhere.id]


def test_runs_that_loop_give_way_to_the_backlog(flows, h, Job, calls):
    @flows.register
    class Loop(Flow):
        @step
        def turn(self, ctx):
            return None if calls else ctx.repeat()

    flows.start_many([Loop()] * WINDOW)
    flows.start(Job(name="late"))
    assert h.drain() < 100
    assert calls == ["late"]


def test_a_lost_window_is_sent_again_and_repair_floods_nothing(flows, h, Job, calls):
    flows.start_many([Job(name="job")] * 20)
    assert h.lose_messages() == WINDOW
    assert flows.repair().repaired_runs == WINDOW == len(h.messages)
    h.drain()
    assert len(calls) == 20


@pytest.mark.parametrize("Job", [True], indirect=True)
def test_siblings_run_one_after_another_and_their_parent_is_told_once(flows, h, Fan, calls):
    parent = flows.start(Fan(size=30))
    h.tick()
    h.tick()
    assert len(calls) > 30 - WINDOW
    with flows.engine.database.connect() as connection:
        row = checkpoints.read(connection, parent.id)
    assert (row.related.child_group.ended, row.revision) == (len(calls), 4)
    entries = [entry for run in flows.runs(status="finished") for entry in flows.history(run.id)]
    assert len({entry.task_id for entry in entries}) == len(calls)


@pytest.mark.parametrize("Job", [True], indirect=True)
def test_a_run_that_was_claimed_by_a_commit_whose_answer_was_lost_still_runs_once(flows, h, Job, calls, monkeypatch):
    commit = checkpoints.commit

    def answer_lost(database, transition, turn):
        commit(database, transition, turn)
        raise DatabaseUnavailable("gone")

    flows.start_many([Job(name=str(number)) for number in range(6)])
    monkeypatch.setattr(checkpoints, "commit", answer_lost)
    h.drain()
    assert sorted(calls) == list("012345")
    assert {(run.status, run.attempt) for run in flows.runs()} == {("finished", 1)}


@pytest.mark.parametrize("Job", [True], indirect=True)
def test_what_a_signal_handler_sets_for_one_run_does_not_reach_the_next(flows, h, Job):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    def before(task_id, **_):
        seen.append(tenant.get())
        tenant.set(task_id)

    flows.start_many([Job(name="job")] * 6)
    signals.task_prerun.connect(before)
    try:
        h.tick()
    finally:
        signals.task_prerun.disconnect(before)
    assert seen == [None] * 3


def change(flows, run_id, **values):
    with flows.engine.database.connect() as connection:
        connection.execute(schema.runs.update().where(schema.runs.c.id == run_id).values(values))


@pytest.mark.parametrize("Job", [False], indirect=True)
def test_an_unreadable_run_holds_up_no_backlog(flows, h, Job, calls, caplog):
    runs = flows.start_many([Job(name="job")] * 12)
    for run in (runs[WINDOW], runs[WINDOW + 2]):
        change(flows, run.id, phase="unheard of")
    h.drain()
    assert len(calls) == 10
    assert f"Run {runs[WINDOW].id} cannot be read" in caplog.text


@pytest.mark.parametrize("Job", [False], indirect=True)
def test_a_run_that_the_last_release_moved_to_a_full_queue_holds_up_no_backlog(flows, h, Job):
    moved = [flows.start(Job(name="moved"), queue="full") for _ in range(WINDOW + 1)][-1]
    timer = flows.start(Job(name="timer"), delay=3600)
    change(flows, moved.id, backlog=backlog.window_of(timer.queue, None) + "0")
    change(flows, timer.id, due_at=h.now, send_at=h.now)
    for _ in range(2):
        recovery.send_timers(flows.engine)
    assert [message.run_id for message in h.messages[WINDOW:]] == [timer.id]


@pytest.mark.parametrize("Job", [False], indirect=True)
def test_keys_take_turns_when_each_process_serves_one_message(flows, h, Job, calls):
    keys = "abcdef"
    for key in keys:
        flows.start_many([Job(name=key)] * 12, fair_key=key)
    for _ in range(30):
        flows.engine.environment.windows = Windows(smallest=WINDOW)
        h.tick()
    assert set(calls) == set(keys)


@pytest.mark.parametrize("Job", [False], indirect=True)
def test_a_wide_window_is_filled_in_batches(flows, h, Job, monkeypatch):
    monkeypatch.setattr(backlog, "BATCH", 3)
    flows.start_many([Job(name="job")] * 12)
    flows.engine.environment.windows = Windows(smallest=1000)
    recovery.send_timers(flows.engine)
    assert len(h.messages) == WINDOW + 3


@pytest.mark.parametrize("Job", [True], indirect=True)
def test_a_claim_is_never_older_than_the_message_that_makes_it(flows, h, Job):
    """Or a lease that was written between the two would show the attempt as lost."""
    flows.start_many([Job(name="job")] * 6)
    database = flows.engine.database
    claimant = claims.Claimant("worker", "task")
    first, _ = claims.claim(database, h.messages[0].run_id, h.messages[0].fence, claimant)
    lagging = first.claimed_at
    first.claimed_at += timedelta(seconds=1)
    turn = claims.Turn(claimant, first, None, backlog.window_of(first.queue, None), "attempt", lagging)
    with database.transaction() as connection:
        claims.take_turn(connection, turn)
    assert turn.claimed.claimed_at == first.claimed_at


@pytest.mark.parametrize("steps", [1, 2], ids=["another run", "the next step"])
def test_what_a_stalled_commit_claims_is_performed_though_it_lands_after_a_second_try(
    flows, h, calls, steps, monkeypatch
):
    @flows.register
    class Laps(Flow, express=True):
        left: int

        @step
        def lap(self, ctx):
            calls.append(ctx.run_id)
            self.left -= 1
            return ctx.repeat() if self.left else None

    commit, tries = checkpoints.commit, []

    def stalled(database, transition, turn):
        tries.append((transition, turn))
        if len(tries) > 2:
            return commit(database, transition, turn)
        monkeypatch.setattr(handoff, "BUDGET", 0)
        if len(tries) == 2:
            commit(database, *tries[0])
        raise DatabaseUnavailable("stalled")

    flows.start_many([Laps(left=steps)] * 6)
    monkeypatch.setattr(checkpoints, "commit", stalled)
    h.tick()
    assert (len(calls), flows.runs(status="running")) == (2, [])


@pytest.mark.parametrize(
    ("claimed_ago", "successor_tasks", "died"),
    [(9, None, True), (9, [], True), (0, None, False), (9, ["task"], False)],
    ids=["alone", "replaced", "claimed by a successor without a lease yet", "held by a successor whose lease was late"],
)
@pytest.mark.parametrize("Job", [False], indirect=True)
def test_a_dead_worker_condemns_no_attempt_of_its_namesake(
    flows, h, Job, claimed_ago, successor_tasks, died, monkeypatch
):
    def ago(seconds):
        return h.now - timedelta(seconds=seconds)

    monkeypatch.setattr(processes, "has_died", lambda report: report.pid == 1)
    run = flows.start(Job(name="job"))
    change(flows, run.id, status="running", worker="w", task_id="task", claimed_at=ago(claimed_ago))
    with flows.engine.database.connect() as connection:
        workers.renew(connection, WorkerRow("old", "w", ago(10), ago(10), Report(pid=1)))
        if successor_tasks is not None:
            report = Report(successor_tasks, since=h.now.timestamp(), pid=2)
            workers.renew(connection, WorkerRow("new", "w", h.now, h.now, report))
    [(_, lost)] = recovery.attempts(flows.engine)
    assert bool(lost and lost.certain) == died


@pytest.mark.parametrize("Job", [False], indirect=True)
def test_a_run_that_has_been_given_a_limits_slot_does_not_go_behind_the_backlog_again(h, flows, Job, calls):
    @flows.register
    class Pay(Flow):
        @step(limit=Limit(concurrency=1))
        def pay(self, ctx):
            calls.append("pay")

    for _ in range(4):
        flows.start(Pay())
    h.crash_next_step()  # so it keeps the slot, and the others join the line
    h.drain()
    h.jump(60)
    flows.repair()
    h.jump(1)
    for _ in range(20 * WINDOW):
        flows.start(Job(name="other"))
    while calls.count("pay") < 5:
        flows.start(Job(name="other"))  # as many come as go, so the window stays full
        h.jump(0.001)
        h.tick()
    assert calls.count("other") < 10 * WINDOW
