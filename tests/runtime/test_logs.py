import contextvars
import logging
import threading
from typing import Annotated

import pytest
from pydantic import BaseModel

from orchestrator import Flow, Redacted, Retry, Signal, step

log = logging.getLogger("shop")
IBAN = "DE02120300000000202051"


class Card(BaseModel):
    number: Annotated[str, Redacted]


@pytest.fixture
def logged(flows, h, caplog):
    """Runs `body(flow)` as a step of a flow with redacted fields, and gives the records that it made."""

    def run(body):
        @flows.register
        class Payout(Flow):
            iban: Annotated[str, Redacted] = IBAN
            card: Card | None = None

            @step
            def pay(self, ctx):
                body(self)

        run = flows.start(Payout())
        h.drain()
        assert not h.errors
        assert flows.get(run.id).status == "finished"
        return [record for record in caplog.records if record.name == "shop"]

    return run


def test_records_name_their_run_flow_and_step_only_during_an_attempt(flows, h, caplog):
    @flows.register
    class Trip(Flow, express=True):
        @step
        def book(self, ctx):
            log.warning("booking")

        @step
        async def fly(self, ctx):
            log.warning("flying")

    run = flows.start(Trip())
    h.drain()
    log.warning("after")
    shown = logging.Formatter("%(run_id)s %(flow)s %(step)s %(message)s")
    assert [shown.format(record) for record in caplog.records] == [
        f"{run.id} Trip book booking",
        f"{run.id} Trip fly flying",
        "- - - after",
    ]


def test_an_applications_own_extra_of_the_same_name_wins(logged):
    [record] = logged(lambda flow: log.warning("training", extra={"step": 7}))
    assert (record.step, record.flow) == (7, "Payout")


def test_a_thread_that_is_given_the_context_is_labelled_and_masked(logged):
    def body(flow):
        thread = threading.Thread(target=contextvars.copy_context().run, args=(log.warning, flow.iban))
        thread.start()
        thread.join()

    [record] = logged(body)
    assert (record.step, record.getMessage()) == ("pay", "[redacted]")


@pytest.mark.parametrize(
    "write",
    [
        lambda flow: log.warning(f"to {flow.iban}"),
        lambda flow: log.warning("100%% to %s", flow.iban),
        lambda flow: log.warning("to %r", flow),
        lambda flow: log.warning("to %(to)s", {"to": flow.iban}),
        lambda flow: log.warning(flow),
        lambda flow: log.warning({"event": "paid", "to": [flow.iban]}),
        lambda flow: log.warning("paid", extra={"account": flow.iban}),
        lambda flow: log.warning("paid", extra={"state": flow.model_dump()}),
        lambda flow: log.warning("failed", exc_info=ValueError(flow.iban)),
    ],
)
def test_a_redacted_value_is_nowhere_in_a_record(logged, write):
    [record] = logged(write)
    everything = logging.Formatter().format(record) + repr(vars(record))
    assert IBAN not in everything
    assert "[redacted]" in everything


def test_a_value_set_during_the_step_is_masked_and_so_is_the_one_it_replaced(logged):
    def body(flow):
        flow.iban, flow.card = "NL91ABNA0417164300", Card(number="4242424242424242")
        log.warning("%s, then %s, or %s", IBAN, flow.iban, flow.card.number)

    assert logged(body)[0].getMessage() == "[redacted], then [redacted], or [redacted]"


def test_the_cause_of_a_logged_exception_is_masked_and_its_traceback_kept(logged):
    def body(flow):
        try:
            try:
                raise KeyError(flow.iban)
            except KeyError as error:
                raise RuntimeError("the bank refused") from error
        except RuntimeError:
            log.exception("failed")

    text = logging.Formatter().format(logged(body)[0])
    assert "KeyError: '[redacted]'" in text
    assert "in body" in text
    assert "RuntimeError: the bank refused" in text


def test_a_record_without_a_secret_keeps_its_arguments_and_exception(logged):
    error, marker = ValueError("plain"), object()
    [record] = logged(lambda flow: log.warning("%d parcels", 3, exc_info=error, extra={"marker": marker}))
    assert (record.msg, record.args, record.exc_info[1], record.marker) == ("%d parcels", (3,), error, marker)


def test_a_structured_message_stays_a_dict(logged):
    [record] = logged(lambda flow: log.warning({"event": "paid", "iban": flow.iban[:4], "cents": 5}))
    assert record.msg == {"event": "paid", "iban": "[redacted]", "cents": 5}


def test_a_record_that_cannot_be_formatted_neither_leaks_nor_fails_the_step(logged):
    [record] = logged(lambda flow: log.warning("%d", flow.iban, extra={"account": flow.iban}))
    assert "Withheld" in record.getMessage()
    assert IBAN not in repr(vars(record))


def test_a_signals_redacted_payload_is_masked(flows, h, caplog):
    @flows.register
    class Pay(Flow):
        @step(wait_for=Signal("card", Card))
        def charge(self, ctx):
            log.warning("charging %s", ctx.signal.payload.number)

    flows.signal(flows.start(Pay()).id, "card", {"number": "4242424242424242"})
    h.drain()
    assert caplog.messages == ["charging [redacted]"]


def test_celerys_record_of_a_failed_step_names_the_run(flows, h, caplog):
    @flows.register
    class Payout(Flow, retry=Retry(max_retries=0)):
        @step
        def pay(self, ctx):
            raise OSError("refused")

    run = flows.start(Payout())
    h.drain()
    [record] = [record for record in caplog.records if record.name == "celery.app.trace"]
    assert (record.run_id, record.flow, record.step) == (run.id, "Payout", "pay")
