"""`ctx.emit` and `flows.watch`."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
import sqlalchemy as sa

from orchestrator import Flow, Orchestrator, Redacted, Rejected, Retry, RunNotFound, on, step
from orchestrator.errors import InvalidInput
from orchestrator_stores.db import schema
from orchestrator_stores.errors import DatabaseUnavailable


def so_far(flows, run_id, after=None):
    found = []
    with contextlib.suppress(TimeoutError):
        found.extend(flows.watch(run_id, after))
    return found


def told(updates):
    return [(update.kind, update.step, update.value) for update in updates]


def emitted(flows, run_id):
    return [update.value for update in so_far(flows, run_id) if update.kind == "emit"]


class Answer(Flow):
    @step(retry=Retry(max_retries=2, delay=1))
    def write(self, ctx):
        ctx.emit("é 😀")
        ctx.emit({"attempt": ctx.attempt})
        if ctx.attempt == 1:
            raise ConnectionError

    @step(delay=60)
    def skipped(self, ctx): ...

    @step
    async def sign(self, ctx):
        ctx.emit(None)


def test_a_watcher_is_told_all_in_order_and_goes_on_from_any_cursor(flows, each, rows):
    run = flows.start(flows.register(Answer)())
    live = so_far(flows, run.id)
    for move in (each.drain, lambda: each.advance(5), lambda: flows.skip(run.id), each.drain):
        move()
        live += so_far(flows, run.id, live[-1].cursor)
    assert told(live) == [
        ("step", "write", {"visit": 1}),
        ("emit", "write", "é 😀"),
        ("emit", "write", {"attempt": 1}),
        ("retry", "write", {"outcome": "error", "void": 2}),
        ("emit", "write", "é 😀"),
        ("emit", "write", {"attempt": 2}),
        ("step", "skipped", {"visit": 2}),
        ("step", "sign", {"visit": 3}),
        ("emit", "sign", None),
        ("ended", "sign", {"status": "finished", "reason": None}),
    ]
    assert list(flows.watch(run.id)) == live
    for number, update in enumerate(live):
        assert list(flows.watch(run.id, update.cursor)) == live[number + 1 :]
    flows.prune(0)
    assert rows("streams") == 0
    with pytest.raises(RunNotFound):
        list(flows.watch(run.id))


def test_pages_join_without_a_gap_and_a_silent_flow_stores_nothing(flows, h, rows):
    @flows.register
    class Laps(Flow):
        each: int
        left: int

        @step
        def lap(self, ctx):
            for number in range(self.each):
                ctx.emit([self.left, number])
            self.left -= 1
            return ctx.repeat() if self.left else None

    silent = flows.start(Laps(each=0, left=210))
    h.drain()
    assert [update.value for update in flows.watch(silent.id)][:-1] == [{"visit": n + 1} for n in range(210)]
    assert rows("streams") == 0
    busy = flows.start(Laps(each=199, left=3))
    h.drain()
    assert emitted(flows, busy.id) == [[left, number] for left in (3, 2, 1) for number in range(199)]


def test_only_the_interrupted_attempts_items_are_void(flows, h):
    @flows.register
    class Poll(Flow):
        @step
        def poll(self, ctx):
            ctx.emit("tick")
            return ctx.stay(100)

    run = flows.start(Poll())
    h.advance(250)  # the later ticks add nothing to the history
    h.crash_next_step()
    h.advance(90)
    assert told(so_far(flows, run.id)[1:]) == [
        *[("emit", "poll", "tick")] * 4,
        ("retry", "poll", {"outcome": "crashed", "void": 1}),
        ("emit", "poll", "tick"),
    ]


def test_each_pause_is_told_once_and_compensations_follow_in_order(flows, h):
    @flows.register
    class Trip(Flow):
        @step
        def book(self, ctx): ...

        @book.compensate
        def unbook(self, ctx):
            ctx.emit("undone")

        @step
        def pay(self, ctx):
            return ctx.pause("Look")

    run = flows.start(Trip())
    h.drain()
    first = so_far(flows, run.id)[-1]
    assert (first.kind, first.value, so_far(flows, run.id, first.cursor)) == ("paused", {"reason": "Look"}, [])
    flows.resume(run.id)
    h.drain()
    [second] = so_far(flows, run.id, first.cursor)
    assert second.kind == "paused"
    flows.cancel(run.id, "No")
    h.drain()
    rest = list(flows.watch(run.id, second.cursor))
    assert told(rest) == [
        ("step", "book", {"visit": 3}),
        ("emit", "book", "undone"),
        ("ended", "pay", {"status": "cancelled", "reason": "No"}),
    ]
    assert list(flows.watch(run.id, rest[0].cursor)) == rest[1:]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_item_does_not_wait_for_the_steps_transaction(flows, each, calls, is_async):
    def write(self, ctx):
        ctx.session.execute(sa.select(1))
        ctx.emit("after a read")
        ctx.session.execute(schema.workers.delete().where(schema.workers.c.id == "none"))
        ctx.emit("after a write")
        with ThreadPoolExecutor(1) as pool:
            calls.extend(pool.submit(emitted, flows, ctx.run_id).result())

    async def awrite(self, ctx):
        write(self, ctx)

    @flows.register
    class Writes(Flow):
        work = step(awrite if is_async else write)

    run = flows.start(Writes())
    each.drain()
    both = ["after a read", "after a write"]
    assert calls == (both[:1] if flows.engine.database.is_sqlite else both)
    assert (emitted(flows, run.id), flows.get(run.id).status) == (both, "finished")


def test_an_attempt_that_is_over_cannot_emit(flows, each, calls):
    @flows.register
    class Late(Flow):
        @step
        def work(self, ctx):
            calls.append(ctx)
            ctx.emit(ctx.attempt)

    run = flows.start(Late())
    each.crash_next_step()
    each.drain()
    flows.repair()
    calls[0].emit("taken over")
    each.drain()
    calls[1].emit("ended")
    assert emitted(flows, run.id) == [1, 2]


@pytest.mark.parametrize("each", ["postgres", "mysql"], indirect=True)
def test_an_item_cannot_land_behind_the_takeover_that_it_raced(flows, each):
    @flows.register
    class Raced(Flow):
        @step
        def work(self, ctx):
            ctx.emit("first")
            with ThreadPoolExecutor(1) as pool:
                with flows.engine.database.transaction() as takeover:
                    takeover.execute(schema.runs.update().values(fence=schema.runs.c.fence + 1))
                    late = pool.submit(ctx.emit, "late")
                    with pytest.raises(TimeoutError):
                        late.result(0.2)
                late.result()

    run = flows.start(Raced())
    each.tick()
    assert emitted(flows, run.id) == ["first"]


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
def test_an_item_whose_answer_was_lost_is_there_once(flows, each, monkeypatch):
    database = flows.engine.database
    real, lost = database.first_row, []

    def first_row(statement, values):
        row = real(statement, values)
        if "item_value" in values and not lost:
            lost.append(values)
            raise DatabaseUnavailable("gone")
        return row

    monkeypatch.setattr(database, "first_row", first_row)
    run = flows.start(flows.register(Answer)())
    each.drain()
    assert lost and emitted(flows, run.id) == ["é 😀", {"attempt": 1}]


def test_a_handler_is_no_new_step_and_its_rejection_voids_its_items(flows, h):
    @flows.register
    class Chat(Flow):
        @step(delay=60)
        def idle(self, ctx): ...

        @on("say")
        def say(self, ctx):
            ctx.emit(ctx.signal.payload)
            if ctx.signal.payload == "rude":
                raise Rejected("No.")
            ctx.reply("heard")

    run = flows.start(Chat())
    assert asyncio.run(flows.aask(run.id, "say", "kind")) == "heard"
    with pytest.raises(Rejected):
        flows.ask(run.id, "say", "rude")
    assert told(so_far(flows, run.id)) == [
        ("step", "idle", {"visit": 1}),
        ("emit", "idle", "kind"),
        ("emit", "idle", "rude"),
        ("retry", "idle", {"outcome": "rejected", "void": 1}),
    ]


def test_items_are_masked(flows, h):
    @flows.register
    class Pay(Flow):
        card: Annotated[str, Redacted]

        @step
        def pay(self, ctx):
            ctx.emit({"card": "other", "note": f"paid by {self.card}"})
            return ctx.fail(f"{self.card} was declined")

    run = flows.start(Pay(card="4111-1111"))
    h.drain()
    assert [update.value for update in flows.watch(run.id)][1:] == [
        {"card": "[redacted]", "note": "paid by [redacted]"},
        {"status": "failed", "reason": "[redacted] was declined"},
    ]


@pytest.mark.parametrize("flow_settings", [{"max_stream_items": 2, "max_emit_bytes": 10}])
@pytest.mark.parametrize(
    ("values", "cause"), [([1, 2, 3], "max_stream_items"), ([1, "é" * 5], "max_emit_bytes"), ([1, object()], "JSON")]
)
def test_an_item_that_is_refused_pauses_the_run_and_voids_the_attempt(flows, h, values, cause):
    @flows.register
    class Much(Flow):
        @step
        def work(self, ctx):
            for value in values:
                ctx.emit(value)

    run = flows.start(Much())
    h.drain()
    *_, retry, paused = so_far(flows, run.id)
    assert retry.value == {"outcome": "paused", "void": len(values) - 1}
    assert cause in paused.value["reason"]


def test_a_bad_cursor_is_refused(flows, h):
    run, other = flows.start_many([flows.register(Answer)(), Answer()])
    tag = run.id[-8:]
    ahead = [f"{tag}-{rest}" for rest in ("9-0-0-0", "1-99-0-0", "1-0-5-0", "1-0-0-99", "1-0-0-0-end")]
    for cursor in ["x", 5, f"{tag}-{'9' * 30}-0-0-0", so_far(flows, other.id)[0].cursor, *ahead]:
        with pytest.raises(InvalidInput, match="is not a cursor of run"):
            list(flows.watch(run.id, cursor))


def test_a_timeout_ends_the_watch_of_a_run_that_keeps_emitting(flows, h, calls):
    @flows.register
    class Endless(Flow):
        @step
        def work(self, ctx):
            ctx.emit(0)
            with pytest.raises(TimeoutError):
                for update in flows.watch(ctx.run_id, timeout=0):
                    calls.append(update.kind)
                    ctx.emit(0)

    flows.start(Endless())
    h.drain()
    assert calls == ["step", "emit"]


def test_watchers_beside_a_worker_miss_and_repeat_nothing(database_url):
    flows, elsewhere, seen_first = (
        Orchestrator(database=database_url),
        Orchestrator(database=database_url),
        threading.Event(),
    )

    @flows.register
    class Chorus(Flow):
        left: int = 3

        @step(retry=Retry(max_retries=1, delay=0))
        def sing(self, ctx):
            ctx.emit("first")
            assert seen_first.wait(30)
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(ctx.emit, range(5)))
            if ctx.attempt == 1:
                raise ConnectionError
            self.left -= 1
            return ctx.repeat() if self.left else None

    def one_at_a_time():
        found = [next(elsewhere.watch(run.id, timeout=60))]
        while found[-1].kind != "ended":
            found.append(next(elsewhere.watch(run.id, found[-1].cursor, 60)))
        return found

    async def all_along():
        found = []
        async for update in elsewhere.awatch(run.id, timeout=60):
            found.append(update)
            if update.kind == "emit":
                seen_first.set()
        return found

    flows.migrate()
    with flows.worker(), ThreadPoolExecutor(1) as pool:
        run = flows.start(Chorus())
        resumed = pool.submit(one_at_a_time)
        live = asyncio.run(all_along())
        assert live == resumed.result() == list(flows.watch(run.id))
    assert [update.kind for update in live] == ["step", *["emit"] * 6, "retry", *["emit"] * 6] * 3 + ["ended"]
    for each in (flows, elsewhere):
        each.engine.database.close()
