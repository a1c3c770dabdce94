"""Every attempt and child of a run sees the Celery headers of its start, on workers and in the harness alike."""

import contextlib
import json
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from celery import Celery, signals
from sqlalchemy.orm import Session

from orchestrator import Orchestrator
from orchestrator.errors import InvalidInput
from orchestrator.testing import Harness
from tests import rig
from tests.system import tenants
from tests.system.tenants import acting_as


@pytest.fixture(autouse=True)
def _handlers():
    with tenants.handlers():
        yield


class OnWorkers:
    def __init__(self, stack, folder):
        self.broker = stack.enter_context(rig.RedisServer())
        self.url, self.folder = stack.enter_context(rig.postgres_database()), folder
        self.flows = tenants.build(self.broker.url, self.url)
        stack.callback(self.flows.engine.environment.sender.close)
        stack.callback(self.flows.engine.database.close)
        self.flows.migrate()
        env = {"TENANTS_WORKER": "1", "SHOP_FOLDER": folder}
        self.setup = stack.enter_context(rig.Setup("tests.system.tenants", self.broker, self.url, env=env))
        self.setup.start_worker()

    def reach(self, run, status="finished"):
        run = rig.eventually(lambda: self.flows.get(run.id), until=lambda r: r.status == status or r.status.ended)
        assert run.status == status, run.reason
        return run


class InHarness:
    def __init__(self, stack):
        self.flows = tenants.build(database="postgresql://unused")
        self.harness = stack.enter_context(Harness(self.flows))

    def reach(self, run, status="finished"):
        with acting_as("the test"):
            self.harness.advance(10)
        run = self.flows.get(run.id)
        assert run.status == status, run.reason
        return run


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield OnWorkers(stack, tmp_path_factory.mktemp("tenants"))


@pytest.fixture
def harness():
    with contextlib.ExitStack() as stack:
        yield InHarness(stack)


@pytest.fixture(params=["workers", "harness"])
def place(request):
    return request.getfixturevalue(request.param)


def start(place, name, flow, **options):
    with acting_as(name):
        return place.flows.start(flow, **options)


def seen(place, run):
    return place.reach(run).state["seen"]


def test_steps_and_retries_see_the_starters_tenant_and_nothing_that_an_earlier_step_set(place):
    runs = {name: start(place, name, tenants.Plain()) for name in ("acme", None, "globex", "initech")}

    assert {name: seen(place, run) for name, run in runs.items()} == {name: [name, name] for name in runs}


@pytest.mark.parametrize("starter", ["acme", None])
def test_a_signalled_step_does_not_run_as_the_signaller(place, starter):
    run = place.reach(start(place, starter, tenants.Approved()), "waiting")

    with acting_as("support"):
        place.flows.signal(run.id, "approval")

    assert seen(place, run) == [starter]


def test_children_have_their_parents_headers_and_those_of_their_signature(place):
    state = place.reach(start(place, "acme", tenants.Parent())).state

    assert state["answers"] == [["acme", None], ["acme", None], ["acme", "de"], ["lent", None]]
    assert state["seen"] == ["acme"]


def test_a_restart_does_not_run_as_the_operator(place):
    run = place.reach(start(place, "acme", tenants.Failing()), "failed")

    with acting_as("support"):
        again = place.flows.restart(run.id, step="mend")

    assert seen(place, again) == ["acme"]


def test_a_step_that_waited_under_a_limit_does_not_run_as_the_tenant_that_freed_it(workers):
    first = workers.reach(start(workers, "acme", tenants.Limited(gate="go")), "running")
    others = {name: workers.reach(start(workers, name, tenants.Limited()), "waiting") for name in ("globex", None)}

    (workers.folder / "go").touch()

    assert [seen(workers, run) for run in (first, *others.values())] == [["acme"], ["globex"], [None]]


def test_a_start_in_a_transaction_takes_the_tenant_of_the_call_and_not_of_the_commit(workers):
    with Session(sa.create_engine(workers.url, poolclass=sa.NullPool)) as session:
        run = start(workers, "acme", tenants.Limited(), session=session)
        with acting_as("globex"):
            session.commit()

    assert seen(workers, run) == ["acme"]


def test_a_timer_that_the_sweeper_sends_has_the_starters_tenant(workers):
    run = start(workers, "acme", tenants.Limited(), delay=3600)

    with workers.flows.engine.database.connect() as connection:
        connection.execute(
            sa.text("UPDATE orchestrator_runs SET due_at = now(), send_at = now() WHERE send_at > now()")
        )

    assert seen(workers, run) == ["acme"]


def test_a_start_without_a_broker_keeps_its_tenant_for_repair_and_for_the_worker_that_takes_it(workers):
    cut_off = tenants.build(f"redis://127.0.0.1:{rig.free_port()}", workers.url)
    with acting_as("acme"):
        taken = cut_off.start(tenants.Limited())
        repaired = cut_off.start(tenants.Limited(), queue="unserved")
    cut_off.engine.database.close()
    assert seen(workers, taken) == ["acme"]

    with acting_as("support"):
        workers.flows.repair()

    sent = [json.loads(text)["headers"] for text in workers.broker.client.lrange("unserved", 0, -1)]
    assert [(headers["root_id"], headers["tenant"]) for headers in sent] == [(repaired.id, "acme")]


def test_a_run_that_was_stored_without_headers_passes_on_those_of_its_own_message(workers):
    run = start(workers, None, tenants.Plain(), delay=3600)
    due = "UPDATE orchestrator_runs SET due_at = now(), send_at = NULL, resend_at = now() + '1 h' WHERE id = :id"
    with workers.flows.engine.database.connect() as connection:
        fence = connection.scalar(sa.text(f"{due} RETURNING fence"), {"id": run.id})

    with acting_as("acme"):
        workers.setup.app.send_task("orchestrator.step", kwargs={"run_id": run.id, "fence": fence})

    assert seen(workers, run) == ["acme", "acme"]


def test_a_scheduled_run_has_no_tenant(harness):
    harness.flows.schedule(tenants.Limited, every=5)

    with acting_as("the test"):
        harness.harness.advance(6)

    assert [run.state["seen"] for run in harness.flows.runs()] == [[None]]


def test_headers_that_an_applications_own_send_task_adds_are_kept_with_their_types():
    at, heard = datetime(2030, 1, 2, tzinfo=UTC), []

    class Stamping(Celery):
        def send_task(self, *args, **options):
            return super().send_task(*args, headers={"asked_at": at}, **options)

    def hear(task, **_):
        heard.append(task.request.headers)

    flows = Orchestrator(Stamping(set_as_current=False), "postgresql://unused")
    flows.register(tenants.Child)
    signals.before_task_publish.disconnect(tenants.put_tenant)
    signals.task_prerun.connect(hear)
    with Harness(flows) as h:
        flows.start(tenants.Child())
        h.drain()
    signals.task_prerun.disconnect(hear)

    assert heard == [{"asked_at": at}]


def test_a_header_that_cannot_be_stored_refuses_the_start(harness):
    with pytest.raises(InvalidInput, match="Celery headers"):
        start(harness, object(), tenants.Plain())

    assert harness.flows.runs() == []
