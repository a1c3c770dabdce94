"""`Limit`: concurrency and rate, per key."""

import importlib
import random
import sys
from datetime import timedelta

import pytest

from orchestrator import Flow, Limit, Retry, step
from orchestrator.errors import DefinitionError
from orchestrator.maintenance.retention import delete_expired


@pytest.fixture
def limited(flows):
    """`limited(harness, limit)` registers a flow of one limited step, and records when each run starts it.

    A run keeps its slot while it is `running`, which under the harness is from a crash until its recovery.
    """

    def make(harness, limit, body=lambda flow, ctx: None, name="Call", **options):
        began, starts = harness.now, []

        class Call(Flow, name=name):
            n: int
            tenant: str = "a"

            @step(limit=limit, **options)
            def call(self, ctx):
                starts.append((self.n, (harness.now - began).total_seconds()))
                return body(self, ctx)

        flows.register(Call)

        def start(*numbers, tenant="a"):
            return [flows.start(Call(n=n, tenant=tenant)).id for n in numbers]

        return start, starts

    return make


def occupy(harness):
    """Let the next run start its step and never report."""
    harness.crash_next_step()
    harness.tick()


def numbers(starts):
    return [n for n, _ in starts]


def test_runs_over_the_concurrency_wait_without_a_message_and_go_in_order(flows, each, limited):
    start, starts = limited(each, Limit(concurrency=2))
    runs = start(*range(6))
    occupy(each)
    occupy(each)
    each.drain()

    assert numbers(starts) == [0, 1]
    assert each.messages == []
    assert {(flows.get(run).status, flows.get(run).reason) for run in runs[2:]} == {
        ("waiting", "Waiting for its turn under the step's limit.")
    }
    flows.cancel(runs[0], force=True)
    each.drain()
    assert numbers(starts) == [0, 1, 2, 3, 4, 5]


def test_a_crash_frees_the_slot(flows, each, limited, rows):
    start, starts = limited(each, Limit(concurrency=1))
    start(0, 1)
    occupy(each)
    each.advance(30)

    assert starts == [(0, 0), (1, 15), (0, 15)]
    assert flows.count(["status"]) == [{"status": "finished", "count": 2}]
    assert (rows("tickets"), rows("inbox")) == (0, 0)


def test_a_newcomer_does_not_overtake_those_who_wait(flows, h, limited):
    start, starts = limited(h, Limit(concurrency=1))
    holder, _ = start(0, 1)
    occupy(h)
    h.drain()
    start(2)
    flows.cancel(holder, force=True)
    h.drain()

    assert numbers(starts) == [0, 1, 2]


def test_a_busy_key_holds_up_no_other(flows, each, limited):
    start, starts = limited(each, Limit(concurrency=1, key=lambda flow: flow.tenant))
    start(*range(5), tenant="busy")
    occupy(each)
    start(10, tenant="Busy")
    start(11, tenant="busy ")
    each.drain()

    assert numbers(starts) == [0, 10, 11]


@pytest.mark.parametrize(
    "leave",
    [
        lambda ctx: ctx.stay(60),
        lambda ctx: ctx.reattempt(60),
        lambda ctx: ctx.pause(),
        lambda ctx: ctx.fail(),
        lambda ctx: 1 / 0,
        lambda ctx: "a wrong value",
    ],
)
def test_the_slot_is_held_for_one_attempt_however_that_ends(h, limited, leave):
    start, starts = limited(h, Limit(concurrency=1), lambda flow, ctx: leave(ctx))
    start(0, 1, 2)
    h.drain()

    assert starts == [(0, 0), (1, 0), (2, 0)]


@pytest.mark.parametrize("granted", [False, True])
@pytest.mark.parametrize("action", ["cancel", "pause", "skip"])
def test_a_run_that_leaves_the_line_passes_its_turn_on(flows, h, limited, action, granted):
    start, starts = limited(h, Limit(concurrency=1))
    holder, leaver, _ = start(0, 1, 2)
    occupy(h)
    h.drain()
    moves = [lambda: getattr(flows, action)(leaver), lambda: flows.cancel(holder, force=True)]
    for move in reversed(moves) if granted else moves:
        move()
    h.drain()
    assert numbers(starts) == [0, 2]

    if action == "pause":
        flows.resume(leaver)
        h.drain()
        assert numbers(starts) == [0, 2, 1]


def test_a_deadline_ends_the_wait_for_a_slot(flows, h, limited):
    start, starts = limited(h, Limit(rate="1/h"), deadline=60)
    _, *late = start(0, 1, 2)
    h.advance(60)

    assert numbers(starts) == [0]
    assert [flows.get(run).error_type for run in late] == ["DeadlineExceeded"] * 2
    start(3)
    h.advance(3530)
    assert numbers(starts) == [0]


def test_waiting_spends_neither_the_timeout_nor_an_attempt(flows, h, limited):
    attempts = []
    start, _ = limited(h, Limit(rate="1/h"), lambda flow, ctx: attempts.append(ctx.attempt), timeout=5)
    _, second = start(0, 1)

    assert h.speedrun(second).status == "finished"
    assert attempts == [1, 1]
    assert [entry.outcome for entry in flows.history(second)] == ["done"]


def test_a_run_that_waits_for_a_signal_holds_no_slot_and_keeps_its_signal_in_line(flows, h, limited):
    got = []
    start, starts = limited(h, Limit(rate="1/m"), lambda flow, ctx: got.append(ctx.signal.payload), wait_for="go")
    runs = start(0, 1, 2)
    h.drain()
    for run in runs[:0:-1]:
        flows.signal(run, "go", run)
    h.advance(120)

    assert starts == [(2, 0), (1, 60)]
    assert got == runs[:0:-1]


def test_the_rate_is_a_sliding_window(each, limited):
    start, starts = limited(each, Limit(rate="3/m"))
    start(0)
    each.advance(50)
    start(*range(1, 8))
    each.advance(200)

    assert starts == list(enumerate([0, 50, 50, 60, 110, 110, 120, 170]))


def test_starts_do_not_bunch_up_after_downtime(h, limited):
    start, starts = limited(h, Limit(rate="2/m"))
    start(*range(7))
    h.drain()
    h.jump(600)
    h.advance(600)

    assert [at for _, at in starts] == [0, 0, 600, 600, 660, 660, 720]


def test_retries_count_against_the_rate(h, limited):
    start, starts = limited(h, Limit(rate="1/m"), lambda flow, ctx: 1 / 0, retry=Retry(max_retries=2, delay=1))
    start(0)
    h.advance(600)

    assert [at for _, at in starts] == [0, 60, 120]


def test_a_long_wait_for_the_rate_holds_no_message(h, limited):
    start, starts = limited(h, Limit(rate="1/d"))
    start(0, 1, 2)
    h.drain()
    assert h.messages == []

    h.advance(timedelta(days=2))
    assert starts == [(0, 0), (1, 86400), (2, 172800)]


def test_a_lost_wake_up_is_sent_again(flows, h, limited):
    start, starts = limited(h, Limit(concurrency=1))
    holder, *_ = start(0, 1, 2)
    occupy(h)
    h.drain()
    flows.cancel(holder, force=True)
    assert h.lose_messages() == 1
    h.advance(10)

    assert numbers(starts) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(4))
def test_both_limits_hold_and_every_run_ends_through_random_faults(flows, h, limited, rows, seed):
    chance, most = random.Random(seed), []
    start, starts = limited(
        h, Limit(concurrency=2, rate="3/10s"), lambda flow, ctx: most.append(len(flows.runs(status="running")))
    )
    runs = start(*range(6))
    for n in range(6, 90):
        move = chance.choice(["start", "tick", "tick", "crash", "wait", "jump", "lose", "pause", "cancel"])
        run = flows.get(chance.choice(runs))
        if move == "start":
            runs += start(n)
        elif move in ("tick", "crash"):
            occupy(h) if move == "crash" else h.tick()
        elif move in ("wait", "jump"):
            (h.advance if move == "wait" else h.jump)(chance.uniform(0, 6))
        elif move == "lose":
            h.lose_messages()
        elif run.status in ("ready", "waiting"):
            getattr(flows, move)(run.id)
    h.advance(300)
    flows.bulk("resume", flow="Call")
    h.advance(timedelta(hours=2))
    delete_expired(flows.engine)

    times = [at for _, at in starts]
    assert max(most) == 2
    assert all(later - earlier >= 10 - 1e-6 for earlier, later in zip(times, times[3:], strict=False))
    assert all(flows.get(run).status.ended for run in runs)
    assert (rows("tickets"), rows("limits")) == (0, 0)


@pytest.mark.parametrize("shared", ["object", "name", None])
def test_steps_share_a_limit_by_object_or_name(h, limited, shared):
    one = Limit(rate="1/m", name="api" if shared != "object" else None)
    other = one if shared == "object" else Limit(rate="1/m", name="api" if shared else "another")
    limited(h, one, name="First")[0](0)
    start, starts = limited(h, other, name="Second")
    start(1)
    h.advance(60)

    assert starts == [(1, 60 if shared else 0)]


def test_a_shared_limit_has_one_name_whichever_flow_a_worker_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "quota.py").write_text("from orchestrator import Limit\nAPI = Limit(concurrency=1)")
    flow = "from orchestrator import *\nfrom quota import API\nclass F(Flow):\n @step(limit=API)\n def go(s, c): ..."
    names = set()
    for module in ("quota_user_a", "quota_user_b"):
        (tmp_path / f"{module}.py").write_text(flow)
        importlib.invalidate_caches()
        names.add(importlib.import_module(module).API.name)
        del sys.modules[module], sys.modules["quota"]

    assert names == {"quota.API"}


def test_two_limits_of_one_name_must_agree(h, limited):
    limited(h, Limit(concurrency=1, name="api"), name="First")

    with pytest.raises(DefinitionError, match="'api'"):
        limited(h, Limit(concurrency=2, name="api"), name="Second")


def test_a_deploy_that_lowers_the_rate_takes_effect_at_once(flows, each, limited):
    start, _ = limited(each, Limit(rate="3/m", name="api"))
    for n in range(3):
        start(n)
        each.advance(10)
    del flows.engine.registry.flows["Call"]
    start, starts = limited(each, Limit(rate="1/m", name="api"))
    start(3, 4)
    each.advance(200)

    assert starts == [(3, 50), (4, 110)]


def test_a_step_that_is_given_another_limit_does_not_change_the_one_that_it_shared(flows, each, limited):
    shared = Limit(rate="1/m", name="api")
    moving, _ = limited(each, shared, name="Moving")
    staying, starts = limited(each, shared, name="Staying")
    moving(0, 1)
    staying(2, 3, 4)
    each.drain()
    del flows.engine.registry.flows["Moving"]
    limited(each, Limit(rate="100/m", name="roomy"), name="Moving")
    each.advance(300)

    assert starts == [(2, 120), (3, 180), (4, 240)]


def test_a_deploy_that_removes_the_limit_strands_nobody(flows, h, limited):
    start, _ = limited(h, Limit(concurrency=1))
    start(*range(4))
    occupy(h)
    h.drain()
    del flows.engine.registry.flows["Call"]
    limited(h, None)
    h.advance(30)

    assert flows.count(["status"]) == [{"status": "finished", "count": 4}]


def test_idle_keys_are_forgotten_but_a_window_that_is_still_open_is_not(flows, each, limited, rows):
    start, starts = limited(each, Limit(rate="1/d", key=lambda flow: flow.tenant))
    start(0, tenant="old")
    each.advance(timedelta(hours=23))
    start(1, tenant="new")
    each.advance(timedelta(hours=3))
    delete_expired(flows.engine)
    assert (rows("limits"), rows("tickets")) == (1, 1)

    start(2, tenant="new")
    each.advance(timedelta(days=1))
    assert starts[-1] == (2, 47 * 3600)


def test_a_key_that_raises_counts_against_its_own_run(flows, h, limited):
    start, starts = limited(h, Limit(concurrency=1, key=lambda flow: 1 / flow.n))
    bad, _ = start(0, 1)
    h.advance(5)

    assert numbers(starts) == [1]
    assert "call's limit raised ZeroDivisionError" in flows.get(bad).reason


@pytest.mark.parametrize(
    "options",
    [{}, {"concurrency": 0}, {"concurrency": 1.5}, {"rate": "0/s"}, {"rate": 10}, {"rate": "1/s", "key": "a"}],
)
def test_a_wrong_limit_is_refused(options):
    with pytest.raises(DefinitionError, match="Limit"):
        Limit(**options)


def test_a_reminder_comes_on_time_and_costs_no_place_in_the_line(flows, h):
    began, log = h.now, []

    @flows.register
    class Call(Flow):
        n: int

        @step(limit=Limit(rate="1/h"))
        def call(self, ctx):
            log.append((self.n, (h.now - began).total_seconds()))

        @call.after(600)
        def complain(self, ctx):
            log.append((f"late {self.n}", (h.now - began).total_seconds()))

    for n in range(3):
        flows.start(Call(n=n))
        h.advance(100)
    h.advance(timedelta(hours=5))

    assert log == [(0, 0), ("late 1", 700), ("late 2", 800), (1, 3600), (2, 7200)]
