"""What a declared result, and the other types of a flow, do at run time."""

import asyncio
import pickle
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar

import pytest
from pydantic import BaseModel, Field

from orchestrator import (
    DefinitionError,
    Event,
    Flow,
    Limit,
    Redacted,
    Retry,
    Run,
    RunPaused,
    Signal,
    StateError,
    StepContext,
    on,
    step,
)
from orchestrator.authoring.descriptions import describe

T = TypeVar("T")


class Receipt(BaseModel):
    total: Decimal = Field(alias="Total")
    day: date


class LongReceipt(Receipt):
    lines: int = 1


class Token(BaseModel):
    token: Annotated[str, Redacted]


RECEIPT = Receipt(Total=Decimal("1.10"), day=date(2030, 1, 7))
AS_JSON = {"total": "1.10", "day": "2030-01-07"}
SHARED = Limit["Checkout"](concurrency=1)


class Checkout(Flow[Receipt], queue="payments", version=2):
    order_id: int = 1

    @step(limit=SHARED)
    def charge(self, ctx: StepContext[Receipt]):
        return ctx.finish(RECEIPT)


@pytest.fixture
def played(flows, h):
    """Starts a flow and lets it go as far as it can. It returns the run as `start` did."""

    def play(flow, **options):
        run = flows.start(flow, **options)
        h.drain()
        return run

    return play


def flow_of(flows, base, body, **options):
    @flows.register
    class Job(base):
        @step(**options)
        def work(self, ctx):
            return body(ctx)

    return Job


def test_a_run_gives_the_declared_type_and_an_id_gives_json(flows, played):
    run = played(flows.register(Checkout)())
    assert flows.result(run) == asyncio.run(flows.aresult(run)) == flows.result(flows.get(run)) == RECEIPT
    assert flows.result(run.id) == asyncio.run(flows.aresult(run.id)) == flows.get(run).result == AS_JSON


@pytest.mark.parametrize(
    ("base", "given", "read"),
    [
        (Flow, RECEIPT, AS_JSON),
        (Flow[Any], RECEIPT, AS_JSON),
        (Flow[Receipt], AS_JSON, RECEIPT),
        (Flow[list[Receipt]], [RECEIPT], [RECEIPT]),
        (Flow[Receipt | None], None, None),
        (Flow[tuple[Decimal, int]], (Decimal(1), 2), (Decimal(1), 2)),
    ],
)
def test_results_of_each_kind(flows, played, base, given, read):
    assert flows.result(played(flow_of(flows, base, lambda ctx: ctx.finish(given))())) == read


@pytest.mark.parametrize("base", [Flow[None], Flow[Receipt | None]])
@pytest.mark.parametrize("body", [lambda ctx: ctx.finish(), lambda ctx: None])
def test_no_value_is_none_where_the_type_allows_it(flows, played, base, body):
    assert flows.result(played(flow_of(flows, base, body)())) is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda ctx: ctx.finish({"total": "1"}), "The result of Job.work is not valid. day: Field required"),
        (lambda ctx: ctx.finish(None), "The result of Job.work is not valid"),
        (lambda ctx: ctx.finish(LongReceipt(Total=1, day=RECEIPT.day)), "would not come back"),
        (lambda ctx: ctx.finish(), "gave ctx.finish no result, but the flow declares Receipt"),
        (lambda ctx: None, "Job.work would finish the run with no result"),
        (lambda ctx: ctx.skip(), "Job.work would finish the run with no result"),
        (lambda ctx: ctx.spawn([]), "Job.work would finish the run with no result"),
    ],
)
def test_a_result_that_does_not_fit_pauses_the_run_at_its_step(flows, played, body, reason):
    run = played(flow_of(flows, Flow[Receipt], body)())
    with pytest.raises(RunPaused, match=reason):
        flows.result(run)
    assert flows.get(run).step == "work"


def test_the_last_step_cannot_be_skipped_by_its_options(flows, played):
    with pytest.raises(DefinitionError, match="could finish without its Receipt"):
        flow_of(flows, Flow[Receipt], print, retry=Retry(then="skip"))
    run = played(flow_of(flows, Flow[Receipt], print, skip_if=lambda flow: True)())
    assert "would finish the run with no result" in flows.get(run).reason


def test_earlier_steps_handlers_and_finalize_need_no_result(flows, played, h):
    @flows.register
    class Job(Flow[Receipt]):
        @step
        def first(self, ctx): ...

        @step(wait_for="go")
        def last(self, ctx):
            return ctx.finish(RECEIPT)

        @on("note")
        def note(self, ctx): ...

        def finalize(self, ctx): ...

    run = played(Job())
    for name in ("note", "go"):
        flows.signal(run, name)
        h.drain()
    assert flows.result(run) == RECEIPT


def test_a_result_from_before_the_type_changed_is_still_read_by_id(flows, played):
    run = played(flow_of(flows, Flow, lambda ctx: ctx.finish("paid"))())
    del flows.engine.registry.flows["Job"]
    flow_of(flows, Flow[Receipt], lambda ctx: None)
    with pytest.raises(StateError, match=r"does not fit Receipt.*Pass the run's id"):
        flows.result(run)
    assert flows.result(run.id) == "paid"


@pytest.mark.parametrize(
    ("kind", "value"), [(Token, Token(token="tok_secret")), (Annotated[str, Redacted], "tok_secret")]
)
def test_a_redacted_result_is_masked_in_its_run_and_in_the_parent(flows, played, kind, value):
    child = flow_of(flows, Flow[kind], lambda ctx: ctx.finish(value))

    @flows.register
    class Parent(Flow):
        @step
        def begin(self, ctx):
            return ctx.spawn([child()])

        @step
        def end(self, ctx):
            return ctx.finish(f"got {ctx.results[0]}")

    parent = played(Parent())
    assert "tok_secret" in flows.result(parent)
    assert flows.result(flows.runs(parent=parent)[0]) == value
    assert ["tok_secret" in run.masked().model_dump_json() for run in flows.runs()] == [False, False]


def test_the_type_leaves_the_class_as_it_was(flows):
    class Express(Checkout): ...

    assert Checkout.__bases__ == (Flow,)
    assert Checkout.__flow_options__ == {"name": "Checkout", "version": 2, "queue": "payments"}
    assert Express.__flow_options__ == {"name": "Express", "version": 1, "queue": "payments"}
    assert Express.__flow_result__.kind is Receipt
    assert Flow.__flow_options__ == {}
    assert pickle.loads(pickle.dumps(Checkout(order_id=3))) == Checkout(order_id=3)
    assert Run[Receipt] is Run
    assert SHARED.name == f"{__name__}.SHARED"
    assert Signal[Receipt]("paid", Receipt) == Signal("paid", Receipt)
    assert Event[Receipt]("paid", Receipt) == Event("paid", Receipt)

    described = []
    for base in (Flow, Flow[Receipt]):
        flow_of(flows, base, lambda ctx: None)
        described.append(describe(flows.engine.registry.flows.pop("Job"), flows.engine.queue_for))
    assert described[0] == described[1]


def test_generic_flows(flows, played):
    class Holds(Flow, Generic[T]):
        value: T

    class Gives(Flow[list[T]], Generic[T]): ...

    assert Holds[int](value="1").value == 1
    assert Holds[int].__flow_result__ is None
    run = played(flow_of(flows, Gives[Receipt], lambda ctx: ctx.finish([AS_JSON]))())
    assert flows.result(run) == [RECEIPT]


@pytest.mark.parametrize(
    ("kind", "message"), [("Receipt", "in quotes"), (asyncio.Lock, "pydantic knows"), ((int, str), "takes one type")]
)
def test_a_type_that_cannot_be_a_result_is_refused(kind, message):
    with pytest.raises(DefinitionError, match=message):

        class Job(Flow[kind]): ...


@pytest.mark.parametrize("annotation", [StepContext[Token], "StepContext[Token]"])
def test_the_context_of_another_result_is_refused(annotation):
    with pytest.raises(DefinitionError, match=r"Job.work .* Write StepContext\[Receipt\]"):

        class Job(Flow[Receipt]):
            @step
            def work(self, ctx: annotation): ...


def test_hero_as(flows, played):
    job = flow_of(flows, Flow, lambda ctx: ctx.finish(ctx.hero_as(tuple)))
    assert flows.result(played(job(), hero=("order", "7"))) == ["order", "7"]
    with pytest.raises(RunPaused, match="needs a hero of class tuple, but the run has none"):
        flows.result(played(job()))


def test_calls_take_a_run_for_its_id(flows, played):
    go = Signal("go", int)
    run = played(flow_of(flows, Flow, lambda ctx: ctx.reply(ctx.received(go)), wait_for=go)())
    assert flows.pause(run).status == "paused"
    assert flows.resume(run).id == run.id
    again = flows.restart(flows.cancel(run, force=True))
    assert flows.ask(again, go, 3) == 3
    assert list(flows.watch(again))[-1].kind == "ended"
    assert flows.history(again) == flows.history(again.id)
    assert flows.erase(again) == 2
