"""The ORM in steps: `atomic=True`, async steps, and connections that have gone stale."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import IntegrityError, connection, connections, transaction
from store.celery import flows
from store.flows import Checkout
from store.models import Line, Order

from orchestrator import Flow, Limit, step

only = lambda *modes: pytest.mark.parametrize("mode", modes)  # noqa: E731


def ledger():
    return sorted(Line.objects.values_list("text", flat=True))


def write(ctx, text=None):
    Line.objects.create(text=text or f"attempt {ctx.attempt}")


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_an_atomic_steps_writes_starts_and_callbacks_happen_once(h, begin, fault):
    called = []

    def work(ctx):
        write(ctx)
        ctx.hero.status += "+"
        ctx.hero.save()
        ctx.progress(1, 2)
        flows.start(Checkout(), hero=ctx.hero)
        transaction.on_commit(lambda: called.append(flows.get(ctx.run_id).status))
        if fault == "raise" and ctx.attempt == 1:
            raise ConnectionError

    run = begin(work, Order.objects.create(), atomic=True)
    if fault == "crash":
        h.crash_next_step()
    h.drain()
    assert (ledger(), called, len(flows.runs())) == ([], [], 1)
    h.speedrun(run.id)
    assert (ledger(), called, Order.objects.get().status) == (["attempt 2"], ["finished"], "new+")
    assert [each.status for each in flows.runs()] == ["waiting", "finished"]


@only("plain", "deployed")
def test_other_steps_commit_as_they_go(h, begin):
    h.crash_next_step()
    assert (h.speedrun(begin(write).id).status, ledger()) == ("finished", ["attempt 1", "attempt 2"])


@only("plain", "deployed")
def test_hooks_of_an_atomic_step_are_atomic_and_its_limit_and_questions_work(h):
    @flows.register
    class Undone(Flow):
        def cancel_if(self, ctx):
            return ctx.hero.status == "gone"

        @step(atomic=True, limit=Limit(rate="1/m"))
        def work(self, ctx):
            return ctx.fail("no")

        @work.guard
        def check(self, ctx):
            assert ctx.hero.status == "new"

        @work.compensate
        async def undo(self, ctx):
            await Line.objects.acreate(text=f"{ctx.hero.pk} {ctx.attempt}")
            assert ctx.attempt > 1

    orders = [Order.objects.create(), Order.objects.create()]
    runs = [flows.start(Undone(), hero=order) for order in orders]
    h.advance(30)
    assert ledger() == [f"{orders[0].pk} 2"]
    assert [h.speedrun(run.id).status for run in runs] == ["failed", "failed"]


@only("plain", "deployed")
def test_an_inner_block_keeps_the_rest(begin, status):
    def work(ctx):
        write(ctx, "kept")
        with contextlib.suppress(IntegrityError), transaction.atomic():
            write(ctx, "undone")
            write(ctx, "kept")

    assert (status(begin(work, atomic=True)), ledger()) == ("finished", ["kept"])


@only("plain", "deployed")
def test_a_swallowed_database_error_pauses_the_run(begin, status):
    def work(ctx):
        write(ctx)
        with contextlib.suppress(IntegrityError):
            write(ctx)

    run = begin(work, atomic=True)
    assert (status(run), ledger()) == ("paused", [])
    assert "with transaction.atomic()" in flows.get(run.id).reason


@only("deployed")
def test_a_deferred_foreign_key_stops_the_checkpoint(h, begin):
    run = begin(lambda ctx: Line.objects.create(text="orphan", order_id=404) and None, atomic=True)
    assert (h.speedrun(run.id).status, ledger()) == ("paused", [])
    assert "foreign key" in str(flows.history(run.id)).lower()


@only("deployed")
def test_a_failing_callback_neither_repeats_the_step_nor_stops_the_others(h, begin, status, caplog):
    def work(ctx):
        transaction.on_commit(lambda: 1 / 0)
        flows.start(Checkout())

    status(begin(work, atomic=True))
    assert [run.status for run in flows.runs()] == ["waiting", "finished"]
    assert "ZeroDivisionError" in caplog.text


@only("deployed")
@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize(("act", "ending", "kept"), [("pause", "paused", 1), ("cancel", "cancelled", 0)])
def test_the_checkpoint_meets_what_happened_to_the_run_meanwhile(begin, status, act, ending, kept):
    def work(ctx):
        write(ctx)
        action = flows.pause if act == "pause" else functools.partial(flows.cancel, force=True)
        with ThreadPoolExecutor(1) as operator:  # the step's own call would join its transaction
            operator.submit(action, ctx.run_id).result()
        return ctx.stay(60)

    if connection.vendor == "postgresql":
        kept = 0  # at REPEATABLE READ the pause is a conflict, and the step runs again on resume
    assert (status(begin(work, atomic=True)), Line.objects.count()) == (ending, kept)


def cut_connection():
    own, kill = {
        "postgresql": ("SELECT pg_backend_pid()", "SELECT pg_terminate_backend(%s, 60000)"),
        "mysql": ("SELECT CONNECTION_ID()", "KILL %s"),
    }[connection.vendor]
    with connection.cursor() as cursor, contextlib.closing(connections.create_connection("default")) as other:
        cursor.execute(own)
        other.cursor().execute(kill, cursor.fetchone())


@only("deployed")
@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("atomic", [True, False])
def test_a_connection_that_died_while_idle_costs_no_attempt(begin, status, atomic):
    run = begin(write, atomic=atomic)
    cut_connection()
    assert (status(run), ledger()) == ("finished", ["attempt 1"])


@only("deployed")
@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("moment", ["in the step", "at the checkpoint"])
def test_a_connection_that_dies_in_an_atomic_step_is_a_crash(h, begin, moment):
    def cut():
        vars(flows.engine.environment).pop("before_checkpoint", None)
        cut_connection()

    def work(ctx):
        write(ctx)
        if ctx.attempt == 1 and moment == "in the step":
            cut()
            write(ctx, "more")
        elif ctx.attempt == 1:
            flows.engine.environment.before_checkpoint = cut

    run = begin(work, atomic=True)
    assert (h.speedrun(run.id).status, ledger()) == ("finished", ["attempt 2"])
    assert [entry.outcome for entry in flows.history(run.id)] == ["crashed", "done"]


@only("deployed")
@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize(("atomic", "writes"), [(True, True), (True, False), (False, True)])
def test_a_kept_connection_that_a_failover_left_read_only_is_replaced(h, begin, atomic, writes):
    run = begin(write if writes else lambda ctx: None, atomic=atomic)
    characteristics = "CHARACTERISTICS AS" if connection.vendor == "postgresql" else ""
    with connection.cursor() as cursor:
        cursor.execute(f"SET SESSION {characteristics} TRANSACTION READ ONLY")
    try:
        assert (h.speedrun(run.id).status, ledger()) == ("finished", ["attempt 2"] if writes else [])
    finally:
        connection.close()


@only("plain", "deployed")
def test_an_async_step_has_its_hero_and_the_async_orm(begin, status):
    async def work(ctx):
        ctx.hero.status = "shipped"
        await ctx.hero.asave()
        await flows.astart(Checkout(), hero=ctx.hero)

    assert status(begin(work, Order.objects.create())) == "finished"
    assert (Order.objects.get().status, len(flows.runs())) == ("shipped", 2)


@only("plain")
def test_an_async_step_is_stopped_at_its_timeout(begin, status):
    run = begin(lambda ctx: asyncio.sleep(600), timeout=0.05)
    assert (status(run), flows.get(run.id).error_type) == ("paused", "StepTimeout")


@only("plain")
def test_ctx_session_points_to_the_orm(begin, status):
    run = begin(lambda ctx: ctx.session)
    assert status(run) == "paused"
    assert "atomic=True" in flows.get(run.id).reason
