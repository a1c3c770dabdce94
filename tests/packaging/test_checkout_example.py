"""examples/checkout.py on prefork workers, Redis and PostgreSQL."""

import pytest
from celery import Celery

from examples.checkout import Checkout
from orchestrator import Orchestrator
from orchestrator.errors import RunFailed
from tests.rig import eventually

PATIENCE = 120
SHORT_LEASE = {"ORCHESTRATOR_LEASE": "6", "ORCHESTRATOR_HEARTBEAT": "1"}


@pytest.fixture
def flows(redis_server, postgres_url):
    with Celery(broker=redis_server.url, set_as_current=False) as app:
        made = Orchestrator(app, postgres_url)
        made.register(Checkout)
        made.migrate()
        yield made
        made.engine.database.close()


@pytest.fixture
def setup(make_setup, redis_server, postgres_url):
    return make_setup("examples.checkout", redis_server, postgres_url)


def story(flows, run):
    return [f"{entry.hook or entry.step} {entry.outcome}" for entry in flows.history(run.id)]


def test_it_completes_and_a_declined_card_releases_the_stock(flows, setup):
    setup.start_worker()
    paid, declined = flows.start(Checkout(order_id=1)), flows.start(Checkout(order_id=2, total=5000))
    assert flows.result(paid.id, PATIENCE)["tracking"] == "parcel-1"
    assert story(flows, paid) == ["reserve_stock done", "charge error", "charge done", "pack done", "ship finished"]
    _, failed, charged, packed, shipped = flows.history(paid.id)
    assert (charged.started_at - failed.ended_at).total_seconds() >= 1
    assert (shipped.started_at - packed.ended_at).total_seconds() >= 2
    with pytest.raises(RunFailed, match="declined"):
        flows.result(declined.id, PATIENCE)
    assert flows.get(declined.id).state["reservation"] is None


def test_it_completes_when_its_worker_is_killed_in_mid_step(flows, setup):
    worker = setup.start_worker(env=SHORT_LEASE)

    def killed_while_packing():
        run = flows.start(Checkout(order_id=1, packing_seconds=1))
        eventually(
            lambda: flows.get(run.id),
            until=lambda now: (now.step, now.status) == ("pack", "running") or now.step == "ship",
        )
        worker.freeze()
        # On a loaded machine the step may have ended first.
        if (now := flows.get(run.id)).step == "pack":
            worker.kill()
            return now
        worker.thaw()

    run = eventually(killed_while_packing, PATIENCE)
    worker.start()
    assert flows.result(run.id, PATIENCE)["charge_id"] == run.state["charge_id"]
    assert story(flows, run)[2:] == ["charge done", "pack crashed", "pack done", "ship finished"]


def test_it_completes_when_redis_is_flushed(flows, setup, redis_server):
    unsent = flows.start(Checkout(order_id=1))
    eventually(lambda: redis_server.client.llen("celery"))
    redis_server.flush()
    setup.start_worker()
    under_way = flows.start(Checkout(order_id=2))
    eventually(lambda: flows.get(under_way.id).step in ("pack", "ship"))
    redis_server.flush()
    for run in (unsent, under_way):
        assert flows.result(run.id, PATIENCE)["tracking"] == f"parcel-{run.state['order_id']}"
        assert story(flows, run) == ["reserve_stock done", "charge error", "charge done", "pack done", "ship finished"]
