"""Async steps share one event loop, and nothing that an attempt began outlives it."""

import asyncio
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import StepTimeout
from orchestrator.runtime.coroutines import run_to_end
from orchestrator.runtime.event_loop import off_loop


async def fail():
    await asyncio.sleep(0)
    raise ConnectionError


@pytest.mark.parametrize("ending", ["raises", "returns", "times out"])
def test_tasks_are_cancelled_and_have_cleaned_up_when_the_call_ends(ending):
    left, cleaned = [], []

    async def linger(depth):
        try:
            if depth:
                left.append(asyncio.ensure_future(linger(depth - 1)))
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(depth)

    async def work():
        left.append(asyncio.shield(linger(1)))
        while len(left) < 2:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        if ending != "returns":
            await asyncio.gather(left[0], fail() if ending == "raises" else asyncio.sleep(600))

    if ending == "returns":
        run_to_end(work())
    else:
        with pytest.raises(ConnectionError if ending == "raises" else StepTimeout):
            run_to_end(work(), 0.2 if ending == "times out" else None)
    assert sorted(cleaned) == [0, 1]


def test_a_running_thread_is_waited_for_and_a_timer_is_cancelled():
    began, done, timers = threading.Event(), [], []

    def call_out():
        began.set()
        time.sleep(0.1)
        done.append("thread")

    async def fail_once_begun():
        await asyncio.to_thread(began.wait)
        raise ConnectionError

    async def work():
        timers.append(asyncio.get_running_loop().call_later(600, done.append, "timer"))
        await asyncio.gather(asyncio.to_thread(call_out), fail_once_begun())

    with pytest.raises(ConnectionError):
        run_to_end(work())
    assert (done, timers[0].cancelled()) == (["thread"], True)


def test_a_task_with_a_context_of_its_own_is_kept_with_all_that_it_begins():
    async def connect():
        return asyncio.create_task(asyncio.sleep(600))

    async def work():
        return await asyncio.create_task(connect(), context=contextvars.Context())

    async def disconnect(reader):
        return reader.cancel()

    assert run_to_end(disconnect(run_to_end(work())))


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_an_exception_that_asyncio_treats_specially_reaches_the_caller_and_the_loop_goes_on(error):
    async def work():
        await asyncio.sleep(0)
        raise error

    with pytest.raises(error):
        run_to_end(work())
    assert run_to_end(asyncio.sleep(0, "alive")) == "alive"


def test_a_blocking_call_lets_other_attempts_run_but_not_its_own_tasks():
    blocked, released, order = threading.Event(), threading.Event(), []

    def block():
        blocked.set()
        assert released.wait(60)
        order.append(("blocking call", threading.get_ident()))

    async def sibling():
        order.append("sibling")

    async def work():
        task = asyncio.create_task(sibling())
        off_loop(block)
        await task

    async def release():
        await asyncio.to_thread(blocked.wait)
        released.set()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_to_end, release())
        run_to_end(work())
        other.result()
    assert order == [("blocking call", threading.get_ident()), "sibling"]


def test_a_timeout_during_a_blocking_call_takes_effect_at_the_next_await():
    reached = []

    async def work():
        off_loop(lambda: time.sleep(0.1))
        reached.append("after the call")
        await asyncio.sleep(600)

    with pytest.raises(StepTimeout):
        run_to_end(work(), 0.02)
    assert reached == ["after the call"]


def test_async_code_may_cause_more_async_code_to_be_run():
    async def work():
        from_callback = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(lambda: from_callback.set_result(run_to_end(asyncio.sleep(0, 2))))
        return run_to_end(asyncio.sleep(0, 1)), await from_callback

    assert run_to_end(work()) == (1, 2)
