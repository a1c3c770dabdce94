"""Runs in flight while the code changes. Two Orchestrators on one database are two deploys."""

import contextlib
import json

import pytest
import sqlalchemy as sa

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.testing import Harness
from orchestrator_stores.db.schema import runs


@pytest.fixture
def deploy(sqlite_url):
    clock = [None]

    @contextlib.contextmanager
    def running(*classes):
        flows = Orchestrator()
        for cls in classes:
            flows.register(cls)
        with Harness(flows, sqlite_url, now=clock[0]) as h:
            yield flows, h
            clock[0] = h.now

    return running


class Old(Flow, name="Order"):
    total: int = 5
    trail: list[str] = []

    @step
    def reserve(self, ctx):
        self.trail.append("reserve")

    @step(delay=3600)
    def ship(self, ctx):
        self.trail.append("ship")


@pytest.fixture
def sleeping(deploy):
    with deploy(Old) as (flows, h):
        run = flows.start(Old())
        h.drain()
    return run.id


def test_a_step_added_ahead_runs_and_one_added_behind_does_not(deploy, sleeping):
    class New(Flow, name="Order"):
        total: int
        trail: list[str]
        note: str = "new"

        @step
        def behind(self, ctx):
            self.trail.append("behind")

        @step(delay=1)
        def ship(self, ctx):
            self.trail.append("ship")

        @step
        def ahead(self, ctx):
            self.trail.append("ahead")

    with deploy(New) as (_, h):
        assert h.speedrun(sleeping).result == {"total": 5, "trail": ["reserve", "ship", "ahead"], "note": "new"}


def test_a_renamed_step_is_found_by_its_former_name(deploy, sleeping):
    class New(Flow, name="Order"):
        @step(was="ship")
        def dispatch(self, ctx):
            return ctx.finish("dispatched")

    with deploy(New) as (_, h):
        assert h.speedrun(sleeping).result == "dispatched"


class WithoutShip(Flow, name="Order"):
    @step
    def deliver(self, ctx):
        return ctx.finish("delivered")


def test_a_removed_step_parks_the_run_until_someone_names_another(deploy, sleeping):
    with deploy(WithoutShip) as (flows, h):
        h.advance(3600 + 590)
        assert flows.get(sleeping).status == "ready"
        h.advance(30)
        run = flows.get(sleeping)
        assert (run.status, run.error_type) == ("paused", "UnknownCode")
        assert "no step 'ship'" in run.reason
        flows.resume(sleeping, "deliver")
        assert h.speedrun(sleeping).result == "delivered"


def test_a_worker_without_the_flow_hands_the_run_back(deploy, sleeping):
    with deploy() as (flows, h):
        h.advance(3660)
        assert "does not have the flow 'Order'" in flows.get(sleeping).reason
    with deploy(Old) as (_, h):
        assert h.speedrun(sleeping).result["trail"] == ["reserve", "ship"]


def test_a_parked_run_resumes_when_its_code_is_back(deploy, sleeping):
    with deploy(WithoutShip) as (_, h):
        assert h.speedrun(sleeping).status == "paused"
    with deploy(Old) as (_, h):
        assert h.speedrun(sleeping).status == "finished"


def test_old_code_keeps_a_field_that_it_does_not_know(deploy):
    class New(Old, name="Order"):
        coupon: dict[str, float]

    with deploy(New) as (flows, _):
        run = flows.start(New(coupon={"off": 0.1}))
    with deploy(Old) as (_, h):
        assert h.speedrun(run.id).state == {"total": 5, "trail": ["reserve", "ship"], "coupon": {"off": 0.1}}


class InCents(Old, name="Order", version=2):
    @classmethod
    def upgrade(cls, version, state):
        return {**state, "total": state["total"] * 100}

    @step
    def invoice(self, ctx): ...


def test_upgrade_is_applied_once(deploy, sleeping):
    with deploy(InCents) as (_, h):
        run = h.speedrun(sleeping)
        assert (run.version, run.result["total"]) == (2, 500)


def test_an_old_worker_leaves_a_newer_version_alone(deploy):
    with deploy(InCents) as (flows, _):
        run = flows.start(InCents(total=500))
    with deploy(Old) as (flows, h):
        h.advance(60)
        assert flows.get(run.id).state["trail"] == []
        assert "version 1" in flows.get(run.id).reason
    with deploy(InCents) as (_, h):
        assert h.speedrun(run.id).result["total"] == 500


def test_a_new_version_without_upgrade_pauses_older_runs(deploy, sleeping):
    class New(Old, name="Order", version=2):
        pass

    with deploy(New) as (_, h):
        run = h.speedrun(sleeping)
        assert run.status == "paused"
        assert "no `upgrade`" in run.reason


def test_state_that_no_longer_fits_pauses_the_run_and_can_be_listed_and_cancelled(deploy, sleeping):
    class New(Old, name="Order"):
        address: str

    with deploy(New) as (flows, h):
        assert "address: Field required" in h.speedrun(sleeping).reason
        assert [run.state["total"] for run in flows.runs(status="paused")] == [5]
        assert flows.cancel(sleeping, force=True).status == "cancelled"


def test_a_flow_that_ignores_extra_fields_keeps_them_too(deploy):
    class Lenient(Old, name="Order"):
        model_config = {"extra": "ignore"}

    class New(Old, name="Order"):
        coupon: str

    with deploy(New) as (flows, _):
        run = flows.start(New(coupon="SPRING"))
    with deploy(Lenient) as (_, h):
        assert h.speedrun(run.id).state["coupon"] == "SPRING"


def reviewing(version=1, **options):
    class Review(Flow, version=version):
        @classmethod
        def upgrade(cls, version, state):
            return state

        @step(**options)
        def review(self, ctx):
            return ctx.finish(ctx.signal.name)

        @step(branch=True)
        def escalate(self, ctx):
            return ctx.finish("escalated")

    return Review


def waiting_in(deploy, cls):
    with deploy(cls) as (flows, h):
        return h.speedrun(flows.start(cls()).id).id


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("waits", [["approve", "reject"], ["reject"]])
def test_a_waiting_run_takes_a_signal_that_its_step_has_gained(deploy, version, waits):
    run_id = waiting_in(deploy, reviewing(wait_for="approve"))
    with deploy(reviewing(version, wait_for=waits)) as (flows, h):
        flows.signal(run_id, "reject")
        assert h.speedrun(run_id).result == "reject"


def test_old_code_is_not_run_for_an_event_that_it_does_not_wait_for(deploy):
    new = reviewing(wait_for=[Event("settled"), Event("declined")])
    run_id = waiting_in(deploy, new)
    with deploy(reviewing(wait_for=Event("settled"))) as (flows, h):
        flows.publish("declined")
        h.advance(60)
        assert "does not wait for 'declined'" in flows.get(run_id).reason
    with deploy(new) as (_, h):
        assert h.speedrun(run_id).result == "declined"


@pytest.mark.parametrize("removed", [True, False])
def test_code_without_the_deadline_does_not_fail_the_run(deploy, removed):
    with_deadline = reviewing(wait_for="approve", deadline=3600, on_deadline="escalate")
    run_id = waiting_in(deploy, with_deadline)
    with deploy(reviewing(wait_for="approve")) as (flows, h):
        h.advance(7200 if removed else 3660)
        if removed:
            assert (flows.get(run_id).status, flows.get(run_id).deadline_at) == ("waiting", None)
            flows.signal(run_id, "approve")
    with deploy(with_deadline) as (_, h):
        assert h.speedrun(run_id).result == ("approve" if removed else "escalated")


def test_a_signal_for_a_removed_step_does_not_answer_the_step_that_is_named_instead(deploy):
    class Small(Flow, name="Order"):
        @step(wait_for="approve")
        def review(self, ctx): ...

    class Large(Flow, name="Order"):
        @step(wait_for="approve")
        def audit(self, ctx): ...

    with deploy(Small) as (flows, h):
        run_id = flows.start(Small()).id
        h.drain()
        flows.signal(run_id, "approve")
    with deploy(Large) as (flows, h):
        h.advance(700)
        flows.resume(run_id, "audit")
        h.drain()
        assert (flows.get(run_id).status, flows.get(run_id).step) == ("waiting", "audit")


@pytest.mark.parametrize("column", ["memo", "memo2"])
def test_bookkeeping_that_a_newer_release_wrote_survives(flows, each, column):
    @flows.register
    class Waits(Flow):
        @step(wait_for=Event("go", key=lambda flow: 1))
        def wait(self, ctx): ...

    run, future = flows.start(Waits()), {"unheard_of": {"depth": [1]}, "unknown": 2}
    with flows.engine.database.connect() as connection:
        connection.execute(runs.update().values({column: json.dumps(future)}))
    flows.publish("go", key=1)
    assert each.speedrun(run.id).status == "finished"
    with flows.engine.database.connect() as connection:
        assert json.loads(connection.scalar(sa.select(runs.c[column]))).items() >= future.items()
