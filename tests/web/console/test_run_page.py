import re
from datetime import timedelta
from decimal import Decimal

import pytest

from orchestrator import Flow, Orchestrator, Signal, step
from orchestrator.client import restarting
from orchestrator.testing import Harness
from tests.web.console import shop
from tests.web.console.reader import Reader, dialog, hidden, link, listed, section, steps, words


def act(console, run, action, page=None, **fields):
    """Post a form of the run's page as it is now, or of an older `page`."""
    page = page or console.read(f"/runs/{run.id}")
    form = re.search(r'<form class="card asks".*?</form>', page, re.DOTALL) if action == "signal" else None
    return console.post(f"/runs/{run.id}", data=hidden(form[0] if form else dialog(page, action)) | fields)


def rested(flows, harness, flow, **options):
    run = flows.start(flow, **options)
    harness.advance(5)
    return flows.get(run.id)


def test_the_steps_after_a_failed_one_are_shown_as_not_run(console, flows, harness):
    page = console.read(f"/runs/{rested(flows, harness, shop.Payout()).id}")
    assert steps(page) == {"verify": "done", "transfer": "failed", "book": "not run", "notify": "not run"}
    assert page.count("url(#tip-taken)") == 3


def test_a_detour_and_compensations_are_drawn(console, flows, harness):
    run = rested(flows, harness, shop.Checkout(order_id=1))
    harness.advance(timedelta(days=3))
    flows.signal(run.id, "approval", {"ok": False})
    harness.drain()
    page = console.read(f"/runs/{run.id}")
    assert steps(page) == {
        **dict.fromkeys(("reserve_stock", "charge"), "undone"),
        "review": "failed",
        "escalate": "done",
        **dict.fromkeys(("ship", "send_receipt"), "not run"),
    }
    assert page.count("url(#tip-taken)") == 6
    timeline = words(section(page, "timeline"))
    assert "review waited for approval 2d" in timeline
    assert "Went to escalate." in timeline
    assert "Signal approval received" in timeline


def test_the_path_through_a_finalizer_ends_at_the_end(console, flows, harness):
    @flows.register
    class Tidy(shop.Payout, name="Tidy"):
        def finalize(self, ctx):
            pass

    page = console.read(f"/runs/{rested(flows, harness, Tidy()).id}")
    assert (steps(page)["finalize"], steps(page)["book"], page.count("url(#tip-taken)")) == ("done", "not run", 4)


def test_a_server_without_the_flows_code_shows_the_steps_taken_and_can_cancel(flows, sqlite_url):
    with Harness(flows, sqlite_url) as harness:
        run = rested(flows, harness, shop.Checkout(order_id=1, declines=2))
    bare = Orchestrator()
    with Harness(bare, sqlite_url), Reader(bare) as console:
        page = console.read(f"/runs/{run.id}")
        assert steps(page) == {"reserve_stock": "done", "charge": "paused · 2 attempts"}
        assert run.state["card"] not in page
        assert "lacks the flow" in console.read("/flows/Checkout")
        act(console, run, "cancel", force="on")
        assert bare.get(run.id).status == "cancelled"


def test_a_redacted_value_is_on_no_page(console, flows, harness):
    card = "5555444433331111"
    run = rested(flows, harness, shop.Checkout(order_id=1, card=card, declines=2), key=card, context={"card": card})
    other = rested(flows, harness, shop.Checkout(order_id=2, card=card))
    flows.pause(other.id, f"Is {card} stolen?")
    for path in (f"/runs/{run.id}", f"/runs/{other.id}", "/runs", "/", "/flows/Checkout", "/bulk?action=resume"):
        page = console.read(path)
        assert card not in page and "[redacted]" in page, path


def test_a_redacted_value_stays_hidden_in_a_run_that_a_step_starts(console, flows, harness):
    @flows.register
    class Refund(shop.Checkout, name="Refund"):
        @step
        def reserve_stock(self, ctx):
            flows.start(shop.Haggle(), key=self.card)

    run = rested(flows, harness, Refund(order_id=1))
    page = console.read("/runs", flow="Haggle")
    assert run.state["card"] not in page and "[redacted]" in page


def test_a_password_in_a_url_is_not_shown(console, flows, harness):
    run = rested(flows, harness, shop.Payout(error="No answer from amqp://shop:hunter2@mq/"))
    page = console.read(f"/runs/{run.id}")
    assert "hunter2" not in page and "shop:***@mq" in page


def test_a_huge_state_is_cut_off(console, flows, harness):
    page = console.read(f"/runs/{flows.start(shop.Export(path='x' * 2_000_000)).id}")
    assert len(page) < 100_000 and "more characters" in page
    assert "x" * 2_000_000 in console.read(link(page, "Show all"))


def test_the_whole_of_a_long_output_is_a_link_away_and_is_masked(console, flows, harness):
    @flows.register
    class Statement(shop.Checkout, name="Statement"):
        @step
        def reserve_stock(self, ctx):
            ctx.record(["x" * 5000, self.card, "the end"])

    run = rested(flows, harness, Statement(order_id=1))
    whole = console.read(link(console.read(f"/runs/{run.id}"), "Show all"))
    assert "the end" in whole and run.state["card"] not in whole + console.read(f"/runs/{run.id}/state")


def test_a_parent_and_its_children_lead_to_each_other(console, flows, harness):
    run = rested(flows, harness, shop.Billing(size=3, broken=[1]))
    page = console.read(f"/runs/{run.id}")
    [paused] = listed(console.read(link(page, "Paused 1")))
    assert (len(listed(page)), flows.get(paused).state["number"]) == (3, 1)
    assert link(page, paused) == f"/runs/{paused}"
    assert f"/runs/{run.id}?spawn=1" in console.read(f"/runs/{paused}")


def test_pause_resume_at_a_step_skip_and_cancel(console, flows, harness):
    run = rested(flows, harness, shop.Checkout(order_id=1))
    assert "On hold" in act(console, run, "pause", reason="On hold").text
    act(console, run, "resume", step="charge")
    run = flows.get(run.id)
    assert run.step == "charge"
    act(console, run, "skip")
    run = flows.get(run.id)
    assert run.step == "review"
    act(console, run, "cancel", reason="A duplicate")
    harness.drain()
    assert (flows.get(run.id).status, flows.get(run.id).reason) == ("cancelled", "A duplicate")
    assert {entry.by for entry in flows.history(run.id) if entry.kind == "operator"} == {"local"}


@pytest.mark.parametrize("action", ["skip", "resume"])
def test_an_action_from_an_old_page_does_not_reach_the_next_step(console, flows, action):
    run = flows.pause(flows.start(shop.Payout()).id)
    page = console.read(f"/runs/{run.id}")
    flows.skip(run.id)
    flows.pause(run.id)
    reply = act(console, run, action, page)
    assert reply.status_code == 409 and "moved on to transfer" in reply.text
    assert (flows.get(run.id).status, flows.get(run.id).step) == ("paused", "transfer")


def test_a_restart_that_is_sent_twice_makes_one_run(console, flows, harness):
    run = rested(flows, harness, shop.Payout())
    page = console.read(f"/runs/{run.id}")
    first, second = act(console, run, "restart", page), act(console, run, "restart", page)
    assert (first.url.path, second.status_code) == (f"/runs/{flows.runs()[0].id}", 409)
    assert len(flows.runs()) == 2
    page = console.read(f"/runs/{run.id}")
    assert "It was restarted before" in page
    assert [act(console, run, "restart", page).status_code for _ in range(2)] == [200, 409]
    assert len(flows.runs()) == 3


def test_two_restarts_at_once_make_one_run(console, flows, harness, monkeypatch):
    run, restart = rested(flows, harness, shop.Payout()), restarting.restart

    def overtaken(*arguments, **options):
        monkeypatch.setattr(restarting, "restart", restart)
        flows.restart(run.id)
        return restart(*arguments, **options)

    monkeypatch.setattr(restarting, "restart", overtaken)
    assert (act(console, run, "restart").status_code, len(flows.runs())) == (409, 2)


def test_a_signal_form_gives_each_field_its_type(console, flows, harness):
    run = rested(flows, harness, shop.Haggle())
    typed = {"price": "19.90", "count": "3", "carrier": '"courier"', "ready_on": "", "parts": '["a"]', "gift": "true"}
    act(console, run, "signal", name="quote", **{f"field.{name}": text for name, text in typed.items()})
    harness.drain()
    assert flows.get(run.id).state["quotes"] == [
        {"price": "19.90", "count": 3, "carrier": "courier", "ready_on": None, "parts": ["a"], "gift": True}
    ]


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [("count", "0", "greater than 0"), ("count", "many", "must be a number"), ("parts", "[oops", "must be JSON")],
)
def test_a_wrong_payload_is_explained_and_what_was_typed_stays(console, flows, harness, field, text, message):
    run = rested(flows, harness, shop.Haggle())
    typed = {"field.price": "19.90", "field.count": "1", f"field.{field}": text}
    reply = act(console, run, "signal", name="quote", **typed)
    assert reply.status_code == 422 and message in reply.text and 'value="19.90"' in reply.text


def test_json_in_a_signal_form_is_not_misread(console, flows, harness):
    @flows.register
    class Price(Flow):
        @step(wait_for=Signal("prices", dict[str, Decimal]))
        def listen(self, ctx):
            return ctx.finish(str(ctx.signal.payload["a"]))

    run = rested(flows, harness, Price())
    assert "the key 'a' twice" in words(act(console, run, "signal", payload='{"a": 1, "a": 2}').text)
    act(console, run, "signal", payload='{"a": 12345678901234567.10}')
    assert harness.speedrun(run.id).result == "12345678901234567.10"


def test_a_form_sent_twice_puts_one_letter_in_a_mailbox(console, flows, harness):
    run = rested(flows, harness, shop.Mailbox())
    page = console.read(f"/runs/{run.id}")
    assert [act(console, run, "signal", page, payload="007").status_code for _ in range(2)] == [200, 409]
    assert "answered before, last by local" in console.read(f"/runs/{run.id}")
    act(console, run, "signal", payload="007")
    harness.drain()
    assert flows.get(run.id).state["letters"] == ["007", "007"]


@pytest.mark.parametrize(("text", "number"), [(".5", 0.5), ("-.5", -0.5), ("5.", 5), ("007", 7), ("1e3", 1000)])
def test_a_number_field_takes_what_a_browser_sends(console, flows, harness, text, number):
    @flows.register
    class Weigh(Flow):
        @step(wait_for=Signal("kilos", float))
        def weigh(self, ctx):
            return ctx.finish(ctx.signal.payload)

    run = rested(flows, harness, Weigh())
    act(console, run, "signal", payload=text)
    flows.pipelines.save("p", "inputs: [{name: kilos, type: number}]\ntasks: [{type: core/pass}]")
    console.post("/pipelines/p", data={"action": "run", "version": 1, "field.kilos": text})
    assert harness.speedrun(run.id).result == flows.runs()[0].state["inputs"]["kilos"] == number


def test_a_renamed_step_is_drawn_once(flows, sqlite_url):
    class Renamed(Flow, name="Payout"):
        error: str

        @step(was="verify")
        def check(self, ctx):
            pass

    with Harness(flows, sqlite_url) as harness:
        run = rested(flows, harness, shop.Payout())
    deployed = Orchestrator()
    deployed.register(Renamed)
    with Harness(deployed, sqlite_url), Reader(deployed) as console:
        assert steps(console.read(f"/runs/{run.id}")) == {"check": "done", "transfer": "failed"}
