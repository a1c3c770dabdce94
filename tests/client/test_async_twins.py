"""Every call that waits or touches the database has an async twin."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Flow, Orchestrator, step

# These define things, or give an object or a block that does the work later.
NEED_NO_TWIN = {"register", "schedule", "listen", "prepare_session", "handler", "durable", "worker"}
WAITS = {"result", "watch", "ask"}
METHODS = {name: member for name, member in inspect.getmembers(Orchestrator, inspect.isfunction) if name[0] != "_"}
PLAIN = sorted(name for name in METHODS.keys() - NEED_NO_TWIN if not (name[0] == "a" and name[1:] in METHODS))


class Review(Flow):
    @step(wait_for="verdict", deadline=3600)
    def wait(self, ctx):
        ctx.emit(ctx.signal.payload)
        return ctx.finish(ctx.signal.payload)


@pytest.mark.parametrize("name", PLAIN)
def test_a_call_has_a_twin_with_its_arguments(name):
    twin = METHODS.get(f"a{name}")
    assert twin, f"Add a{name} to AsyncCalls."
    assert inspect.iscoroutinefunction(twin) or "AsyncIterator" in twin.__annotations__["return"]
    assert list(inspect.signature(twin).parameters.values()) == list(
        inspect.signature(METHODS[name]).parameters.values()
    )


@pytest.mark.parametrize("name", sorted(set(PLAIN) - WAITS))
def test_a_twin_passes_on_every_argument_and_leaves_the_loop(flows, monkeypatch, name):
    signature = inspect.signature(getattr(flows, name))
    given = {each: f"the {each}" for each in signature.parameters.keys() - {"session", "progress", "filters"}}
    filters = {"flow": "Review"} if "filters" in signature.parameters else {}
    calls = []

    def plain(*args, **options):
        calls.append((signature.bind(*args, **options).arguments, threading.current_thread()))

    monkeypatch.setattr(flows, name, plain)
    asyncio.run(getattr(flows, f"a{name}")(**given, **filters))
    [(received, thread)] = calls
    assert {each: received[each] for each in given} == given
    assert received.get("filters", {}) == filters
    assert thread is not threading.current_thread()


def test_a_run_is_operated_from_async_code(flows, h):
    flows.register(Review)

    async def main():
        [run] = await flows.astart_many([Review()])
        h.drain()
        assert (await flows.apause(run.id, by="ann")).status == "paused"
        assert (await flows.abulk("resume", flow=Review)).done == [run.id]
        with pytest.raises(TimeoutError, match="drain or speedrun"):
            await flows.aresult(run.id)
        await flows.asignal(run.id, "verdict", "yes")
        h.drain()
        assert await flows.aresult(run.id) == "yes"
        assert [update async for update in flows.awatch(run.id)] == list(flows.watch(run.id))
        assert await flows.ahistory(run.id) == flows.history(run.id)
        assert await flows.aprune(0) == 1

    asyncio.run(main())


def test_a_read_in_an_async_step_sees_what_the_step_has_started(flows, h, calls):
    flows.register(Review)

    @flows.register
    class Opens(Flow):
        @step
        async def open(self, ctx):
            await flows.acount()
            calls.append(ctx._active.transaction.used)
            calls.append((await flows.aget((await flows.astart(Review())).id)).flow)

    flows.start(Opens())
    h.drain()
    assert calls == [False, "Review"]


def test_a_long_call_holds_up_no_other_and_stops_when_cancelled(flows, h):
    flows.register(Review)
    flows.start_many([Review() for _ in range(5)])
    reached, go_on, threads = threading.Event(), threading.Event(), []

    def progress(done, total):
        threads.append(threading.current_thread())
        reached.set()
        go_on.wait(30)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        bulk = asyncio.create_task(flows.abulk("pause", flow=Review, progress=progress))
        await asyncio.to_thread(reached.wait, 30)
        assert len(await flows.aruns(status="paused")) == 1
        bulk.cancel()
        await asyncio.wait([bulk])

    asyncio.run(main())
    go_on.set()
    threads[0].join(30)
    assert len(flows.runs(status="paused")) == 2
