"""Heroes and keys: one live run for each, and the hero's row in the step."""

import uuid
from datetime import date

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

from orchestrator import Flow, Retry, step
from orchestrator.errors import DuplicateRun, InvalidInput
from tests.runtime.transactions.models import GiftOrder, Line, Opaque, Order, Size, Slot, Vault

only_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(params=["hero", "pair", "key"])
def same(request, shop):
    return {"hero": {"hero": shop.order()}, "pair": {"hero": ("Tenant", 7)}, "key": {"key": "k"}}[request.param]


def test_a_duplicate_is_rejected_or_ignored_until_the_run_has_ended(flows, shop, engine, same):
    first = shop.waiting(**same)
    flows.pause(first.id)
    with Session(engine) as session, session.begin():
        with pytest.raises(DuplicateRun, match=first.id) as raised:
            flows.start(shop.Checkout(), session=session, **same)
        session.add(Line(text="still usable"))
    assert raised.value.run.id == flows.start(shop.Checkout(), on_duplicate="ignore", **same).id == first.id
    assert shop.ledger() == ["still usable"]
    flows.cancel(first.id)
    assert shop.status(flows.start(shop.Checkout(), **same)) == "waiting"


def test_a_duplicate_of_the_callers_own_uncommitted_start_is_seen(flows, shop, engine):
    with engine.begin() as connection:
        first = flows.start(shop.Checkout(), key="k", session=connection)
        assert flows.start(shop.Checkout(), key="k", on_duplicate="ignore", session=connection).id == first.id
        last = flows.start(shop.Checkout(), key="k", on_duplicate="replace", session=connection)
    assert (shop.status(first), shop.status(last)) == ("cancelled", "waiting")


def test_allow_neither_minds_nor_blocks_others(flows, shop):
    runs = [shop.waiting(key="k", on_duplicate=policy) for policy in ("allow", "reject", "allow")]
    assert [shop.status(run) for run in runs] == ["waiting"] * 3


def test_flows_types_ids_and_cases_are_apart(flows, shop):
    @flows.register
    class Other(shop.Checkout):
        pass

    flows.start(Other(), key="k")
    for options in ({"key": "k"}, {"key": "K"}, {"key": "k "}, {"hero": ("A", "k")}, {"hero": ("B", "k")}):
        flows.start(shop.Checkout(), **options)
    flows.start(shop.Checkout(), hero=("A", "k"), key="refund")
    assert len(flows.runs()) == 7
    assert [len(flows.runs(flow="Checkout", key=key)) for key in ("k", "K", "k ")] == [1, 1, 1]


class TestReplace:
    @pytest.fixture
    def job(self, flows, shop):
        log = []

        @flows.register
        class Job(Flow):
            name: str

            @step
            def begin(self, ctx):
                log.append(f"begin {self.name}")

            @begin.compensate
            def undo(self, ctx):
                log.append(f"undo {self.name}")

            @step(wait_for="go")
            def hold(self, ctx):
                pass

        def start(name, **options):
            return flows.start(Job(name=name), key="k", **{"on_duplicate": "replace", **options})

        start.log = log
        return start

    def test_the_new_run_begins_once_the_old_one_has_cleaned_up(self, flows, h, shop, job):
        old = job("old")
        h.drain()
        new = job("new")
        assert (shop.status(old), shop.status(new)) == ("cancelled", "waiting")
        assert job.log == ["begin old", "undo old", "begin new"]
        assert new.id in flows.get(old.id).reason
        assert job("later", on_duplicate="ignore").id == new.id

    def test_a_rollback_spares_the_old_run(self, flows, h, shop, job, engine):
        old = job("old")
        h.drain()
        with engine.connect() as connection:
            job("new", session=connection)
        h.advance(60)
        assert [(run.id, run.status) for run in flows.runs()] == [(old.id, "waiting")]

    @pytest.mark.parametrize("together", [True, False])
    def test_of_several_replacements_the_last_is_left(self, flows, h, job, engine, together):
        job("old")
        h.drain()
        with engine.begin() as connection:
            for name in ("a", "b", "c"):
                last = job(name, session=connection if together else None)
        h.drain()
        assert [run.id for run in flows.runs(status=["ready", "waiting"])] == [last.id]
        assert job.log[-1] == "begin c"

    def test_a_waiting_replacement_is_itself_a_duplicate(self, flows, h, job):
        old = job("old")
        h.drain()
        new = job("new")
        flows.cancel(old.id, force=True)
        with pytest.raises(DuplicateRun, match=new.id):
            job("third", on_duplicate="reject")


@pytest.fixture
def ship(flows, shop):
    @flows.register
    class Ship(Flow):
        @step(delay=60, retry=Retry(max_retries=0))
        def ship(self, ctx):
            return ctx.finish(type(ctx.hero).__name__)

    return Ship


def test_the_step_gets_the_row_whatever_its_key_or_subclass(flows, h, ship, engine):
    key = (uuid.uuid4(), date(2030, 1, 2), Size.LARGE, b"\x00\xff")
    with Session(engine) as session, session.begin():
        rows = [GiftOrder(), Slot(token=key[0], day=key[1], size=key[2], code=key[3])]
        session.add_all(rows)
        runs = [flows.start(ship(), hero=hero, session=session) for hero in (*rows, ("Tenant", 7), None)]
    assert flows.runs(hero=(Slot, key))[0].id == runs[1].id
    h.advance(60)
    assert [flows.result(run.id) for run in runs] == ["GiftOrder", "Slot", "tuple", "NoneType"]


def test_a_heros_runs_are_found_by_instance_class_or_name_and_in_plain_sql(flows, shop, engine):
    order, other = shop.order(status="mine"), shop.order()
    ended = shop.waiting(hero=order)
    flows.cancel(ended.id)
    live = shop.waiting(hero=(Order, f"0{order.id}"))
    shop.waiting(hero=other)
    for hero in (order, (Order, order.id), (GiftOrder, order.id), ("Order", order.id)):
        assert [run.id for run in flows.runs(hero=hero)] == [live.id, ended.id]
    as_text = "CONCAT(o.id)" if engine.dialect.name == "mysql" else "CAST(o.id AS text)"
    query = f"""SELECT r.id, r.status, r.step FROM orders o JOIN orchestrator_runs r
                ON r.hero_type = 'Order' AND r.hero_id = {as_text} WHERE o.status = 'mine' AND r.ended_at IS NULL"""
    with engine.connect() as connection:
        assert connection.exec_driver_sql(query).all() == [(live.id, "waiting", "pay")]


def test_a_deleted_hero_cancels_its_run_unless_the_flow_does_without(flows, h, shop, ship, engine):
    @flows.register
    class Farewell(ship, needs_hero=False):
        pass

    order = shop.order()
    needy, content = flows.start(ship(), hero=order), flows.start(Farewell(), hero=order)
    with engine.begin() as connection:
        connection.execute(sa.delete(Order))
    h.advance(60)
    assert (shop.status(needy), flows.result(content.id)) == ("cancelled", "NoneType")
    assert f"Order {order.id}, has been deleted" in flows.get(needy.id).reason


def test_a_hero_whose_table_is_missing_pauses_the_run_and_frees_the_worker(flows, h, shop, ship, engine):
    run = flows.start(ship(), hero=shop.order())
    with engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE orders RENAME TO away")
    try:
        h.advance(60)
    finally:
        with engine.begin() as connection:
            connection.exec_driver_sql("ALTER TABLE away RENAME TO orders")
    assert shop.status(run) == "paused"
    flows.resume(run.id)
    assert shop.status(run) == "finished"


@only_sqlite
def test_a_key_that_a_worker_could_not_look_up_is_refused(flows, shop, engine):
    with Session(engine) as session, pytest.raises(InvalidInput, match="cannot be read back"):
        session.add(vault := Vault(id=Opaque(1)))
        flows.start(shop.Checkout(), hero=vault)


@only_sqlite
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"hero": Order()}, "has no row yet"),
        ({"hero": 7}, r"model instance or a \(type, id\) pair, not int"),
        ({"hero": (Order, "seven")}, "cannot be the primary key of a Order"),
        ({"hero": (Slot, 1)}, "cannot be the primary key of a Slot"),
        ({"hero": ("Order", None)}, "A hero's id must be text"),
        ({"key": ""}, "key must be text"),
        ({"key": "k", "on_duplicate": "replce"}, "Did you mean 'replace'"),
    ],
)
def test_a_wrong_hero_or_policy_is_named(flows, shop, options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        flows.start(shop.Checkout(), **options)
    assert flows.runs() == []


@only_sqlite
def test_of_two_models_of_one_table_the_step_gets_the_one_that_the_run_was_started_with(flows, h, engine):
    def model_in(module):
        class Base(DeclarativeBase): ...

        columns = {"id": mapped_column(sa.Integer, primary_key=True)}
        return type("Twin", (Base,), {"__module__": module, "__tablename__": "twins", **columns})

    @flows.register
    class Which(Flow):
        @step
        def tell(self, ctx):
            return ctx.finish(type(ctx.hero).__module__)

    models = [model_in("billing"), model_in("reports")]
    with engine.begin() as connection:
        models[0].metadata.create_all(connection)
        connection.execute(sa.insert(models[0]).values(id=1))
    assert [h.speedrun(flows.start(Which(), hero=(model, 1)).id).result for model in models] == ["billing", "reports"]
