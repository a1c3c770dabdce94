"""Stale saves, turning a pipeline off, deleting it, and running a job's inputs again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from orchestrator import Orchestrator
from orchestrator.client.targets import RunTarget
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, UnknownFlow
from orchestrator.pipelines import PipelineChanged
from orchestrator.testing import Harness

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def giving(value):
    return f"tasks: [{{type: core/pass}}]\noutputs: [{{name: value, value: '{value}'}}]"


@pytest.fixture
def h(flows):
    with Harness(flows, now=NOON) as harness:
        yield harness


@pytest.fixture
def catalog(flows, h):
    return flows.pipelines


@pytest.mark.parametrize("change", [{"text": giving("theirs")}, {"active": False}, {"every": "1h"}, {"name": "Job"}])
def test_a_save_over_any_change_is_refused_with_the_current_pipeline(catalog, change):
    read = catalog.save("job", giving("first"))
    theirs = catalog.save("job", expect_revision=read.revision, **change)
    with pytest.raises(PipelineChanged) as caught:
        catalog.save("job", giving("mine"), active=True, expect_revision=read.revision)
    with pytest.raises(PipelineChanged):
        catalog.delete("job", expect_revision=read.revision)
    assert caught.value.current == theirs == catalog.get("job")


def test_turning_off_from_an_old_version_keeps_the_latest_text(catalog):
    catalog.save("job", giving("old"), every="1h")
    catalog.save("job", giving("new"))
    saved = catalog.set_active("job", False, expect_revision=catalog.get("job", 1).revision)
    assert (saved.active, saved.version, saved.text, saved.schedule) == (False, 2, giving("new"), "1h")


def test_the_next_time_is_that_of_an_active_schedule(catalog):
    catalog.save("job", giving(1))
    assert catalog.next_time("job") is None
    catalog.save("job", cron="0 9 * * *", timezone="Asia/Seoul")
    assert catalog.next_time("job") == NOON + timedelta(hours=12)
    catalog.set_active("job", False)
    assert catalog.next_time("job") is None


def test_a_pipeline_that_is_in_use_is_not_deleted(catalog, h):
    catalog.save("job", giving(1))
    job = catalog.start("job")
    with pytest.raises(InvalidTransition, match="has 1 live job"):
        catalog.delete("job")
    h.speedrun(job.id)
    catalog.save("caller", "tasks: [{type: each, list: [1], iteratee: {type: subflow, pipelineId: job}}]")
    with pytest.raises(InvalidTransition, match="subflow of 'caller'"):
        catalog.delete("job")
    catalog.set_active("caller", False)
    catalog.delete("job")
    assert [each.id for each in catalog.list()] == ["caller"]


def test_a_deleted_pipeline_starts_nothing_and_its_id_can_be_saved_again(flows, catalog, h):
    read = catalog.save("job", giving("old"), every="1h", name="Old")
    old = h.speedrun(catalog.start("job").id)
    catalog.delete("job")
    h.advance(7200)
    assert [run.id for run in flows.runs()] == [old.id]
    assert flows.get(old.id).result == {"value": "old"}
    with pytest.raises(UnknownFlow):
        catalog.start("job")
    with pytest.raises(PipelineChanged, match="deleted"):
        catalog.save("job", giving("stale"), expect_revision=read.revision)
    again = catalog.save("job", giving("new"), expect_version=0)
    assert (again.version, again.trigger, again.name) == (2, "manual", None)
    assert h.speedrun(catalog.start("job").id).result == {"value": "new"}


def test_a_job_of_an_inactive_or_deleted_pipeline_is_not_restarted(flows, catalog, h):
    catalog.save("job", giving(1))
    job = catalog.start("job")
    flows.cancel(job.id)
    h.drain()
    for stop, words in ((lambda id: catalog.set_active(id, False), "not active"), (catalog.delete, "deleted")):
        stop("job")
        for again in (flows.restart, catalog.rerun):
            with pytest.raises(InvalidTransition, match=words):
                again(job.id)


def test_two_saves_of_one_revision_have_one_winner_on_each_database(database_url):
    flows = Orchestrator(Celery(broker="memory://", set_as_current=False), database_url)
    flows.migrate()
    catalog = flows.pipelines
    read = catalog.save("job", giving(1), every="1h")

    def save(name):
        with contextlib.suppress(PipelineChanged):
            return catalog.save("job", name=name, expect_revision=read.revision)

    with ThreadPoolExecutor(4) as pool:
        (won,) = filter(None, pool.map(save, "abcd"))
    catalog.delete("job", expect_revision=won.revision)
    assert catalog.save("job", giving(2), expect_version=0).version == 2
    flows.engine.database.close()


def test_a_rerun_gives_the_latest_version_the_jobs_inputs_and_key(flows, catalog, h):
    catalog.save("job", giving("old ${n}"))
    old = catalog.start("job", {"n": 7}, key="order-7", context={"tenant": "a"})
    with pytest.raises(InvalidTransition, match="Cancel it first"):
        catalog.rerun(old.id)
    h.speedrun(old.id)
    catalog.save("job", giving("new ${n}"))
    seen = RunTarget(old.id, last_entry=0)
    new = catalog.rerun(old.id, by="ops", seen=seen)
    with pytest.raises(DuplicateRun):
        catalog.rerun(old.id)
    new = h.speedrun(new.id)
    assert (new.result, new.key, new.context) == ({"value": "new 7"}, "order-7", {"tenant": "a"})
    with pytest.raises(InvalidTransition, match="has been restarted by ops"):
        catalog.rerun(old.id, seen=seen)
    catalog.save("job", "inputs: [{name: region, required: true}]\n" + giving(1))
    with pytest.raises(InvalidInput, match="'region': it is required"):
        catalog.rerun(old.id)
