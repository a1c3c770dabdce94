"""Starts, signals and heroes in a Django project's own code."""

import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.utils.functional import SimpleLazyObject
from store.celery import flows
from store.flows import Checkout
from store.models import Line, Order, RushOrder, Seat

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.errors import DuplicateRun, InvalidInput, RunNotFound
from orchestrator.testing import Harness
from orchestrator_stores.errors import ConfigurationError

only = lambda *modes: pytest.mark.parametrize("mode", modes)  # noqa: E731


def test_a_start_is_sent_when_the_outermost_block_commits_and_not_if_its_savepoint_is_undone(h, status):
    with transaction.atomic():
        with transaction.atomic():
            kept = flows.start(Checkout(), hero=Order.objects.create())
        with pytest.raises(KeyError), transaction.atomic():
            flows.start(Checkout(), hero=Order.objects.create())
            raise KeyError
        assert h.messages == h.events == []
    assert status(kept) == "waiting"
    assert [run.id for run in flows.runs()] == [e.run_id for e in h.events if e.kind == "run_started"] == [kept.id]


def test_a_rollback_undoes_starts_signals_and_events(h, status):
    @flows.register
    class Listen(Flow):
        @step(wait_for=Event("news"))
        def hear(self, ctx):
            pass

    paying, listening = flows.start(Checkout()), flows.start(Listen())
    h.drain()
    for rollback in (True, False):
        assert (status(paying), status(listening), len(flows.runs())) == ("waiting", "waiting", 2)
        with transaction.atomic():
            flows.start_many([Checkout(), Checkout()])
            assert flows.signal(paying.id, "paid", {"sum": "100%"}, dedupe=1)
            assert flows.publish("news", dedupe=1)
            transaction.set_rollback(rollback)
    assert (status(paying), status(listening), len(flows.runs())) == ("finished", "finished", 4)


def test_a_duplicate_leaves_the_block_usable_and_replace_takes_over(h, status):
    order = Order.objects.create()
    with transaction.atomic():
        first = flows.start(Checkout(), hero=order)
        with pytest.raises(DuplicateRun):
            flows.start(Checkout(), hero=order)
        Line.objects.create(text="still usable")
    with transaction.atomic():
        assert flows.start(Checkout(), hero=order, on_duplicate="ignore").id == first.id
        second = flows.start(Checkout(), hero=order, on_duplicate="replace")
    assert (status(first), status(second), Line.objects.count()) == ("cancelled", "waiting", 1)


@only("plain", "deployed")
def test_a_broken_block_takes_no_start(h):
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            Line.objects.create(text=None)
        with pytest.raises(transaction.TransactionManagementError):
            flows.start(Checkout())


@only("deployed")
@pytest.mark.only_on("postgresql")
def test_a_database_error_is_djangos_and_dooms_the_block(h):
    with transaction.atomic():
        connection.cursor().execute("SET TRANSACTION READ ONLY")
        with pytest.raises(DatabaseError, match="read-only"):
            flows.start(Checkout())
        assert transaction.get_rollback()


@only("deployed")
@pytest.mark.only_on("postgresql", "mysql")
def test_a_transaction_that_is_managed_by_hand_is_joined(h, status):
    transaction.set_autocommit(False)
    try:
        flows.start(Checkout())
        transaction.rollback()
        kept = flows.start(Checkout())
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    h.advance(10)
    assert [(run.id, run.status) for run in flows.runs()] == [(kept.id, "waiting")]


@only("plain", "deployed")
def test_async_calls_share_the_requests_connection(h, status):
    async def view():
        run = await flows.astart(Checkout(), hero=await Order.objects.acreate())
        await flows.asignal(run.id, "paid")
        return run

    with transaction.atomic():
        async_to_sync(view)()
        transaction.set_rollback(True)
    assert (status(async_to_sync(view)()), len(flows.runs())) == ("finished", 1)


@only("plain", "deployed")
def test_times_survive_djangos_connection(h):
    due = datetime.now(UTC) + timedelta(days=1)
    with transaction.atomic():
        run = flows.start(Checkout(), key="k", delay=due)
        assert flows.start(Checkout(), key="k", on_duplicate="ignore").due_at == due
    assert flows.get(run.id).due_at == due


@only("plain", "deployed")
@pytest.mark.parametrize("model", [Order, RushOrder, Seat])
def test_a_step_gets_its_hero_and_the_hero_finds_its_run(h, begin, model):
    row = model.objects.create(**({"number": 7} if model is Seat else {"status": "hidden"}))
    run = begin(lambda ctx: ctx.finish(type(ctx.hero) is model and ctx.hero == row), SimpleLazyObject(lambda: row))
    h.drain()
    assert flows.result(run.id) is True
    concrete = model._meta.concrete_model
    for hero in (row, (concrete, row.pk), run.hero):
        assert [found.id for found in flows.runs(hero=hero)] == [run.id]
    assert run.hero[0] == concrete._meta.label


@only("plain", "deployed")
def test_a_deleted_hero_cancels_its_run(h, status):
    order = Order.objects.create()
    run = flows.start(Checkout(), hero=order)
    h.drain()
    order.delete()
    flows.signal(run.id, "paid")
    assert status(run) == "cancelled"


@only("plain")
def test_wrong_heroes_and_sessions_are_named(h):
    elsewhere = Order.objects.create()
    elsewhere._state.db = "archive"
    for options, complaint in [
        ({"hero": Seat(number=1)}, "Save it"),
        ({"hero": (Order, "seven")}, "cannot be the primary key"),
        ({"hero": 7}, "Django model instance"),
        ({"hero": elsewhere}, "in the database 'archive'"),
        ({"session": connection}, "Leave session= out"),
    ]:
        with pytest.raises(InvalidInput, match=complaint):
            flows.start(Checkout(), **options)


def test_a_wrong_alias_is_named():
    from celery import Celery

    with pytest.raises(ConfigurationError, match="Did you mean 'default'"):
        Orchestrator(Celery(set_as_current=False, fixups=[]), django="defualt").runs()


def test_the_harness_refuses_a_database_that_is_not_a_tests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict["TEST"], "NAME", None)
    with pytest.raises(ConfigurationError, match="would run the real flows"), Harness(flows):
        pass


@pytest.mark.parametrize("again", range(2))
class TestEachTestStartsEmpty:
    def check(self):
        assert flows.runs() == []
        with transaction.atomic():
            run = flows.start(Checkout(), key="same")
        assert flows.get(run.id).status == "ready"

    def test_with_the_fixture(self, flow_harness, again):
        self.check()
        assert flow_harness.drain()

    def test_without_a_harness(self, again):
        self.check()

    def test_transactional_with_the_fixture(self, flow_harness, transactional_db, again):
        assert not connection.in_atomic_block
        self.check()
        assert flow_harness.drain()

    def test_transactional_without_a_harness(self, transactional_db, again):
        self.check()


@only("plain")
def test_callbacks_that_a_test_runs_itself_dispatch_once(h, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True), transaction.atomic():
        flows.start(Checkout())
    flows.runs()
    assert len(h.messages) == 1


@only("plain")
def test_call_command_offers_the_command_line(h):
    run, output = flows.start(Checkout()), io.StringIO()
    call_command("flows", "list", "--json", stdout=output)
    assert run.id in json.dumps(json.loads(output.getvalue()))
    with pytest.raises(CommandError):
        call_command("flows", "show", "nothing", stderr=output)
    assert "There is no run" in output.getvalue()


def test_actions_and_reads_join_the_block_in_tests_as_in_production(h, status):
    waiting = flows.start(Checkout())
    h.drain()
    for rollback in (True, False):
        assert (status(waiting), len(flows.runs())) == ("waiting", 1)
        with transaction.atomic():
            new = flows.start(Checkout())
            assert flows.get(new.id).status == "ready"
            assert [flows.cancel(run.id).status for run in (new, waiting)] == ["cancelled"] * 2
            assert [flows.get(run.id).status for run in (new, waiting)] == ["cancelled"] * 2
            assert [run.id for run in flows.runs(status="cancelled")] == [new.id]
            with pytest.raises(RunNotFound, match="until its start is committed"):
                flows.result(new.id)
            with pytest.raises(ConfigurationError, match="A worker would not see"):
                h.drain()
            transaction.set_rollback(rollback)
    assert [status(run) for run in (new, waiting)] == ["cancelled"] * 2
