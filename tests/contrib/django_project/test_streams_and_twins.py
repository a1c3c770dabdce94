"""`ctx.emit` in Django's transactions, and the async twins on Django's connection."""

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from store.celery import flows
from store.flows import Checkout
from store.models import Line, Order


@pytest.mark.parametrize("atomic", [True, False])
def test_a_step_emits_after_it_has_written(h, begin, atomic):
    def work(ctx):
        with transaction.atomic():
            Line.objects.create(text="written")
            ctx.emit("inside")
        ctx.emit("outside")

    run = begin(work, atomic=atomic)
    h.drain()
    assert [update.value for update in flows.watch(run.id) if update.kind == "emit"] == ["inside", "outside"]


def test_the_twins_see_what_the_async_orm_sees(h):
    async def view():
        run = await flows.astart(Checkout(), hero=await Order.objects.acreate())
        assert (await flows.abulk("pause", flow=Checkout)).done == [run.id]
        assert (await flows.aget(run.id)).status == "paused"
        await flows.acancel(run.id, force=True)
        return run

    async def kinds(run):
        return [update.kind async for update in flows.awatch(run.id)]

    assert async_to_sync(kinds)(async_to_sync(view)()) == ["step", "ended"]
    with transaction.atomic():
        async_to_sync(view)()
        transaction.set_rollback(True)
    assert len(flows.runs()) == 1
