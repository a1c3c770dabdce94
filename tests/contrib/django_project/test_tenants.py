"""The `prepare_session` hook, and the alias's isolation level."""

import contextlib
import time
import uuid

import pytest
from django.db import connection, connections
from store.celery import flows
from store.flows import Checkout
from store.models import Line, Order

from orchestrator import Flow, Retry, step
from orchestrator_stores.application import step_connections
from orchestrator_stores.runs import checkpoints

only = lambda *modes: pytest.mark.parametrize("mode", modes)  # noqa: E731
pytestmark = pytest.mark.only_on("postgresql")


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture
def prepare_session(monkeypatch):
    monkeypatch.setattr(flows.engine.integration, "session_hook", None)
    return flows.prepare_session


@pytest.fixture
def acme(h):
    """A schema with an order 1, which the public schema lacks."""
    execute("CREATE SCHEMA acme; CREATE TABLE acme.store_order AS SELECT 1 AS id, text 'new' AS status")
    yield
    execute("DROP SCHEMA acme CASCADE")


@only("plain", "deployed")
@pytest.mark.parametrize("style", ["plain", "atomic", "async"])
def test_the_hook_chooses_the_schema_of_the_hero_check_and_the_step(acme, prepare_session, status, style):
    undone = []

    @prepare_session
    def choose_tenant(connection, ctx):
        with connection.cursor() as cursor:
            cursor.execute("SELECT set_config('search_path', %s, false)", [ctx.context["tenant"]])
        yield
        undone.append(ctx.flow)

    def ship(ctx):
        ctx.hero.status = "shipped"
        ctx.hero.save()
        flows.start(Checkout())

    async def ship_later(ctx):
        await Order.objects.filter(pk=ctx.hero.pk).aupdate(status="shipped")
        await flows.astart(Checkout())

    @flows.register
    class Ship(Flow):
        @step(atomic=style == "atomic")
        def work(self, ctx):
            return ship_later(ctx) if style == "async" else ship(ctx)

    assert status(flows.start(Ship(), hero=(Order, 1), context={"tenant": "acme"})) == "finished"
    assert (execute("SELECT status FROM acme.store_order"), undone) == ("shipped", ["Ship", "Checkout"])
    assert not Order.objects.exists(), "the connection is back in the public schema"


@only("deployed")
def test_a_connection_that_is_made_anew_during_a_step_is_prepared_too(prepare_session, begin, status):
    prepare_session(lambda connection, ctx: execute("SET app.tenant = 'acme'"))
    run = begin(lambda ctx: connection.close() or ctx.finish(execute("SHOW app.tenant")))
    assert (status(run), flows.result(run.id)) == ("finished", "acme")
    assert execute("SELECT current_setting('app.tenant', true)") is None


@only("plain")
def test_a_local_setting_which_would_do_nothing_is_refused(prepare_session, begin, status):
    prepare_session(lambda connection, ctx: execute("SET LOCAL app.tenant = 'acme'"))
    run = begin(lambda ctx: None, Order.objects.create())
    assert status(run) == "paused"
    assert "without LOCAL" in flows.get(run.id).reason


@only("deployed")
@pytest.mark.parametrize("changed", ["the hero", "the run"])
def test_an_atomic_step_has_the_aliass_level_and_is_rerun_after_a_conflict(h, begin, changed):
    table = {"the hero": "store_order SET status = 'theirs'", "the run": "orchestrator_runs SET reason = NULL"}[changed]

    def work(ctx):
        Line.objects.create(text=f"{ctx.attempt} {execute('SHOW transaction_isolation')}")
        ctx.hero.status += "!"
        ctx.progress(1)
        if ctx.attempt == 1:
            with contextlib.closing(connections.create_connection("default")) as other:
                other.cursor().execute(f"UPDATE {table}")
        ctx.hero.save()

    run = begin(work, Order.objects.create(), atomic=True, retry=Retry(max_retries=0))
    assert (h.speedrun(run.id).status, Line.objects.get().text) == ("finished", "2 repeatable read")
    assert Order.objects.get().status == ("theirs!" if changed == "the hero" else "new!")
    assert [entry.outcome for entry in flows.history(run.id)] == ["conflict", "done"]


def test_a_private_attribute_that_django_drops_is_named(monkeypatch):
    assert flows.engine.integration.missing_internals() == []
    with monkeypatch.context() as patched:
        patched.delattr(connections["default"], "run_on_commit")
        assert flows.engine.integration.missing_internals() == ["django.db.connection.run_on_commit"]


@pytest.fixture
def role(db, monkeypatch):
    """Makes every new connection of the alias assume a role that is not a superuser."""
    name = f"clerk_{uuid.uuid4().hex[:8]}"
    execute(f"CREATE ROLE {name}")
    execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
    execute(f"GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {name}")
    with monkeypatch.context() as patched:
        patched.setitem(connection.settings_dict["OPTIONS"], "assume_role", name)
        connection.close()
        yield name
    connection.close()
    execute(f"DROP OWNED BY {name}; DROP ROLE {name}")


@only("deployed")
def test_under_assume_role_the_library_has_that_role_and_ends_a_lost_attempts_transaction(role, h, begin):
    seen = []

    def work(ctx):
        Line.objects.create(text=f"attempt {ctx.attempt}")
        if not seen:
            backend = execute("SELECT pg_backend_pid()")
            with flows.engine.database.connect() as own:
                seen.extend([execute("SELECT current_user"), own.exec_driver_sql("SELECT current_user").scalar()])
                step_connections.evict(own, checkpoints.read(own, ctx.run_id))
                seen.append(own.exec_driver_sql("SELECT current_user").scalar())
                while own.exec_driver_sql(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}").first():
                    assert time.monotonic() < give_up, "the backend was not ended"

    give_up = time.monotonic() + 30
    run = begin(work, atomic=True, retry=Retry(max_retries=0))
    assert (h.speedrun(run.id).status, seen) == ("finished", [role] * 3)
    assert [line.text for line in Line.objects.all()] == ["attempt 2"]
