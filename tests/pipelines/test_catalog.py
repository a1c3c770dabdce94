"""Saving pipelines: ids, versions, triggers, and what a job costs."""

import json
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from celery import Celery

from orchestrator import Flow, Orchestrator, step
from orchestrator.errors import InvalidInput, InvalidTransition, UnknownFlow
from orchestrator.pipelines import InvalidPipeline, catalog
from orchestrator.pipelines.naming import checked_id, id_for
from orchestrator.testing import Harness

PASS = "tasks: [{type: core/pass}]"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def giving(value):
    return f"tasks: [{{type: time/sleep, duration: 1h}}]\noutputs: [{{name: value, value: {value}}}]"


def another(**settings):
    return Orchestrator(Celery(broker="memory://", set_as_current=False), "sqlite:///unused.db", **settings)


@pytest.fixture
def h(flows):
    with Harness(flows, now=NOON) as harness:
        yield harness


def test_a_job_keeps_the_version_that_it_started_with(flows, h):
    flows.pipelines.save("job", giving("old"), by="ops")
    old = flows.pipelines.start("job")
    h.drain()
    assert flows.pipelines.save("job", giving("new")).version == 2
    new = flows.pipelines.start("job")
    assert [h.speedrun(job.id).result["value"] for job in (old, new)] == ["old", "new"]
    assert flows.pipelines.get("job", 1).text == giving("old")
    assert [(each.version, each.saved_by) for each in flows.pipelines.versions("job")] == [(2, None), (1, "ops")]


def test_a_refused_save_changes_nothing(flows, h):
    flows.pipelines.save("job", PASS)
    with pytest.raises(InvalidPipeline):
        flows.pipelines.save("job", "tasks: []", name="changed")
    with pytest.raises(InvalidTransition, match="at version 1, not 0"):
        flows.pipelines.save("job", PASS, expect_version=0)
    with pytest.raises(InvalidInput, match="cron expression"):
        flows.pipelines.save("other", PASS, cron="never")
    assert [(each.id, each.version, each.name) for each in flows.pipelines.list()] == [("job", 1, None)]


def test_settings_that_are_left_out_stay_and_empty_text_clears_one(flows, h):
    flows.pipelines.save("job", PASS, name="Job", description="Does nothing", every="1h")
    saved = flows.pipelines.save("job", description="", active=False)
    assert (saved.version, saved.name, saved.description, saved.schedule, saved.text) == (1, "Job", None, "1h", PASS)
    with pytest.raises(InvalidTransition, match="not active"):
        flows.pipelines.start("job")


def test_concurrent_saves_each_get_a_version(database_url):
    flows = Orchestrator(database=database_url)
    flows.migrate()
    pipelines = flows.pipelines
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(lambda number: pipelines.save("job", giving(number), every="1h"), range(12)))
        # The first saves of an id are those that race to make its row.
        firsts = list(pool.map(lambda number: pipelines.save(f"new{number // 4}", PASS, every="1h"), range(80)))
    assert sorted(each.version for each in firsts) == sorted([1, 2, 3, 4] * 20)
    assert sorted(each.version for each in saved) == list(range(1, 13))
    assert [pipelines.get("job", each.version).text for each in saved] == [giving(number) for number in range(12)]
    flows.engine.database.close()


@pytest.mark.parametrize("given", ["", "a b", "a/b", "a#1", "..", "x" * 201, "a\0", "\ud800", None, 7])
def test_a_wrong_id_is_refused(flows, h, given):
    with pytest.raises(InvalidInput, match="cannot be a pipeline's id"):
        flows.pipelines.save(given, PASS)


def test_an_id_is_the_same_however_a_file_system_spells_it():
    assert id_for(unicodedata.normalize("NFD", "flows/월말 정산.yaml")) == checked_id("월말-정산")


def test_an_unknown_id_gets_the_nearest(flows, h):
    flows.pipelines.save("invoice", PASS)
    with pytest.raises(UnknownFlow, match="Did you mean 'invoice'"):
        flows.pipelines.start("invoce")


def test_a_file_runs_right_as_people_save_it(flows, h):
    text = """\ufeffx-patient: &patient {timeout: 5m, retry: 2}
inputs: [{name: 답, type: String, label: 대답}]
tasks:
  - <<: *patient
    type: switch
    expression: ${답}
    output: 결과
    cases:
      - key: no
        value: 아니요
      - key: 1
        value: |
          하나
outputs: [{name: 결과, value: "${결과}"}]
"""
    flows.pipelines.save("설문", text.replace("\n", "\r\n").encode())
    jobs = [flows.pipelines.start("설문", {"답": answer}) for answer in ("no", "1")]
    assert [h.speedrun(job.id).result["결과"] for job in jobs] == ["아니요", "하나\n"]


def test_the_engines_limits_apply_to_saving_but_not_to_a_saved_version(flows, h):
    strict = another(max_pipeline_bytes=20)
    flows.pipelines.save("job", PASS)
    with Harness(strict, flows.engine.database.url) as other:
        with pytest.raises(InvalidPipeline, match="limit of 20 bytes"):
            strict.pipelines.save("job", PASS)
        assert other.speedrun(strict.pipelines.start("job").id).status == "finished"


def test_a_worker_without_the_handler_leaves_the_task_to_one_that_has_it(flows, h, notes):
    flows.pipelines.save("job", "tasks: [{type: core/pass}, {type: note, text: new}]")
    job, old = flows.pipelines.start("job"), another()
    with Harness(old, flows.engine.database.url, now=NOON) as old_worker:
        old_worker.advance(10)
        assert "does not have the handler 'note'" in old.get(job.id).reason
    h.advance(60)
    assert (flows.get(job.id).status, notes) == ("finished", ["new"])


@pytest.mark.parametrize("output", ["", ", output: hello"])
def test_a_parameter_called_name_is_one_to_a_worker_without_its_handler_too(flows, h, output):
    greeted = []
    flows.handler("greet")(lambda name: greeted.append(name))
    flows.pipelines.save("job", f"tasks: [{{type: parallel, tasks: [{{type: greet, name: '${{who}}'{output}}}]}}]")
    job, old = flows.pipelines.start("job", {"who": "ops"}), another()
    with Harness(old, flows.engine.database.url, now=NOON) as old_worker:
        old_worker.advance(flows.engine.settings.resend_after + 10)
        assert len(old.runs(parent=job.id)) == 1
    h.advance(timedelta(hours=1))
    assert (flows.get(job.id).status, greeted) == ("finished", ["ops"])


def test_each_harness_has_its_own_versions(flows):
    for value in ("first", "second"):
        with Harness(flows) as h:
            flows.pipelines.save("job", giving(value))
            assert h.speedrun(flows.pipelines.start("job").id).result == {"value": value}


def test_a_python_flow_spawns_pipelines(flows, h):
    @flows.register
    class Parent(Flow):
        @step
        def fan_out(self, ctx):
            return ctx.spawn([flows.pipelines.seed("job", {"n": n}) for n in (1, 2)])

        @step
        def join(self, ctx):
            return ctx.finish(ctx.results)

    flows.pipelines.save("job", giving("'${n}'"))
    assert h.speedrun(flows.start(Parent()).id).result == [{"value": 1}, {"value": 2}]


def test_a_task_costs_the_same_however_long_its_job_is(flows, h, monkeypatch):
    parses, parse, written = [], catalog.compile_pipeline, []
    monkeypatch.setattr(catalog, "compile_pipeline", lambda *given: parses.append(1) or parse(*given))
    sa.event.listen(
        flows.engine.database.engine, "before_cursor_execute", lambda *given: written.append(len(str(given[3])))
    )
    costs = {}
    for count in (20, 200):
        tasks = [{"type": "core/var", "value": "${n + 1}", "output": "n"}] * count
        flows.pipelines.save("job", json.dumps({"tasks": tasks}))
        job = flows.pipelines.start("job", {"n": 0})
        written.clear()
        assert h.drain() == count
        costs[count] = (len(written), sum(written))
        assert flows.get(job.id).state == {"inputs": {"n": 0}, "variables": {"n": count}}
    assert all(large <= 10.1 * small for small, large in zip(costs[20], costs[200], strict=True))
    assert len(parses) == 2


def due_times(flows):
    return [f"{job.scheduled_for:%d %H:%M:%S}" for job in reversed(flows.runs())]


@pytest.mark.parametrize(
    ("trigger", "times"),
    [
        ({"cron": "30 13 * * *"}, ["01 13:30:00", "02 13:30:00"]),
        ({"cron": "15 0/30 13 ? * TUE#1"}, ["01 13:00:15", "01 13:30:15"]),
        ({"cron": "0 9 * * *", "timezone": "Asia/Seoul"}, ["02 00:00:00", "03 00:00:00"]),
        ({"every": "20h"}, ["02 08:00:00", "03 04:00:00"]),
        ({"every": timedelta(hours=30)}, ["02 18:00:00"]),
        ({"at": "2030-01-02 09:00", "timezone": "Asia/Seoul"}, ["02 00:00:00"]),
        ({"at": NOON + timedelta(hours=1)}, ["01 13:00:00"]),
    ],
)
def test_a_trigger_starts_jobs(flows, h, trigger, times):
    flows.pipelines.save("job", PASS, **trigger)
    h.advance(timedelta(days=2))
    assert due_times(flows) == times
    assert {job.status for job in flows.runs()} == {"finished"}


@pytest.mark.parametrize("stop", [{"active": False}, {"manual": True}])
def test_a_stopped_schedule_makes_up_for_nothing_when_it_is_back(flows, h, stop):
    flows.pipelines.save("job", PASS, cron="0 * * * *")
    h.advance(timedelta(minutes=90))
    flows.pipelines.save("job", **stop)
    h.advance(timedelta(hours=3))
    flows.pipelines.save("job", active=True, cron="0 * * * *")
    h.advance(timedelta(hours=1))
    assert due_times(flows) == ["01 13:00:00", "01 17:00:00"]


def test_saving_again_neither_repeats_a_fixed_time_nor_moves_an_interval(flows, h):
    for _ in range(3):
        flows.pipelines.save("once", PASS, at="2030-01-01T12:10:00Z")
        flows.pipelines.save("hourly", PASS, every="1h")
        h.advance(timedelta(minutes=25))
    assert due_times(flows) == ["01 12:10:00", "01 13:00:00"]


@pytest.mark.parametrize(
    ("trigger", "cause"),
    [
        ({"every": "60000"}, "has no unit"),
        ({"every": "10ms"}, "at least a second"),
        ({"cron": "0 0 0 1-7 * MON"}, "MON#1"),
        ({"cron": "0 9 * * *", "timezone": "Asia/Soul"}, "Did you mean 'Asia/Seoul'"),
        ({"at": "2029-01-01T00:00:00"}, "has passed"),
        ({"at": "01/02/2031"}, "not a date and time"),
        ({"at": "0001-01-01T00:00:00+09:00"}, "schedule is wrong"),
        ({"cron": "* * * * *", "every": "1h"}, "one trigger"),
    ],
)
def test_a_wrong_trigger_is_refused(flows, h, trigger, cause):
    with pytest.raises(InvalidInput, match=cause):
        flows.pipelines.save("job", PASS, **trigger)


def test_a_scheduled_pipeline_cannot_gain_an_input_that_nobody_would_send(flows, h):
    flows.pipelines.save("job", PASS, every="1h")
    with pytest.raises(InvalidInput, match=r"needs a default\. Input 'day'"):
        flows.pipelines.save("job", f"inputs: [{{name: day, required: true}}]\n{PASS}")


def test_a_trigger_is_checked_against_a_version_that_is_saved_meanwhile(flows, h, monkeypatch):
    flows.pipelines.save("job", PASS)
    transaction = flows.engine.database.transaction

    def after_a_rival():
        monkeypatch.undo()
        flows.pipelines.save("job", f"inputs: [{{name: day, required: true}}]\n{PASS}")
        return transaction()

    monkeypatch.setattr(flows.engine.database, "transaction", after_a_rival)
    with pytest.raises(InvalidInput, match="needs a default"):
        flows.pipelines.save("job", every="1h")
