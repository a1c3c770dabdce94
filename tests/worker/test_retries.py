"""Errors, timeouts and crashes."""

import asyncio
import itertools

import pytest
from celery import Celery

from orchestrator import Flow, Orchestrator, Retry, step
from orchestrator.errors import NonRetryable, StepTimeout
from orchestrator.testing import Harness


def failing(flows, calls, error, **options):
    @flows.register
    class Failing(Flow):
        @step(**options)
        def call(self, ctx):
            calls.append(ctx.now)
            raise error

        @step
        def after(self, ctx): ...

    return flows.start(Failing())


def gaps(times):
    return [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(times)]


def test_the_default_is_one_retry_after_a_second_and_then_a_pause(flows, h, calls):
    run = h.speedrun(failing(flows, calls, ConnectionError("gateway down")).id)
    assert gaps(calls) == [1]
    assert (run.status, run.error_type) == ("paused", "ConnectionError")
    assert "gateway down" in run.reason
    entry = flows.history(run.id)[1]
    assert (entry.attempt, entry.outcome, entry.error) == (2, "error", "ConnectionError: gateway down")
    assert "raise error" in entry.traceback
    assert [type(error) for error in h.errors] == [ConnectionError] * 2


def test_backoff_grows_to_its_cap_across_the_horizon(flows, h, calls):
    h.speedrun(failing(flows, calls, OSError(), retry=Retry(max_retries=5, delay=10, backoff=3, max_delay=200)).id)
    assert gaps(calls) == [10, 30, 90, 200, 200]


def test_jitter_shortens_each_wait_by_up_to_half(flows, h, calls):
    h.speedrun(failing(flows, calls, OSError(), retry=Retry(max_retries=8, delay=100, jitter=True)).id)
    assert len(set(gaps(calls))) == 8
    assert all(50 <= gap <= 100 for gap in gaps(calls))


def test_backoff_does_not_overflow():
    assert Retry(max_retries=10_000, backoff=10).wait(9_999, "run") == 600


@pytest.mark.parametrize(
    ("then", "status"), [("pause", "paused"), ("fail", "failed"), ("cancel", "cancelled"), ("skip", "finished")]
)
def test_then_decides_what_follows_the_last_retry(flows, h, calls, then, status):
    assert h.speedrun(failing(flows, calls, OSError(), retry=Retry(then=then)).id).status == status
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("error", "retry", "attempts"),
    [
        (NonRetryable("stolen"), Retry(), 1),
        (KeyError(), Retry(on=(OSError,)), 1),
        (ConnectionError(), Retry(on=OSError), 2),
        (ConnectionError(), Retry(not_on=(ConnectionError,)), 1),
        (StepTimeout(), Retry(), 1),
        (StepTimeout(), Retry(on=(StepTimeout,)), 2),
    ],
)
def test_which_errors_are_retried(flows, h, calls, error, retry, attempts):
    h.speedrun(failing(flows, calls, error, retry=retry).id)
    assert len(calls) == attempts


def test_resume_gives_a_fresh_budget(flows, h, calls):
    run = h.speedrun(failing(flows, calls, OSError()).id)
    flows.resume(run.id)
    assert h.speedrun(run.id).status == "paused"
    assert [entry.attempt for entry in flows.history(run.id) if entry.kind == "attempt"] == [1, 2, 3, 4]


def test_a_flow_sets_the_retry_of_its_steps(flows, h):
    @flows.register
    class Strict(Flow, retry=Retry(max_retries=0, then="fail")):
        @step
        def only(self, ctx):
            raise OSError

    assert h.speedrun(flows.start(Strict()).id).status == "failed"


def test_a_late_result_is_refused(flows, h, outcomes):
    @flows.register
    class Slow(Flow):
        done: bool = False

        @step(timeout=30)
        def only(self, ctx):
            h.jump(31)
            self.done = True

    run = flows.start(Slow())
    assert h.messages[0].timeout == 30
    run = h.speedrun(run.id)
    assert (run.status, run.error_type, run.state) == ("paused", "StepTimeout", {"done": False})
    assert outcomes(run) == ["only timeout"]


def test_the_applications_time_limit_is_the_default_timeout(calls):
    app = Celery(set_as_current=False)
    app.conf.task_time_limit = 120
    flows = Orchestrator(app, "postgresql://unused")
    with Harness(flows) as h:
        failing(flows, calls, OSError())
        assert h.messages[0].timeout == 120


def charging(flows, calls, **options):
    @flows.register
    class Charging(Flow):
        @step(**options)
        def charge(self, ctx):
            calls.append(ctx.idempotency_key)

    return flows.start(Charging())


def test_a_crash_reruns_the_step_with_its_key_and_spends_no_retry(flows, each, calls, outcomes):
    h, run = each, charging(flows, calls, retry=Retry(max_retries=0, then="fail"))
    h.crash_next_step()
    h.drain()
    assert flows.get(run.id).status == "running"
    h.advance(30)
    assert outcomes(run) == ["charge crashed", "charge done"]
    assert calls == [calls[0]] * 2


def test_a_step_that_keeps_crashing_pauses_after_three_recoveries(flows, h, calls):
    run = charging(flows, calls)
    for _ in range(6):
        h.crash_next_step()
        h.advance(10)
        flows.repair()
    run = flows.get(run.id)
    assert (run.status, run.error_type, len(calls)) == ("paused", "WorkerLost", 4)


def test_at_most_once_pauses_after_a_crash(flows, h, calls):
    run = charging(flows, calls, recovery="pause")
    h.crash_next_step()
    run = h.speedrun(run.id)
    assert (run.status, len(calls)) == ("paused", 1)
    assert "whether its effect happened" in run.reason
    flows.skip(run.id)
    assert (h.speedrun(run.id).status, len(calls)) == ("finished", 1)


def test_at_most_once_pauses_after_an_error(flows, h, calls):
    assert h.speedrun(failing(flows, calls, OSError(), recovery="pause").id).status == "paused"
    assert len(calls) == 1


def test_stale_and_doubled_messages_change_nothing(flows, each, calls, outcomes):
    h, run = each, charging(flows, calls, delay=10)
    [message] = h.messages
    h.deliver(message)
    assert calls == []
    h.advance(10)
    h.deliver(message)
    assert outcomes(run) == ["charge done"]
    assert len(calls) == 1


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_lost_message_is_sent_again(flows, h, calls, by_hand):
    run = charging(flows, calls)
    assert h.lose_messages() == 1
    assert h.drain() == 0
    if by_hand:
        flows.repair()
    h.advance(0 if by_hand else 10)
    assert flows.get(run.id).status == "finished"


@pytest.mark.parametrize("error", [SystemExit(3), asyncio.CancelledError()])
@pytest.mark.parametrize(("retry", "status"), [(Retry(), "finished"), (Retry(on=OSError), "paused")])
def test_an_exit_or_a_stray_cancellation_is_retried_like_any_error(flows, h, error, retry, status):
    @flows.register
    class Exits(Flow):
        @step(retry=retry)
        def work(self, ctx):
            if ctx.attempt == 1:
                raise error

    assert h.speedrun(flows.start(Exits()).id).status == status
