"""Whose rows a step sees: schema maps, the `prepare_session` hook, and the lent Engine's listeners."""

import contextlib
import uuid

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import Session

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.errors import DefinitionError, DuplicateRun, InvalidInput
from orchestrator.testing import Harness
from orchestrator_stores.columns import digest
from orchestrator_stores.db import sqlalchemy_internals
from orchestrator_stores.db.schema import runs
from tests.runtime.transactions.models import Base, Line, Order

only = lambda *kinds: pytest.mark.parametrize("kind", kinds)  # noqa: E731


class Ship(Flow):
    @step
    def ship(self, ctx):
        ctx.hero.status = "shipped"


class Note(Flow):
    text: str

    @step
    def note(self, ctx):
        ctx.session.add(Line(text=self.text))


@pytest.fixture
def tenants(engine, kind, flows):
    """Two Engines, each mapped to a schema that has an order 1."""
    flows.register(Ship)
    flows.register(Note)
    names = [f"tenant_{uuid.uuid4().hex[:8]}" for _ in range(2)]
    made = [engine.execution_options(schema_translate_map={None: name}) for name in names]
    for name, tenant in zip(names, made, strict=True):
        with tenant.begin() as connection:
            connection.exec_driver_sql(f"CREATE SCHEMA {name}")
            Base.metadata.create_all(connection, [Order.__table__, Line.__table__], checkfirst=False)
            connection.execute(sa.insert(Order).values(id=1, kind="plain"))
    yield made
    with engine.begin() as connection:
        for name in names:
            connection.exec_driver_sql(f"DROP SCHEMA {name} {'CASCADE' if kind == 'postgres' else ''}")


def schema(tenant):
    return tenant.get_execution_options()["schema_translate_map"][None]


def column(bind, attribute):
    with bind.connect() as connection:
        return sorted(connection.scalars(sa.select(attribute)))


def start(flows, bind, flow, **options):
    with Session(bind) as session, session.begin():
        return flows.start(flow, session=session, **options)


@only("postgres", "mysql")
@pytest.mark.parametrize("public_has_the_id", [True, False])
def test_a_step_writes_the_hero_of_the_schema_that_started_it(flows, shop, engine, tenants, public_has_the_id):
    if public_has_the_id:
        shop.order(id=1)
    with Session(tenants[0]) as session, session.begin():
        run = flows.start(Ship(), hero=session.get(Order, 1))
    assert shop.status(run) == "finished"
    assert [column(tenant, Order.status) for tenant in tenants] == [["shipped"], ["new"]]
    assert "shipped" not in shop.statuses()


@only("postgres")
@pytest.mark.parametrize("way", ["pair", "detached", "committed", "per transaction", "connection"])
def test_every_way_of_giving_the_map_counts(flows, shop, engine, tenants, way):
    shop.order(id=1)
    if way == "pair":
        run = start(flows, tenants[0], Ship(), hero=(Order, 1))
    elif way == "detached":
        with Session(tenants[0]) as session:
            order = session.get(Order, 1)
        run = flows.start(Ship(), hero=order)
    elif way == "connection":
        with tenants[0].begin() as connection:
            run = flows.start(Ship(), hero=(Order, 1), session=connection)
    else:
        with Session(engine) as session:
            session.connection(execution_options={"schema_translate_map": {None: schema(tenants[0])}})
            order = session.get(Order, 1)
            if way == "committed":
                session.commit()
            run = flows.start(Ship(), hero=order)
            session.commit()
    assert (shop.status(run), column(tenants[0], Order.status), shop.statuses()) == ("finished", ["shipped"], ["new"])


@only("postgres")
def test_a_hero_and_a_session_of_different_tenants_are_refused(flows, h, tenants):
    with Session(tenants[0]) as session, pytest.raises(InvalidInput, match="different schema_translate_maps"):
        start(flows, tenants[1], Ship(), hero=session.get(Order, 1))


@only("postgres")
def test_a_hero_deleted_in_its_schema_cancels_the_run(flows, shop, tenants):
    shop.order(id=1)
    run = start(flows, tenants[0], Ship(), hero=(Order, 1))
    with tenants[0].begin() as connection:
        connection.execute(sa.delete(Order))
    assert (shop.status(run), shop.statuses()) == ("cancelled", ["new"])


@only("postgres")
def test_children_restarts_and_runs_started_by_a_step_keep_the_map(flows, shop, tenants):
    @flows.register
    class Parent(Flow):
        @step
        def spawn(self, ctx):
            flows.start(Note(text="started"))
            flows.start_many([Note(text="many")])
            return ctx.spawn([Note(text="child")])

    run = start(flows, tenants[0], Parent())
    assert shop.status(run) == "finished"
    assert shop.status(flows.restart(run.id, "spawn")) == "finished"
    assert (column(tenants[0], Line.text), shop.ledger()) == (sorted(["child", "many", "started"] * 2), [])


@only("postgres", "mysql")
@pytest.mark.parametrize("unique", [{"hero": (Order, 1)}, {"key": "invoice-7"}])
def test_uniqueness_is_within_a_tenant(flows, shop, engine, tenants, unique):
    shop.order(id=1)
    first = [start(flows, bind, shop.Checkout(), **unique) for bind in (engine, *tenants)]
    fresh = engine.execution_options(schema_translate_map={None: schema(tenants[0])})
    with pytest.raises(DuplicateRun) as duplicate:
        start(flows, fresh, shop.Checkout(), **unique)
    assert duplicate.value.run.id == first[1].id
    replacement = start(flows, tenants[1], shop.Checkout(), on_duplicate="replace", **unique)
    assert [shop.status(run) for run in (*first, replacement)] == ["waiting", "waiting", "cancelled", "waiting"]


@only("postgres")
def test_a_starts_dedupe_is_within_a_tenant(flows, shop, tenants):
    first, other, again = (start(flows, tenants[n], shop.Checkout(), dedupe="event-1") for n in (0, 1, 0))
    assert other.id != first.id == again.id


@only("postgres")
def test_a_heros_runs_are_its_own_tenants(flows, shop, tenants):
    mine, _ = (start(flows, tenant, shop.Checkout(), hero=(Order, 1)) for tenant in tenants)
    with Session(tenants[0]) as session:
        assert [run.id for run in flows.runs(hero=session.get(Order, 1))] == [mine.id]


@only("postgres")
def test_a_live_run_of_the_first_release_still_holds_its_key_for_every_tenant(flows, shop, engine, tenants):
    old = shop.waiting(key="invoice-7")
    with engine.begin() as connection:
        assert connection.scalar(sa.select(runs.c.unique_key)) == digest("Checkout", None, None, "invoice-7")
        connection.execute(runs.update().values(schema_map=None))
    assert start(flows, tenants[0], shop.Checkout(), key="invoice-7", on_duplicate="ignore").id == old.id
    new = start(flows, tenants[0], shop.Checkout(), key="invoice-7", on_duplicate="replace")
    assert (shop.status(old), shop.status(new)) == ("cancelled", "waiting")


@only("postgres", "mysql")
@pytest.mark.parametrize("setting", ["local", "session"])
def test_the_hook_chooses_a_schema_that_no_other_run_inherits(flows, shop, engine, kind, tenants, setting):
    choose = {"postgres": f"SET {setting} search_path TO {{}}", "mysql": "USE {}"}[kind]

    @flows.prepare_session
    def choose_tenant(session, ctx):
        if "tenant" in ctx.context:
            session.execute(sa.text(choose.format(ctx.context["tenant"])))

    @flows.register
    class Parent(Flow):
        @step
        def ship(self, ctx):
            ctx.hero.status = "shipped"
            flows.start(Note(text="started"))

    with contextlib.closing(engine.connect()) as request:
        request.exec_driver_sql(choose.format(schema(tenants[0])))
        run = flows.start(Parent(), hero=(Order, 1), session=request, context={"tenant": schema(tenants[0])})
        request.commit()
        request.invalidate()
    assert shop.status(run) == "finished"
    assert shop.status(flows.start(Note(text="public"))) == "finished"
    assert (column(tenants[0], Order.status), column(tenants[0], Line.text)) == (["shipped"], ["started"])
    assert shop.ledger() == ["public"]


@pytest.fixture
def guarded(engine):
    """The name of a role that sees only the orders whose status is `app.tenant`, and none of the library's tables."""
    role = f"clerk_{uuid.uuid4().hex[:8]}"
    with engine.begin() as connection:
        connection.exec_driver_sql(
            f"CREATE ROLE {role}; GRANT ALL ON orders, ledger, ledger_id_seq TO {role};"
            "ALTER TABLE orders ENABLE ROW LEVEL SECURITY;"
            "CREATE POLICY own ON orders USING (status = current_setting('app.tenant', true))"
        )
    yield role
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "DROP POLICY own ON orders; ALTER TABLE orders DISABLE ROW LEVEL SECURITY;"
            f"DROP OWNED BY {role}; DROP ROLE {role}"
        )


@only("postgres")
def test_row_level_security_decides_what_a_step_and_the_hero_check_see(flows, shop, guarded):
    backends = set()

    @flows.prepare_session
    def choose_tenant(session, ctx):
        session.execute(sa.text(f"SET LOCAL ROLE {guarded}"))
        session.execute(sa.text("SELECT set_config('app.tenant', :tenant, true)"), dict(ctx.context))

    @flows.register
    class Look(Flow):
        @step
        def look(self, ctx):
            backends.add(ctx.session.scalar(sa.text("SELECT pg_backend_pid()")))
            ctx.session.add(Line(text=" ".join(ctx.session.scalars(sa.select(Order.status)))))

    acme, zeta = shop.order(status="acme"), shop.order(status="zeta")
    asked = [(acme, "acme"), (zeta, "zeta"), (zeta, "acme")]
    statuses = [shop.status(flows.start(Look(), hero=hero, context={"tenant": name})) for hero, name in asked]
    assert (statuses, shop.ledger()) == (["finished", "finished", "cancelled"], ["acme", "zeta"])
    with flows.engine.database.connect() as connection:
        alive = set(connection.scalars(sa.text("SELECT pid FROM pg_stat_activity")))
    assert backends <= alive, "local settings cost no connection"


@only("sqlite")
def test_a_hook_that_fails_is_the_steps_error_and_never_a_deleted_hero_or_an_unprepared_session(flows, h, shop):
    flows.prepare_session(lambda session, ctx: ctx.context["tenant"])

    @flows.register
    class Stubborn(Flow):
        @step
        def write(self, ctx):
            with contextlib.suppress(KeyError):
                _ = ctx.session
            ctx.session.add(Line(text="unprepared"))

    for run in (flows.start(Stubborn()), flows.start(Stubborn(), hero=shop.order())):
        assert (h.speedrun(run.id).status, flows.get(run.id).error_type) == ("paused", "KeyError")
    assert shop.ledger() == []


@only("sqlite")
def test_a_hook_that_cannot_work_is_refused(flows):
    async def later(session, ctx):
        pass

    def yielding(session, ctx):
        yield

    for hook, why in ((later, "cannot be async"), (yielding, "Only under Django")):
        with pytest.raises(DefinitionError, match=why):
            flows.prepare_session(hook)
    flows.prepare_session(print)
    with pytest.raises(DefinitionError, match="already has"):
        flows.prepare_session(repr)


def test_the_lent_engines_listeners_hear_a_steps_session(engine, kind):
    class Refused(Exception):
        pass

    lent, heard = sa.create_engine(engine.url), []
    sa.event.listen(lent, "engine_connect", lambda connection: heard.append("engine_connect"))
    sa.event.listen(lent, "begin", lambda connection: heard.append("begin"))
    sa.event.listen(lent, "commit", lambda connection: heard.append("commit"))
    sa.event.listen(lent, "handle_error", lambda context: Refused())

    @sa.event.listens_for(lent, "before_cursor_execute", retval=True)
    def rewrite(connection, cursor, statement, parameters, context, executemany):
        return statement.replace("'plain'", "'rewritten'"), parameters

    flows = Orchestrator(Celery(broker="memory://", set_as_current=False, fixups=[]), lent)

    @flows.register
    class Write(Flow):
        @step
        def write(self, ctx):
            ctx.session.execute(sa.text("INSERT INTO ledger (text) VALUES ('plain')"))
            with pytest.raises(Refused), ctx.session.begin_nested():
                ctx.session.execute(sa.text("INSERT INTO ledger (text) VALUES (NULL)"))

    with Harness(flows, lent) as h:
        assert h.speedrun(flows.start(Write()).id).status == "finished"
    assert heard[:3] == (["engine_connect", "commit"] if kind == "sqlite" else ["engine_connect", "begin", "commit"])
    assert column(engine, Line.text) == ["rewritten"]


def test_a_private_attribute_that_sqlalchemy_drops_is_named(monkeypatch):
    assert sqlalchemy_internals.missing() == []
    monkeypatch.delattr("sqlalchemy.orm.mapperlib._all_registries")
    assert sqlalchemy_internals.missing() == ["sqlalchemy.orm.mapperlib._all_registries"]


@only("postgres", "mysql")
@pytest.mark.parametrize("key", [1, None])
def test_a_tenants_event_reaches_only_its_own_runs_and_those_of_no_tenant(flows, h, shop, engine, tenants, key):
    @flows.register
    class Invoice(Flow):
        @step(wait_for=Event("paid", key=key and (lambda flow: 1)))
        def collect(self, ctx): ...

    runs = [start(flows, bind, Invoice()) for bind in (*tenants, engine)]
    h.drain()
    for tenant, other in zip(tenants, ["waiting", "finished"], strict=True):
        with Session(tenant) as session, session.begin():
            assert flows.publish("paid", key=key, dedupe="evt_1", session=session)
        assert [shop.status(run) for run in runs] == ["finished", other, "finished"]


@only("postgres")
@pytest.mark.parametrize(
    "statement",
    [
        "SELECT set_config('app.tenant', 'acme', false)",
        "/* tenant */ SET app.tenant = 'acme'",
        "-- tenant\nSET app.tenant = 'acme'",
        "SET LOCAL work_mem = '8MB'; SET app.tenant = 'acme'",
    ],
)
def test_a_setting_that_a_step_makes_for_its_connection_does_not_reach_the_next_run(flows, shop, statement):
    @flows.register
    class Look(Flow):
        @step
        def look(self, ctx):
            ctx.session.add(Line(text=ctx.session.scalar(sa.text("SELECT current_setting('app.tenant', true)")) or "-"))
            ctx.session.execute(sa.text(statement))

    assert [shop.status(flows.start(Look())) for _ in range(3)] == ["finished"] * 3
    assert shop.ledger() == ["-"] * 3


@only("postgres")
def test_a_step_that_sets_a_local_search_path_still_commits_its_checkpoint(shop, flows):
    @flows.register
    class Elsewhere(Flow):
        @step
        def write(self, ctx):
            ctx.session.execute(sa.text("SET LOCAL search_path = pg_catalog"))
            ctx.session.execute(sa.text("INSERT INTO public.ledger (text) VALUES ('once')"))

    assert (shop.status(flows.start(Elsewhere())), shop.ledger()) == ("finished", ["once"])
