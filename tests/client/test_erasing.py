"""`flows.erase`: nothing of a run's data stays in any table, and other runs go on."""

import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from celery import chain, group
from sqlalchemy.orm import Session

from orchestrator import Event, Flow, Limit, Retry, step
from orchestrator.errors import InvalidInput, InvalidTransition
from orchestrator.maintenance.describing import Describer
from orchestrator.runtime import erasure
from orchestrator.runtime.current import outside_steps
from orchestrator_stores.db import schema
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import InboxMessage
from orchestrator_stores.runs import relatives

MARK = "tok_marked"
PAID = Event("paid", key=lambda flow: flow.card)


@pytest.fixture
def dump(flows):
    """Every row of every table, as text."""

    def read():
        with flows.engine.database.connect() as connection:
            tables = schema.metadata.sorted_tables
            return sorted(f"{table.name} {row}" for table in tables for row in connection.execute(table.select()))

    return read


def holding(text, rows):
    return [row for row in rows if text in row]


@pytest.fixture
def Tree(flows):
    @flows.register
    class Tree(Flow, retry=Retry(max_retries=0, then="fail")):
        card: str = ""
        depth: int = 0
        width: int = 1
        fails: bool = False
        holds: bool = False

        @step
        def fan(self, ctx):
            if self.depth:
                return ctx.spawn([self.model_copy(update={"depth": self.depth - 1})] * self.width)
            if self.fails:
                raise ValueError(f"{MARK} was declined")
            return None

        @step(wait_for="go", skip_if=lambda flow: not flow.holds or flow.depth)
        def hold(self, ctx): ...

    return Tree


@pytest.fixture
def Pay(flows):
    @flows.register
    class Pay(Flow):
        card: str

        @step(wait_for="go")
        def approve(self, ctx): ...

        @step(wait_for=PAID)
        def settle(self, ctx):
            ctx.emit(self.card)
            return ctx.finish(ctx.signal.payload)

    return Pay


def pay(flows, h, Pay, card, **options):
    run = flows.start(Pay(card=card), context={"card": card}, dedupe=card, **options)
    flows.signal(run.id, "go", card)
    h.drain()
    flows.publish("paid", {"card": card}, key=card, dedupe="event")
    h.drain()
    assert flows.result(run.id) == {"card": card}
    return run


def test_no_table_holds_the_marker_and_other_runs_are_untouched(flows, each, Tree, Pay, dump, monkeypatch):
    monkeypatch.setattr(relatives, "BATCH", 3)
    pay(flows, each, Pay, "tok_other", hero=("user", 2))
    flows.start(Tree(card="tok_other", depth=1, holds=True), hero=("user", 2))
    each.drain()
    before = dump()

    run = pay(flows, each, Pay, MARK, hero=("user", 1))
    flows.publish("paid", MARK, key=MARK)
    failed = flows.start(Tree(card=MARK, depth=2, width=2, fails=True), hero=("user", 1))
    each.drain()
    flows.restart(failed.id)
    each.drain()
    with flows.engine.database.transaction() as connection:
        text, own = f'"{MARK}"', {"run_id": run.id}
        connection.execute(schema.canvas_pages.insert(), {**own, "id": "page", "body": text})
        connection.execute(
            schema.debounces.insert(),
            {**own, "token": "t", "version": 1, "step": "a", "state": text, "due_at": each.now},
        )
        inbox.post(connection, [InboxMessage(run.id, inbox.InboxKind.SIGNAL, "go", text)], each.now)
    marked, total = dump(), len(flows.runs(limit=None)) - 3
    assert holding("orchestrator_streams", holding(MARK, marked))

    assert (flows.erase(hero=("user", 1), dry_run=True), dump()) == (total, marked)
    assert flows.erase(hero=("user", 1)) == total
    assert holding(MARK, dump()) == []
    (receipt,) = set(dump()) - set(before)
    assert receipt.startswith("orchestrator_events")
    assert set(before) <= set(dump())
    assert not flows.publish("paid", {"card": MARK}, key=MARK, dedupe="event")
    assert flows.erase(hero=("user", 1)) == 0


@pytest.mark.parametrize("given", [{}, {"id": "x", "key": 1}, {"key": ""}])
def test_the_runs_must_be_named_in_one_way(flows, h, given):
    with pytest.raises(InvalidInput):
        flows.erase(**given)


def test_a_live_run_needs_force_and_leaves_nothing(flows, each, Tree, dump):
    run = flows.start(Tree(card=MARK, depth=2, width=2, holds=True))
    each.drain()
    before = dump()
    with pytest.raises(InvalidTransition, match="force=True"):
        flows.erase(run.id)
    assert dump() == before

    assert flows.erase(run.id, force=True) == 7
    assert holding("orchestrator_workers", dump()) == dump()


def test_a_child_alone_takes_the_quotes_of_its_failure_with_it(flows, each, Tree, dump):
    root = flows.start(Tree(depth=2, fails=True))
    each.drain()
    leaf = flows.runs()[0]
    assert MARK in flows.get(root.id).reason

    assert flows.erase(leaf.id) == 1
    assert holding(MARK, dump()) == []
    assert flows.get(root.id).reason.endswith(f"run {leaf.id}) was erased.")


def test_a_child_goes_with_the_copy_that_its_parents_restart_holds(flows, each, Tree, dump):
    @flows.register
    class Batch(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Tree(card="tok_copied"), Tree(fails=True)])

    run = flows.start(Batch())
    each.drain()
    flows.restart(run.id)
    each.drain()
    first, copy = sorted(each.id for each in flows.runs(flow="Tree") if each.state["card"])

    assert flows.erase(run.id, dry_run=True) == 6
    assert flows.erase(first, dry_run=True) == flows.erase(copy, dry_run=True) == flows.erase(first) == 2
    assert holding("tok_copied", dump()) == []


def test_a_child_goes_with_the_run_that_undid_it(flows, each, dump):
    @flows.register
    class Book(Flow):
        card: str = MARK

        @step
        def book(self, ctx): ...

        @book.compensate
        def refund(self, ctx): ...

    @flows.register
    class Trip(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Book()], undo=True)

        @step
        def give_up(self, ctx):
            return ctx.fail()

    trip = flows.start(Trip())
    each.drain()
    assert flows.erase(trip.id, dry_run=True) == 3
    assert flows.erase(flows.runs(flow="Book")[-1].id) == 2
    assert holding(MARK, dump()) == []


def test_a_waiting_parent_counts_an_erased_child_as_cancelled(flows, each, Tree):
    parent = flows.start(Tree(depth=1, holds=True))
    each.drain()
    (child,) = flows.runs(parent=parent.id)
    with pytest.raises(InvalidTransition, match=f"child of run {parent.id}"):
        flows.erase(child.id)

    flows.erase(child.id, force=True)
    each.drain()
    assert flows.get(parent.id).status == "failed"
    assert flows.get(parent.id).reason.endswith("cancelled: Erased.")


def test_a_running_run_frees_its_key_and_its_slot(flows, each):
    @flows.register
    class Call(Flow):
        @step(limit=Limit(concurrency=1))
        def call(self, ctx): ...

    each.crash_next_step()
    running, in_line = flows.start(Call(), key="k"), flows.start(Call())
    each.drain()
    successor = flows.start(Call(), key="k", on_duplicate="replace")
    each.drain()
    assert [flows.get(run.id).status for run in (running, in_line, successor)] == ["running", "waiting", "waiting"]

    assert flows.erase(running.id, force=True) == 1
    each.drain()
    assert [run.status for run in flows.runs()] == ["finished"] * 2


def test_an_attempt_that_is_running_writes_nothing_back(flows, each, Tree, dump):
    @flows.register
    class Slow(Flow):
        @step
        def work(self, ctx):
            with erasure.outside_steps():
                flows.erase(ctx.run_id, force=True)
            return ctx.spawn([Tree(card=MARK)])

    flows.start(Slow())
    each.drain()
    assert (each.errors, flows.runs(), holding(MARK, dump())) == ([], [], [])


@pytest.mark.parametrize("waits_already", [True, False])
def test_an_event_stays_for_another_run_that_is_owed_it(flows, each, Pay, dump, waits_already):
    erased, other = flows.start_many([Pay(card=MARK)] * 2)
    if waits_already:
        flows.signal(other.id, "go")
    each.drain()
    flows.publish("paid", MARK, key=MARK)

    flows.erase(erased.id, force=True)
    if not waits_already:
        flows.signal(other.id, "go")
    each.drain()
    assert flows.result(other.id) == MARK
    flows.erase(other.id)
    assert holding(MARK, dump()) == []


def test_an_event_that_was_owed_and_never_taken_goes_too(flows, each, Pay, dump):
    run = flows.start(Pay(card=MARK))
    flows.publish("paid", MARK, key=MARK)
    flows.erase(run.id, force=True)
    assert holding(MARK, dump()) == []


def test_it_joins_the_callers_transaction_and_a_sweeper_completes_it(flows, each, Tree, dump, monkeypatch):
    flows.start(Tree(card=MARK, depth=1), key="first")
    flows.start(Tree(card=MARK, depth=1), key="second")
    each.drain()
    before, bind = dump(), sa.create_engine(flows.engine.database.url)
    with Session(bind) as session:
        assert flows.erase(key="first", session=session) == 2
        session.rollback()
        assert dump() == before
        flows.erase(key="first", session=session)
        session.commit()
        assert len(flows.runs()) == 2

        monkeypatch.setattr(erasure.Erasure, "complete", lambda self: None)  # as if it died after its commit
        flows.erase(key="second", session=session)
        session.commit()
    bind.dispose()
    assert len(flows.runs()) == 2
    while erasure.complete_abandoned(flows.engine):
        pass
    assert holding(MARK, dump()) == holding("erasures", dump()) == []


def test_a_tenants_session_erases_only_its_own_runs_and_events(flows, each, Pay, dump):
    bind = sa.create_engine(flows.engine.database.url)
    tenants = {name: Session(bind.execution_options(schema_translate_map={"tenant": name})) for name in ("a", "b")}
    for name, session in tenants.items():
        flows.start(Pay(card="shared"), key=7, context={"of": f"tok_{name}"}, session=session)
        flows.publish("paid", f"tok_{name}", key="shared", session=session)
        session.commit()

    assert flows.erase(key=7, force=True, session=tenants["a"]) == 1
    tenants["a"].commit()
    bind.dispose()
    assert (len(holding("tok_a", dump())), len(holding("tok_b", dump()))) == (0, 2)


def test_a_canvas_goes_with_its_members_its_links_and_its_result(app, flows, h, dump):
    app.conf.result_backend = "cache+memory://"

    @app.task(name="echo", shared=False)
    def echo(value):
        return value

    result = flows.durable(chain(echo.s(MARK).set(link=echo.s()), group(echo.s(), echo.s()), echo.s())).delay()
    h.drain()
    assert app.backend.get_task_meta(result.id, cache=False)["result"] == [MARK, MARK]
    with pytest.raises(InvalidTransition, match="member alone"):
        flows.erase(flows.runs(parent=result.run_id)[0].id)

    assert flows.erase(result.run_id) == 4
    assert holding(MARK, dump()) == []
    assert app.backend.get_task_meta(result.id, cache=False)["status"] == "REVOKED"


def test_prune_leaves_no_event_that_only_pruned_runs_took(flows, each, Pay, dump):
    pay(flows, each, Pay, MARK)
    flows.start(Pay(card="tok_later"))
    assert flows.prune(0) == 1
    assert holding(MARK, dump()) == []
    assert not flows.publish("paid", key=MARK, dedupe="event")


def test_prune_keeps_an_event_for_a_run_that_was_alive(flows, each, Pay):
    slow = flows.start(Pay(card=MARK))
    pay(flows, each, Pay, MARK)
    assert flows.prune(0) == 1
    flows.signal(slow.id, "go")
    each.drain()
    assert flows.result(slow.id) == {"card": MARK}


@pytest.mark.full_size
def test_memory_does_not_grow_with_the_children(flows, each, Tree, rows):
    size = 100_000 if os.environ.get("FULL") else 600
    parent = flows.start(Tree(depth=1))
    each.drain()
    with flows.engine.database.transaction() as connection:
        child = connection.execute(schema.runs.select().where(schema.runs.c.parent_id == parent.id)).one()._asdict()
        given = {name: value for name, value in child.items() if value is not None}
        for start in range(1, size, 2000):
            numbers = range(start, min(start + 2000, size))
            connection.execute(schema.runs.insert(), [given | {"id": f"{no:036}", "child_no": no} for no in numbers])

    tracemalloc.start()
    try:
        assert flows.erase(parent.id) == size + 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (rows("runs"), rows("inbox")) == (0, 0)
    assert peak < 20 * 2**20


def test_a_canvas_that_is_erased_during_a_task_leaves_no_pages(app, flows, h, dump):
    @app.task(name="first", shared=False)
    def first():
        with outside_steps():
            flows.erase(flows.runs()[0].id, force=True)

    @app.task(name="later", shared=False)
    def later(*values): ...

    flows.start(chain(first.s(), *(later.s(MARK * 50) for _ in range(50))))
    h.drain()
    assert holding(MARK, dump()) == []


def test_a_failed_childs_siblings_keep_no_quote_of_it(flows, each, Tree, dump):
    @flows.register
    class Batch(Flow, retry=Retry(max_retries=0, then="fail")):
        @step
        def fan(self, ctx):
            return ctx.spawn([Tree(holds=True), Tree(fails=True)])

    run = flows.start(Batch())
    each.drain()
    assert MARK in flows.get(run.id).reason
    (failed,) = flows.runs(flow="Tree", status="failed")
    flows.erase(failed.id)
    assert holding(MARK, dump()) == []


@pytest.mark.parametrize("when", ["before", "asked", "undoing"])
def test_a_parent_ends_although_the_child_to_undo_is_erased(flows, each, dump, when):
    @flows.register
    class Book(Flow, retry=Retry(max_retries=0)):
        card: str = MARK

        @step
        def book(self, ctx): ...

        @book.compensate
        def refund(self, ctx):
            raise ConnectionError(self.card)

    @flows.register
    class Trip(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Book()], undo=True)

        @step(wait_for="go")
        def give_up(self, ctx):
            return ctx.fail()

    trip = flows.start(Trip())
    each.drain()
    (child,) = flows.runs(flow="Book")
    if when != "before":
        flows.cancel(trip.id)
    if when == "undoing":
        each.drain()
        assert len(flows.runs(flow="Book")) == 2
    flows.erase(child.id, force=True)
    if when == "before":
        flows.signal(trip.id, "go")
    each.drain()
    assert flows.get(trip.id).status in ("failed", "cancelled")
    assert holding(MARK, dump()) == []


@pytest.mark.parametrize("erased", [[0], [0, 1]])
def test_a_race_goes_on_without_its_erased_children(flows, each, Tree, erased):
    @flows.register
    class Race(Flow, retry=Retry(max_retries=0, then="fail")):
        @step
        def fan(self, ctx):
            return ctx.spawn([Tree(holds=True)] * 2, until=1)

    run = flows.start(Race())
    each.drain()
    children = flows.runs(parent=run.id)
    for number in erased:
        flows.erase(children[number].id, force=True)
    for child in flows.runs(parent=run.id):
        flows.signal(child.id, "go")
    each.drain()
    assert flows.get(run.id).status == ("finished" if len(erased) == 1 else "failed")


def test_a_start_after_a_debounced_run_was_erased_makes_another(flows, each, Tree, dump):
    first = flows.start(Tree(), key="k", debounce=60)
    flows.start(Tree(card=MARK), key="k", debounce=60)
    assert flows.erase(key="k", force=True) == 1
    assert holding(MARK, dump()) == []
    second = flows.start(Tree(), key="k", debounce=60)
    assert (second.id != first.id, each.speedrun(second.id).status) == (True, "finished")


def test_it_locks_no_run_while_it_waits_for_a_debounced_start(flows, each, Tree):
    """A worker that begins the run locks the start first, and then looks for the run."""
    database, waits = flows.engine.database, threading.Event()
    if database.is_sqlite:
        pytest.skip("SQLite has one writer")
    run = flows.start(Tree(), key="k", debounce=60)

    def notice(connection, cursor, statement, *_):
        if "orchestrator_debounces" in statement:
            waits.set()

    with ThreadPoolExecutor(1) as pool, database.transaction() as worker:
        worker.execute(schema.debounces.select().with_for_update()).all()
        sa.event.listen(worker.engine, "before_cursor_execute", notice)
        erasing = pool.submit(flows.erase, run.id, force=True)
        assert waits.wait(60)
        assert (worker.execute(schema.runs.select().with_for_update()).all(), erasing.done()) == ([], False)
    assert erasing.result() == 1
    with database.connect() as connection:
        assert connection.execute(schema.debounces.select()).all() == []


@pytest.mark.parametrize("owed", [True, False])
def test_only_a_worker_with_a_flows_code_says_whether_its_runs_are_owed_an_event(
    flows, each, Pay, dump, monkeypatch, owed
):
    @flows.register
    class Refund(Flow):
        card: str

        @step(wait_for="go")
        def approve(self, ctx): ...

        @step(wait_for=PAID)
        def settle(self, ctx):
            return ctx.finish(ctx.signal.payload)

    Describer(flows.engine).store()
    other = flows.start(Refund(card=MARK if owed else "tok_other"))
    flows.start(Pay(card="tok_third"))
    erased, registry = pay(flows, each, Pay, MARK), flows.engine.registry
    code = registry.flows
    monkeypatch.setattr(registry, "flows", {})
    flows.erase(erased.id)
    for names in ([], ["Pay"], ["Refund"]):
        registry.flows = {name: code[name] for name in names}
        assert not all(erasure.complete_abandoned(flows.engine) for _ in range(5))
    registry.flows = code

    assert holding("erasures", dump()) == []
    if owed:
        flows.signal(other.id, "go")
        each.drain()
        assert flows.result(other.id) == {"card": MARK}
    else:
        assert holding(MARK, dump()) == []


@pytest.mark.parametrize("options", [{"debounce": 60}, {"dedupe": 1}, {"on_duplicate": "ignore"}])
def test_a_start_does_not_join_a_run_that_its_transaction_erases(flows, each, Pay, callers_session, options):
    flows.start(Pay(card=MARK), key="customer", **options)
    flows.erase(key="customer", force=True, session=callers_session)
    with pytest.raises(InvalidTransition, match="being erased"):
        flows.start(Pay(card="new"), key="customer", session=callers_session, **options)
    callers_session.commit()
    assert flows.start(Pay(card="new"), key="customer", **options).state["card"] == "new"
