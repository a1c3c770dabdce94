"""Nothing that a step raises or says strands its run, on any database."""

import asyncio
import pickle
import sys
import threading

import pytest

from orchestrator import Flow, Retry, step
from orchestrator.errors import InvalidInput

AWKWARD = "NUL \0 surrogate \ud800 emoji \U0001f4b8 quote ' %s %(x)s :name \\"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no")

    __repr__ = __str__


class Unpicklable(Exception):
    def __init__(self, one, two):
        super().__init__(threading.Lock())


def recurse():
    recurse()


def throw(error):
    raise error


def chained(depth):
    error = None
    for number in range(depth):
        cause, error = error, ValueError("x" * 1000, number)
        error.__cause__ = cause
    raise error


RAISES = {
    "ValueError": lambda: throw(ValueError(AWKWARD)),
    "KeyError": lambda: throw(KeyError("\U0001f4b8" * 1_000_000)),
    "Unprintable": lambda: throw(Unprintable()),
    "Unpicklable": lambda: throw(Unpicklable(1, 2)),
    "RecursionError": recurse,
    "SystemExit": lambda: sys.exit(3),
    "CancelledError": lambda: throw(asyncio.CancelledError()),
    "GeneratorExit": lambda: throw(GeneratorExit()),
    "MemoryError": lambda: throw(MemoryError()),
    "ExceptionGroup": lambda: throw(ExceptionGroup("several", [Unprintable(), OSError(AWKWARD)])),
    "E" * 255: lambda: throw(type("E" * 300, (Exception,), {})()),
}


def test_any_exception_pauses_its_run_with_a_readable_history(flows, each):
    @flows.register
    class Raising(Flow, retry=Retry(max_retries=0)):
        kind: str

        @step
        def only(self, ctx):
            RAISES[self.kind]()

    for kind in RAISES:
        run = each.speedrun(flows.start(Raising(kind=kind)).id)
        [entry] = flows.history(run.id)
        assert (run.status, run.error_type, entry.error_type) == ("paused", kind, kind)
        assert "in only" in entry.traceback
        assert len(entry.traceback) <= 30_000
        assert len(run.model_dump_json()) < 20_000
    with pytest.raises(TypeError):
        pickle.dumps(each.errors[3])


def test_a_very_long_traceback_keeps_its_end(flows, h):
    @flows.register
    class Chained(Flow):
        @step
        def only(self, ctx):
            chained(300)

    entry = flows.history(h.speedrun(flows.start(Chained()).id).id)[0]
    assert len(entry.traceback) <= 30_000
    assert entry.traceback.endswith("299)\n")


def test_sys_exit_in_an_async_step_is_an_error_too(flows, h):
    @flows.register
    class Exiting(Flow):
        exit: bool

        @step
        async def only(self, ctx):
            if self.exit:
                sys.exit(1)

    assert h.speedrun(flows.start(Exiting(exit=True)).id).error_type == "SystemExit"
    assert h.speedrun(flows.start(Exiting(exit=False)).id).status == "finished"


def test_awkward_text_in_reasons_payloads_and_results(flows, each):
    storable = AWKWARD.replace("\ud800", "")

    @flows.register
    class Echo(Flow):
        @step
        def complain(self, ctx):
            return ctx.pause(AWKWARD)

        @step(wait_for="text")
        def echo(self, ctx):
            return ctx.finish([ctx.signal.payload, ctx.context["note"]])

    h, run = each, flows.start(Echo(), context={"note": storable}, key="\U0001f4b8 '")
    assert "\U0001f4b8" in h.speedrun(run.id).reason
    flows.skip(run.id, by=AWKWARD)
    flows.pause(run.id, AWKWARD)
    flows.resume(run.id)
    with pytest.raises(InvalidInput, match="payload"):
        flows.signal(run.id, "text", AWKWARD)
    flows.signal(run.id, "text", storable)
    assert h.speedrun(run.id).result == [storable, storable]
    assert [found.id for found in flows.runs(key="\U0001f4b8 '")] == [run.id]


@pytest.mark.parametrize("option", ["key", "queue"])
@pytest.mark.parametrize("text", ["a\0", "\ud800", "", "k" * 256])
def test_a_name_that_no_database_could_hold_is_refused(flows, h, option, text):
    @flows.register
    class Named(Flow):
        @step
        def only(self, ctx): ...

    with pytest.raises(InvalidInput, match="1 to 255 characters"):
        flows.start(Named(), **{option: text})
