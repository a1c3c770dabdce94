"""examples/orders, through its HTTP routes."""

import importlib
import sys
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from examples.orders.models import Base, Notice
from orchestrator.testing import Harness
from tests.rig import Process, eventually, free_port, listening

HEADERS = {"Authorization": "Bearer letmein"}


@pytest.fixture
def example(sqlite_url, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_DATABASE", sqlite_url)
    monkeypatch.setenv("SHOP_TOKEN", "letmein")
    module = importlib.import_module("examples.orders.api")
    yield module
    module.engine.dispose()
    del sys.modules["examples.orders.api"], sys.modules["examples.orders.shop"]


def pay(client, order, succeeded=True):
    payment_id = eventually(lambda: client.get(order).json()["payment_id"])
    news = {"event_id": f"evt_{payment_id}", "payment_id": payment_id, "succeeded": succeeded}
    client.post("/webhooks/payments", json=news).raise_for_status()


def place(client, cents):
    return f"/orders/{client.post('/orders', json={'total_cents': cents}).json()['id']}"


@pytest.fixture
def shop(example):
    Base.metadata.create_all(example.engine)
    client = TestClient(example.api, headers=HEADERS)
    with Harness(example.flows, example.engine) as h:

        def paid_order(cents, succeeded=True):
            order = place(client, cents)
            h.drain()
            pay(client, order, succeeded)
            h.drain()
            return order

        def teams():
            with example.engine.connect() as connection:
                return connection.scalars(sa.select(Notice.team).order_by(Notice.id)).all()

        def status(order):
            h.drain()
            return client.get(order).json()["status"]

        yield SimpleNamespace(client=client, h=h, paid_order=paid_order, teams=teams, status=status)


def test_a_small_order_ships_once_paid_and_a_declined_one_is_cancelled(shop):
    orders = [shop.paid_order(100), shop.paid_order(100, succeeded=False)]
    assert ([shop.status(order) for order in orders], shop.teams()) == (["shipped", "cancelled"], [])


def test_an_unpaid_order_is_cancelled_after_a_day(shop):
    order = place(shop.client, 100)
    shop.h.advance(timedelta(hours=23))
    assert shop.status(order) == "placed"
    shop.h.advance(timedelta(hours=1))
    assert shop.status(order) == "cancelled"


def test_a_webhook_may_come_twice_and_before_the_wait(shop):
    order = place(shop.client, 100)
    shop.h.tick()
    pay(shop.client, order)
    pay(shop.client, order)
    assert shop.status(order) == "shipped"


def test_a_dispute_that_is_delivered_again_after_its_run_has_ended_starts_nothing(shop):
    payment_id = shop.client.get(shop.paid_order(100)).json()["payment_id"]

    def dispute(event_id, payment_id=payment_id):
        response = shop.client.post("/webhooks/disputes", json={"event_id": event_id, "payment_id": payment_id})
        shop.h.drain()
        return response

    first, again, another = (dispute(event_id).json()["run"] for event_id in ("evt_1", "evt_1", "evt_2"))
    assert first == again != another
    assert shop.teams() == ["finance", "finance"]
    assert dispute("evt_3", "pay_unknown").status_code == 404


@pytest.mark.parametrize(("ok", "status"), [(True, "shipped"), (False, "cancelled")])
@pytest.mark.parametrize(("days", "teams"), [(0, 1), (1, 2), (2, 3)])
def test_support_is_asked_then_reminded_and_then_ops_is_asked(shop, days, teams, ok, status):
    order = shop.paid_order(90_000)
    shop.h.advance(timedelta(days=days))
    assert (shop.status(order), shop.teams()) == ("paid", ["support", "support", "ops"][:teams])
    assert shop.client.post(f"{order}/approval", json={"ok": ok}).status_code == 204
    assert shop.status(order) == status
    assert shop.client.post(f"{order}/approval", json={"ok": ok}).status_code == 409


def test_an_order_that_nobody_reviews_is_cancelled(shop):
    order = shop.paid_order(90_000)
    shop.h.advance(timedelta(days=5))
    assert shop.status(order) == "cancelled"


def test_a_wrong_token_or_order_is_refused(shop):
    assert shop.client.get("/orders/1", headers={"Authorization": "Bearer other"}).status_code == 401
    assert shop.client.get("/orders/1").status_code == 404


def test_the_lifespan_runs_a_worker_and_an_order_survives_a_restart(example):
    with TestClient(example.api, headers=HEADERS) as client:
        pay(client, order := place(client, 90_000))
        eventually(lambda: client.get(order).json()["step"] == "review")
    with TestClient(example.api, headers=HEADERS) as client:
        client.post(f"{order}/approval", json={"ok": True}).raise_for_status()
        eventually(lambda: client.get(order).json()["status"] == "shipped")


def test_with_a_broker_the_steps_run_on_celery_workers(make_setup, redis_server, postgres_url):
    setup, port = make_setup("examples.orders.shop", redis_server, postgres_url), free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.orders.api:api", "--port", str(port)]
    worker = setup.start_worker(concurrency=1, wait=False)
    with (
        Process(command, env={**setup.env, "SHOP_TOKEN": "letmein"}, ready_when=lambda: listening(port)),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=HEADERS, timeout=60, trust_env=False) as client,
    ):
        pay(client, order := place(client, 100))
        eventually(lambda: client.get(order).json()["status"] == "shipped")
    worker.wait_for_log("Fulfil.ship")
