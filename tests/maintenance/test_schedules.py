"""`flows.schedule`."""

import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import Flow, Retry, step
from orchestrator.authoring.timetables import Every, Schedule
from orchestrator.errors import DefinitionError, UnknownFlow
from orchestrator.maintenance.scheduling import Scheduler
from orchestrator.runtime.live import Live
from tests.rig import eventually

HOUR = timedelta(hours=1)


@pytest.fixture
def Job(flows):
    @flows.register
    class Job(Flow, retry=Retry(max_retries=0)):
        takes: float = 0
        does: str = "nothing"

        @step(delay=lambda flow: flow.takes)
        def work(self, ctx):
            if self.does == "spawn":
                return ctx.spawn([Job(does="raise"), Job(takes=5400), Job()], limit=2)
            if self.does == "raise":
                raise ConnectionError
            return ctx.finish(ctx.scheduled_for)

    return Job


def fired(flows, name="Job"):
    """The due times of a schedule's runs, as hours and minutes in UTC. The harness begins at 12:00."""
    return [f"{run.scheduled_for:%H:%M}" for run in flows.runs(limit=None)[::-1] if run.schedule == name]


def described(flows):
    return {schedule["name"]: schedule for schedule in flows.dump()["schedules"]}


def deploy(flows, flow, **options):
    flows.engine.schedules.clear()
    flows.schedule(flow, **options)


def test_cron_starts_one_run_at_each_due_time(flows, each, Job):
    flows.schedule(Job, cron="30 * * * *")
    each.advance(3 * HOUR)

    assert fired(flows) == ["12:30", "13:30", "14:30"]
    last = flows.runs()[0]
    assert (last.created_at, last.result) == (last.scheduled_for, "2030-01-07T14:30:00Z")
    assert (described(flows)["Job"]["next_at"], described(flows)["Job"]["last_run_id"]) == (
        "2030-01-07T15:30:00Z",
        last.id,
    )


def test_cron_follows_celerys_time_zone_even_if_that_is_set_later(flows, app, h, Job):
    flows.schedule(Job, cron="0 9 * * *")
    flows.schedule(Job, cron="0 9 * * *", name="own", timezone="America/Chicago")
    app.conf.timezone = "America/New_York"
    h.advance(6 * HOUR)

    assert (fired(flows), fired(flows, "own")) == (["14:00"], ["15:00"])


def test_an_interval_keeps_its_rhythm_through_downtime_and_restarts(flows, each, Job):
    flows.schedule(Job, every=HOUR)
    each.advance(1.5 * HOUR)
    each.jump(2.75 * HOUR)
    Scheduler(flows.engine).fire_due()
    each.advance(HOUR)

    assert fired(flows) == ["13:00", "16:00", "17:00"]


@pytest.mark.parametrize(("hours", "expected"), [(2, "14:00"), (-2, "10:00")])
def test_a_fixed_time_runs_once_even_if_it_passed_before_the_deploy(flows, each, Job, hours, expected):
    flows.schedule(Job, at=each.now + hours * HOUR)
    each.advance(5 * HOUR)
    Scheduler(flows.engine).fire_due()

    assert fired(flows) == [expected]
    assert described(flows)["Job"]["next_at"] is None


def test_a_fixed_time_may_take_its_zone_from_timezone(flows, h, Job):
    flows.schedule(Job, at=datetime(2030, 1, 7, 9), timezone="America/New_York")
    h.advance(5 * HOUR)

    assert fired(flows) == ["14:00"]


def test_a_function_may_take_the_due_time(flows, h, Job):
    flows.schedule(lambda due: Job(does=f"{due:%H}"), name="dated", every=HOUR)
    flows.schedule(lambda tenant="a": Job(does=tenant), name="bound", every=HOUR)
    h.advance(HOUR)

    assert {run.schedule: run.state["does"] for run in flows.runs()} == {"dated": "13", "bound": "a"}


@pytest.mark.parametrize(("catch_up", "expected"), [(False, ["15:00"]), (True, ["13:00", "14:00", "15:00"])])
@pytest.mark.parametrize("overlap", ["skip", "allow"])
def test_after_downtime_the_latest_missed_time_runs_or_with_catch_up_all(flows, h, Job, catch_up, expected, overlap):
    flows.schedule(Job, cron="0 * * * *", catch_up=catch_up, overlap=overlap)
    h.drain()
    h.jump(3.5 * HOUR)
    h.drain()

    assert fired(flows) == expected


def test_missed_times_that_may_not_overlap_take_turns(flows, each, Job):
    flows.schedule(lambda: Job(takes=600), name="Job", cron="0 * * * *", catch_up=True)
    each.drain()
    each.jump(3.25 * HOUR)
    each.advance(HOUR)

    assert [f"{run.created_at:%H:%M}" for run in flows.runs()[::-1]] == ["15:15", "15:25", "15:35", "16:00"]
    assert described(flows)["Job"]["skips"] == 0


@pytest.mark.parametrize("catch_up", [False, True])
def test_a_time_is_skipped_and_recorded_while_the_last_run_is_going(flows, each, Job, catch_up):
    flows.schedule(lambda: Job(takes=5400), name="Job", every=HOUR, catch_up=catch_up)
    each.advance(3.5 * HOUR)

    assert fired(flows) == ["13:00", "15:00"]
    schedule = described(flows)["Job"]
    assert (schedule["skips"], schedule["last_skipped_at"]) == (1, "2030-01-07T14:00:00Z")
    (note,) = [entry for entry in flows.history(flows.runs()[-1].id) if entry.outcome == "overlapped"]
    assert "2030-01-07T14:00" in note.detail


def test_overlap_can_be_allowed(flows, h, Job):
    flows.schedule(lambda: Job(takes=5400), name="Job", every=HOUR, overlap="allow")
    h.advance(3 * HOUR)

    assert fired(flows) == ["13:00", "14:00", "15:00"]


def test_a_paused_run_blocks_nothing(flows, h, Job):
    flows.schedule(lambda: Job(does="raise"), name="Job", every=HOUR)
    h.advance(2 * HOUR)

    assert fired(flows) == ["13:00", "14:00"]


def test_a_run_blocks_nothing_once_it_waits_only_for_paused_children(flows, each, Job):
    flows.schedule(lambda: Job(does="spawn"), name="Job", every=HOUR)
    each.advance(3 * HOUR)

    assert fired(flows) == ["13:00", "15:00"]


def test_a_restarted_run_still_belongs_to_its_schedule(flows, h, Job):
    flows.schedule(lambda: Job(takes=5400), name="Job", every=HOUR)
    h.advance(HOUR)
    flows.restart(flows.cancel(flows.runs()[0].id).id)
    h.advance(HOUR)

    assert fired(flows) == ["13:00", "13:00"]
    assert described(flows)["Job"]["skips"] == 1


def test_a_worker_that_loses_the_race_starts_nothing(flows, each, Job):
    rivals = [Scheduler(flows.engine)]

    def make():
        if rivals:
            rivals.pop().fire_due()
        return Job()

    flows.schedule(make, name="Job", every=HOUR, overlap="allow")
    each.advance(2 * HOUR)

    assert (fired(flows), rivals) == (["13:00", "14:00"], [])


def test_a_schedule_removed_from_the_code_stops(flows, h, Job):
    flows.schedule(Job, every=HOUR)
    h.advance(HOUR)
    flows.engine.schedules.clear()
    h.advance(3 * HOUR)

    assert (fired(flows), described(flows)) == (["13:00"], {})


def test_a_changed_timetable_counts_from_the_deploy(flows, each, Job):
    flows.schedule(Job, cron="0 0 * * *", catch_up=True)
    each.advance(3.25 * HOUR)
    deploy(flows, Job, cron="0 * * * *", catch_up=True)
    each.advance(HOUR)

    assert fired(flows) == ["16:00"]


def test_pruning_a_schedules_runs_does_not_fire_them_again(flows, h, Job):
    flows.schedule(Job, every=HOUR, catch_up=True)
    h.advance(2.5 * HOUR)
    assert flows.prune(0) == 2
    Scheduler(flows.engine).fire_due()

    assert fired(flows) == []


@pytest.mark.parametrize(("fault", "error"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit")])
def test_a_function_that_raises_is_tried_again_and_holds_up_no_other(flows, h, Job, fault, error):
    broken = [True]
    flows.schedule(lambda: fault() if broken else Job(), name="fragile", every=HOUR)
    flows.schedule(Job, every=HOUR)
    h.advance(HOUR + timedelta(seconds=40))
    assert (fired(flows), fired(flows, "fragile")) == (["13:00"], [])
    assert error in described(flows)["fragile"]["error"]

    broken.clear()
    h.advance(30)
    assert (fired(flows, "fragile"), described(flows)["fragile"]["error"]) == (["13:00"], None)


def test_a_function_that_hangs_holds_up_no_sweep_and_its_late_flow_is_started(flows, h, Job, monkeypatch):
    answer, calls = threading.Event(), []

    def slow(due):
        calls.append(due)
        answer.wait(20)
        return Job()

    flows.schedule(slow, name="slow", every=HOUR, overlap="allow")
    flows.schedule(Job, every=HOUR, overlap="allow")
    scheduler = Scheduler(flows.engine)
    with monkeypatch.context() as patch:
        patch.setattr(flows.engine, "environment", Live(flows.engine))
        flows.engine.environment.sender, flows.engine.environment.reaches_workers = h, True
        for _ in range(3):
            scheduler.fire_due()
            h.jump(HOUR)
        assert (fired(flows), fired(flows, "slow"), len(calls)) == (["13:00", "14:00"], [], 1)
        assert "has not returned" in described(flows)["slow"]["error"]

        answer.set()
        eventually(lambda: h.jump(1) or scheduler.fire_due() or len(fired(flows, "slow")) == 2)

    assert (fired(flows, "slow"), described(flows)["slow"]["error"]) == (["13:00", "15:00"], None)


def test_a_broken_source_of_stored_schedules_holds_up_none_in_the_code(flows, h, Job, caplog):
    flows.engine.schedule_sources.append(lambda: 1 / 0)
    flows.schedule(Job, every=HOUR)
    h.advance(HOUR)

    assert fired(flows) == ["13:00"]
    assert "Could not read stored schedules" in caplog.text


def test_a_worker_seldom_asks_for_stored_schedules_but_never_fires_a_withdrawn_one(flows, h, Job, monkeypatch):
    stored, asked = [Schedule("Job", lambda due: Job(), Every(timedelta(seconds=62)), "allow")], []
    flows.engine.schedule_sources[:] = [lambda: asked.append(h.now) or list(stored)]
    scheduler = Scheduler(flows.engine)
    with monkeypatch.context() as patch:
        patch.setattr(flows.engine, "environment", Live(flows.engine))
        flows.engine.environment.sender, flows.engine.environment.reaches_workers = h, True
        for second in range(130):
            if second == 124:
                stored.clear()
            scheduler.fire_due()
            h.jump(1)

    assert fired(flows) == ["12:01"]
    assert len(asked) <= 130 / 5 + 3


async def _coroutine(): ...


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "exactly one"),
        ({"cron": "@daily", "every": 60}, "exactly one"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 31 2 *"}, "not a cron expression"),
        ({"cron": 5}, "not text"),
        ({"cron": "@daily", "timezone": "America/New_Yrok"}, "America/New_York"),
        ({"every": 0.1}, "at least a second"),
        ({"every": "1h"}, "seconds or a timedelta"),
        ({"at": datetime(2030, 1, 1)}, "tzinfo"),
        ({"every": 60, "overlap": "queue"}, "'skip', 'allow'"),
        ({"every": 60, "flow": lambda: None}, "needs a name"),
        ({"every": 60, "flow": "Job", "name": "a"}, "Flow class or a function"),
        ({"every": 60, "flow": _coroutine, "name": "a"}, "plain one"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "name": "taken"}, "Two schedules"),
    ],
)
def test_a_wrong_schedule_is_refused_at_import(flows, Job, options, complaint):
    flows.schedule(Job, every=60, name="taken")

    with pytest.raises(DefinitionError, match=complaint):
        flows.schedule(**{"flow": Job, **options})


def test_a_class_must_be_registered_and_need_no_arguments(flows):
    class Report(Flow):
        @step
        def write(self, ctx): ...

    class Dated(Report):
        day: str

    with pytest.raises(UnknownFlow, match="not registered"):
        flows.schedule(Report, every=60, name="report")
    with pytest.raises(DefinitionError, match="Dated needs day"):
        flows.schedule(flows.register(Dated), every=60)
