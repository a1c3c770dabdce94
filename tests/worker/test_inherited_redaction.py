"""What is hidden in a run stays hidden in everything that comes from it."""

import logging
from typing import Annotated, Any

import pytest

from orchestrator import Event, Flow, Redacted, Retry, step
from orchestrator_stores.runs import checkpoints

IBAN = 'DE02 "Zoë" 1203'  # JSON and repr escape parts of it
log = logging.getLogger("shop")


@pytest.fixture
def shown(flows, h, caplog):
    """All that people can see of every run."""

    def read():
        runs = flows.runs()
        pictures = [(run.masked(), flows.history(run.id)) for run in runs]
        errors = [repr(error) for error in h.errors]
        return repr([pictures, errors, [(r.getMessage(), r.exc_text, r.exc_info) for r in caplog.records]])

    caplog.set_level(logging.INFO, "shop")
    return read


def hides_it(text):
    return "[redacted]" in text and "Zo" not in text


@pytest.fixture
def transfer(flows):
    @flows.register
    class Transfer(Flow, retry=Retry(max_retries=0, then="fail")):
        to: Any
        depth: int = 0

        @step
        def send(self, ctx):
            log.info("Sending to %s", self.to)
            ctx.record([self.to])
            if self.depth:
                return ctx.spawn([Transfer(to=f"via {self.to}", depth=self.depth - 1)])
            raise OSError(f"{self.to!r} is closed")

    return Transfer


@pytest.fixture
def payout(flows):
    def make(act):
        @flows.register
        class Payout(Flow):
            iban: Annotated[str | None, Redacted] = IBAN
            note: str = ""

            @step
            def pay(self, ctx):
                return act(self, ctx)

            @step
            def report(self, ctx):
                log.info("Noted %s", self.note)

        return Payout()

    return make


def test_children_and_grandchildren_hide_it_and_get_it_whole(flows, h, payout, transfer, shown):
    run = flows.start(payout(lambda flow, ctx: ctx.spawn([transfer(to=flow.iban, depth=1)])))
    assert h.speedrun(run.id).status == "failed"

    (child,) = flows.runs(parent=run.id)
    assert (child.state["to"], child.masked().state["to"]) == (IBAN, "[redacted]")
    assert hides_it(shown())


def test_a_restarted_parent_and_its_children_hide_it(flows, h, payout, transfer, shown):
    run = flows.start(payout(lambda flow, ctx: ctx.spawn([transfer(to=flow.iban)])))
    h.speedrun(run.id)
    h.speedrun(flows.restart(run.id).id)

    assert len(flows.runs(flow=transfer, status="failed")) == 2
    assert hides_it(shown())


def test_a_task_hides_it_in_its_log_its_error_its_result_and_its_restart(flows, h, payout, shown):
    @flows.app.task(name="wire", shared=False)
    def wire(iban, fails):
        log.info("Wiring to %s", iban)
        if fails:
            raise OSError(f"{iban} is closed")
        return {"paid": iban}

    flows.start(payout(lambda flow, ctx: ctx.spawn([wire.s(flow.iban, n) for n in (0, 1)], on_error="collect")))
    h.drain()
    (failed,) = flows.runs(status="failed")
    again = h.speedrun(flows.restart(failed.id).id)

    assert again.masked().state["arguments"] == "[redacted]"
    assert again.reason == "call raised OSError: [redacted] is closed"
    assert hides_it(shown())


@pytest.mark.parametrize("many", [False, True])
def test_a_run_that_a_step_starts_hides_it(flows, h, payout, transfer, shown, many):
    def start(flow, ctx):
        if many:
            flows.start_many([transfer(to=flow.iban)], context={"for": flow.iban})
        else:
            flows.start(transfer(to=1), key=flow.iban, hero=("Account", flow.iban))

    flows.start(payout(start))
    h.drain()

    assert flows.runs(flow=transfer)[0].status == "failed"
    assert hides_it(shown())


@pytest.mark.parametrize("how", ["signal", "event"])
def test_a_run_that_a_step_tells_hides_it(flows, h, payout, shown, how):
    @flows.register
    class Ledger(Flow):
        entry: str = ""

        @step(wait_for=["signal", Event("event")])
        def book(self, ctx):
            self.entry = ctx.signal.payload
            log.info("Booked %s", self.entry)

    def tell(flow, ctx):
        if how == "signal":
            flows.signal(ledger.id, "signal", flow.iban)
        else:
            flows.publish("event", flow.iban)

    ledger = flows.start(Ledger())
    h.drain()
    flows.start(payout(tell))
    h.drain()

    assert flows.result(ledger.id) == {"entry": IBAN}
    assert hides_it(shown())


def test_a_copy_stays_hidden_once_the_marked_field_is_cleared(flows, h, payout, shown):
    def move(flow, ctx):
        flow.note, flow.iban = f"to {flow.iban}", None

    assert h.speedrun(flows.start(payout(move)).id).masked().result == {"iban": None, "note": "to [redacted]"}
    assert hides_it(shown())


@pytest.mark.parametrize("ending", ["state", "finish", "finish and forget"])
def test_a_childs_result_stays_hidden_in_its_parents(flows, h, shown, ending):
    @flows.register
    class Lookup(Flow):
        iban: Annotated[str, Redacted] = ""

        @step
        def find(self, ctx):
            self.iban = IBAN
            result = None if ending == "state" else ctx.finish(f"found {self.iban}")
            if ending == "finish and forget":
                self.iban = ""
            return result

    @flows.register
    class Caller(Flow):
        depth: int
        found: Any = None

        @step
        def fan(self, ctx):
            return ctx.spawn([Caller(depth=self.depth - 1) if self.depth else Lookup()])

        @step
        def join(self, ctx):
            (self.found,) = ctx.results
            log.info("Got %s", self.found)

        @step
        def later(self, ctx):
            return ctx.finish([self.found])

    assert "Zoë" in repr(h.speedrun(flows.start(Caller(depth=1)).id).result)
    assert hides_it(shown())


def test_a_child_stores_only_the_values_that_it_was_given(flows, h, transfer):
    @flows.register
    class Payroll(Flow):
        ibans: Annotated[list[str], Redacted]
        copies: list[str] = []

        @step
        def forget(self, ctx):
            self.copies, self.ibans = self.ibans, []

        @step
        def pay(self, ctx):
            return ctx.spawn([transfer(to=f"to {iban}.") for iban in (*self.copies[:2], "cash")])

    run = flows.start(Payroll(ibans=[f"DE{n:06}" for n in range(200)]))
    h.tick()
    h.tick()

    with flows.engine.database.connect() as connection:
        rows = [checkpoints.read(connection, child.id) for child in flows.runs(parent=run.id)]
    assert {row.child_no: row.hidden for row in rows} == {0: '["DE000000"]', 1: '["DE000001"]', 2: None}
