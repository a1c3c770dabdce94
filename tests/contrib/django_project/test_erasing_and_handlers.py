"""`erase` in Django's transactions, and the ORM in handlers."""

import pytest
from django.db import transaction
from store.celery import flows
from store.flows import Checkout
from store.models import Line, Order

from orchestrator import Flow, on, step
from orchestrator.errors import InvalidInput, RunNotFound


@pytest.mark.parametrize("mode", ["transactional", "deployed"])
def test_an_erasure_commits_or_rolls_back_with_its_block(h):
    order = Order.objects.create()
    flows.start(Checkout(), hero=order)
    other = flows.start(Checkout(), hero=Order.objects.create())
    with transaction.atomic():
        assert flows.erase(hero=order, force=True) == 1
        transaction.set_rollback(True)
    h.drain()
    assert len(flows.runs()) == 2

    with transaction.atomic():
        flows.start(Checkout(), hero=order, on_duplicate="allow")
        assert flows.erase(hero=order, force=True) == 2
        order.delete()
    assert [run.id for run in flows.runs()] == [other.id]


@pytest.mark.parametrize("mode", ["plain"])
def test_an_erasure_is_carried_out_inside_a_tests_transaction(h):
    run = flows.start(Checkout(), hero=Order.objects.create())
    assert flows.erase(run.id, force=True) == 1
    h.drain()
    assert flows.runs() == []


def test_an_atomic_handler_writes_once_and_an_async_one_uses_the_orm(h):
    @flows.register
    class Cart(Flow):
        @step(wait_for="go")
        def hold(self, ctx): ...

        @on("add", atomic=True)
        def add(self, ctx):
            Line.objects.create(text=f"attempt {ctx.attempt}")
            if ctx.attempt == 1:
                raise ConnectionError

        @on("count")
        async def count(self, ctx):
            return ctx.reply(await Line.objects.acount())

    run = flows.start(Cart())
    flows.signal(run.id, "add")
    h.drain()
    assert not Line.objects.exists()
    flows.wake(run.id)
    assert flows.ask(run.id, "count") == 1
    assert Line.objects.get().text == "attempt 2"


def test_a_deleted_hero_is_erased_by_a_pair(h):
    order = Order.objects.create()
    pair = (Order, order.pk)
    flows.start(Checkout(), hero=order)
    order.delete()
    with pytest.raises(InvalidInput, match=r"was deleted. Use a pair instead: hero=\(Order, id\)"):
        flows.erase(hero=order, force=True)
    assert flows.erase(hero=pair, force=True) == 1


@pytest.mark.parametrize("mode", ["plain", "transactional"])
def test_a_block_asks_a_run_that_an_earlier_block_started(h):
    @flows.register
    class Till(Flow):
        @step(wait_for="go")
        def hold(self, ctx): ...

        @on("total")
        def total(self, ctx):
            ctx.reply(7)

    with transaction.atomic():
        run = flows.start(Till())
        with transaction.atomic(), pytest.raises(RunNotFound, match="until its start is committed"):
            flows.ask(run.id, "total")
    with transaction.atomic():
        assert flows.ask(run.id, "total") == 7


def test_a_block_that_rolls_back_leaves_an_earlier_blocks_signal_delivered(h, status):
    run = flows.start(Checkout())
    h.drain()
    with transaction.atomic():
        flows.signal(run.id, "paid")
    with transaction.atomic():
        assert flows.get(run.id).status == "ready"
        transaction.set_rollback(True)
    assert status(run) == "finished"
