import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from orchestrator import Flow, Retry, step
from orchestrator.contrib import tracing
from orchestrator_stores.errors import ConfigurationError


class Parcel(Flow):
    @step
    def pack(self, ctx):
        pass


class Order(Flow, express=True):
    @step
    def check(self, ctx):
        pass

    @step
    def split(self, ctx):
        return ctx.spawn([Parcel(), Parcel()])

    @step(delay=86400)
    def ship(self, ctx):
        pass


class Approval(Flow):
    @step(wait_for="ok")
    def review(self, ctx):
        pass


class Broken(Flow):
    @step(retry=Retry(max_retries=1, delay=0))
    def pay(self, ctx):
        raise ValueError("customer 42")


@pytest.fixture(autouse=True)
def _register(flows):
    for flow in (Parcel, Order, Approval, Broken):
        flows.register(flow)


class Traced:
    def __init__(self, flows):
        exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        tracing.instrument(flows, provider)
        self.span, self.spans = provider.get_tracer("shop").start_as_current_span, exporter.get_finished_spans

    def tree(self):
        """Each span's name with its parent's."""
        names = {span.context.span_id: span.name for span in self.spans()}
        return sorted((span.name, names[span.parent.span_id] if span.parent else "") for span in self.spans())

    def traces(self):
        return {span.context.trace_id for span in self.spans()}

    def named(self, name):
        return [span for span in self.spans() if span.name == name]


@pytest.fixture
def traced(flows, h):
    return Traced(flows)


def test_one_trace_leads_from_the_caller_through_steps_children_and_lost_messages(flows, h, traced):
    with traced.span("request"):
        run = flows.start(Order())
    h.lose_messages()
    assert h.speedrun(run.id).status == "finished"
    assert len(traced.traces()) == 1
    assert traced.tree() == [
        ("Order.check", "start Order"),
        ("Order.ship", "start Order"),
        ("Order.split", "start Order"),
        *[("Parcel.pack", "start Parcel")] * 2,
        ("request", ""),
        ("start Order", "request"),
        *[("start Parcel", "Order.split")] * 2,
    ]
    assert dict(traced.named("Order.ship")[0].attributes) == {
        "orchestrator.run_id": run.id,
        "orchestrator.flow": "Order",
        "orchestrator.step": "ship",
        "orchestrator.visit": 3,
        "orchestrator.attempt": 1,
        "orchestrator.outcome": "done",
        "orchestrator.status": "finished",
    }


def test_runs_started_outside_any_span_get_a_trace_each(flows, h, traced):
    flows.start_many([Parcel(), Parcel()])
    h.drain()
    assert (len(traced.spans()), len(traced.traces())) == (4, 2)


def test_a_run_started_by_a_process_without_tracing_still_has_one_trace(flows, h):
    run = flows.start(Order())
    traced = Traced(flows)
    h.speedrun(run.id)
    assert (len(traced.spans()), len(traced.traces())) == (7, 1)


def test_a_failed_attempt_has_the_errors_type_but_not_its_message(flows, h, traced):
    flows.start(Broken())
    h.drain()
    attempts = traced.named("Broken.pay")
    assert [span.attributes["orchestrator.status"] for span in attempts] == ["ready", "paused"]
    for span in attempts:
        assert (span.status.status_code, span.attributes["error.type"]) == (trace.StatusCode.ERROR, "ValueError")
        assert "customer" not in span.to_json()


def test_a_recovered_crash_shows_in_the_trace(flows, h, traced):
    h.crash_next_step()
    flows.start(Parcel())
    h.advance(60)
    assert traced.named("attempt crashed")[0].attributes["error.type"] == "WorkerLost"
    assert len(traced.traces()) == 1


def test_a_signal_is_in_the_runs_trace_and_links_to_its_sender(flows, h, traced):
    run = flows.start(Approval())
    h.drain()
    with traced.span("click") as click:
        flows.signal(run.id, "ok")
    [received] = traced.named("signal received")
    assert received.context.trace_id == traced.named("start Approval")[0].context.trace_id
    assert [link.context.span_id for link in received.links] == [click.context.span_id]


def test_a_caller_that_is_not_sampled_gets_no_spans(flows, h, traced):
    with TracerProvider(ALWAYS_OFF, shutdown_on_exit=False).get_tracer("shop").start_as_current_span("request"):
        run = flows.start(Order())
    assert h.speedrun(run.id).status == "finished"
    assert not traced.spans()


def test_baggage_is_not_stored(flows, h, traced):
    token = context.attach(baggage.set_baggage("session", "hunter2"))
    flows.start(Parcel())
    context.detach(token)
    with flows.engine.database.connect() as connection:
        row = str(connection.exec_driver_sql("SELECT * FROM orchestrator_runs").one())
    assert "traceparent" in row
    assert "hunter2" not in row


def test_instrumenting_twice_is_refused(flows, traced):
    with pytest.raises(ConfigurationError, match="once"):
        tracing.instrument(flows)
