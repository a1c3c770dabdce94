"""The backlog waits in SQL and takes turns, while the broker holds a window of it."""

import pytest

from orchestrator import Flow, Limit, step
from orchestrator.errors import DatabaseUnavailable
from orchestrator.runtime.windows import Windows
from orchestrator.worker import handoff
from orchestrator_stores.runs import checkpoints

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


def test_timers_that_fall_due_together_are_not_all_sent(flows, h, Job, calls):
    flows.start_many([Job(name="timer")] * 250, delay=20)
    h.advance(19)
    assert (len(h.messages), calls) == (100, [])
    h.advance(1)
    assert len(calls) == 250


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
