"""A confirmation says all that will happen, and a page tells what did."""

import re
from datetime import timedelta

import pytest

from orchestrator import DatabaseUnavailable, Flow, Retry, step
from orchestrator.targets import RunTarget
from tests.console import shop
from tests.console.reader import dialog, hidden, link, listed, section, steps, words

LOOP = """
inputs: [{name: orders, type: list}]
tasks:
  - {type: io/print, text: "Two\\nlines"}
  - {type: each, list: "${orders}", itemVar: order, iteratee: {type: core/var, value: "${1 / order}"}}
"""


def page_of(console, run):
    return console.read(f"/runs/{run.id}")


def send(console, run, action, page=None):
    return console.post(f"/runs/{run.id}", data=hidden(dialog(page or page_of(console, run), action)))


def fan_out(flows, harness, size):
    parent = flows.start(shop.Billing(size=size, broken=list(range(size))))
    harness.drain()
    return parent, flows.runs(parent=parent.id)


def test_skipping_or_cancelling_a_parent_counts_its_children(console, flows, harness):
    parent, _ = fan_out(flows, harness, 4)
    page = page_of(console, parent)
    for action in ("skip", "cancel"):
        assert "cancels its 4 live children" in words(dialog(page, action))
        assert "cancels their 4 live children" in console.read("/bulk", action=action, run=parent.id)
    assert "The next step is report" in dialog(page, "skip")
    send(console, parent, "skip")
    assert "its children were cancelled" in page_of(console, parent)


def test_cancelling_a_child_names_every_run_that_ends_with_it(console, flows, harness):
    @flows.register
    class Quarter(Flow):
        @step
        def bill(self, ctx):
            return ctx.spawn([shop.Billing(size=4, broken=[0, 1, 2, 3]), shop.Haggle()])

    top = flows.start(Quarter())
    harness.drain()
    [parent], children = flows.runs(flow="Billing"), flows.runs(flow="Invoice")
    said = words(dialog(page_of(console, children[0]), "cancel"))
    assert f"Billing …{parent.id[-8:]} fails, and cancels its 3 other live children" in said
    assert f"Quarter …{top.id[-8:]} fails, and cancels its 1 other live child" in said
    assert "cancels its 2 other" in console.read("/bulk", action="cancel", run=[child.id for child in children[:2]])
    send(console, children[0], "cancel")
    harness.drain()
    assert flows.count(["status"]) == [{"status": "cancelled", "count": 5}, {"status": "failed", "count": 2}]


def test_a_cancel_is_refused_once_the_waiting_run_has_had_its_answer(console, flows, harness):
    run = flows.start(shop.Checkout(order_id=1))
    harness.drain()
    page = page_of(console, run)
    assert "undone, if they have run: charge, reserve_stock" in dialog(page, "cancel")
    flows.signal(run.id, "approval", {"ok": True})
    assert [send(console, run, action, page).status_code for action in ("cancel", "skip")] == [409, 409]


def test_restart_on_a_child_sends_the_operator_to_the_parent(console, flows, harness):
    parent, children = fan_out(flows, harness, 2)
    flows.cancel(children[0].id)
    harness.drain()
    page = page_of(console, children[0])
    assert link(page, f"Billing …{parent.id[-8:]}") == f"/runs/{parent.id}" and "open-restart" not in page
    reply = console.post(f"/runs/{children[0].id}", data={"action": "restart", "target": f"{children[0].id}:::::"})
    assert (reply.status_code, len(flows.runs())) == (409, 3)


def test_a_child_that_its_parent_went_on_without_is_restarted_with_a_warning(console, flows, harness):
    @flows.register
    class Payroll(Flow):
        @step
        def pay(self, ctx):
            return ctx.spawn([shop.Payout()], on_error="collect")

    harness.speedrun(flows.start(Payroll()).id)
    assert "never gets its result" in dialog(page_of(console, flows.runs(flow="Payout")[0]), "restart")


@pytest.fixture
def failed_job(flows, harness):
    flows.pipelines.save("p", LOOP)
    job = flows.pipelines.start("p", {"orders": [5, 0]})
    harness.advance(3600)
    assert flows.get(job.id).status == "failed"
    return job


def test_a_job_that_failed_in_a_loop_shows_where_and_on_which_item(console, failed_job):
    page = page_of(console, failed_job)
    assert re.search(r'class="failed">(?:(?!</li>).)*failed, because a child did', section(page, "timeline"), re.DOTALL)
    assert re.search(r"finished #0 5 .*failed #1 0 ", words(section(page, "children")))
    assert "Two\nlines" in section(page, "timeline")


def test_restarting_a_job_names_its_version_and_offers_the_latest(console, flows, failed_job):
    flows.pipelines.save("p", LOOP.replace("1 /", "1 +"))
    page = page_of(console, failed_job)
    for said in (dialog(page, "restart"), console.read("/bulk", action="restart")):
        assert "will run version 1 of p again. The latest is 2." in said
    new = flows.get(send(console, failed_job, "rerun").url.path.rpartition("/")[2])
    assert (new.version, new.state["inputs"]) == (2, {"orders": [5, 0]})


def test_an_inactive_pipelines_job_is_not_restarted(console, flows, failed_job):
    page, before = page_of(console, failed_job), len(flows.runs())
    flows.pipelines.set_active("p", False)
    assert [send(console, failed_job, action, page).status_code for action in ("restart", "rerun")] == [409, 409]
    assert "This job cannot be restarted" in page_of(console, failed_job) and len(flows.runs()) == before


def test_a_skipped_compensation_leaves_its_step_drawn_as_run(console, flows, harness):
    @flows.register
    class Booking(Flow, retry=Retry(max_retries=0)):
        @step
        def reserve(self, ctx): ...

        @reserve.compensate
        def release(self, ctx):
            raise ConnectionError

        @step
        def pay(self, ctx):
            return ctx.fail()

    run = flows.start(Booking())
    harness.drain()
    assert "Skip the undoing of reserve?" in dialog(page_of(console, run), "skip")
    send(console, run, "skip")
    harness.drain()
    assert steps(page_of(console, run)) == {"reserve": "ran, not undone", "pay": "failed"}


def test_a_bulk_action_that_loses_the_database_tells_what_it_did_and_can_go_on(console, flows, monkeypatch):
    ids = sorted(run.id for run in flows.start_many([shop.Haggle() for _ in range(4)]))
    page, check = console.read("/bulk", action="cancel"), RunTarget.check

    def check_until_the_outage(target, *arguments):
        if target.run_id == ids[2]:
            raise DatabaseUnavailable("The database is away.")
        check(target, *arguments)

    with monkeypatch.context() as outage:
        outage.setattr(RunTarget, "check", check_until_the_outage)
        report = console.post("/bulk", data=hidden(page))
    assert report.status_code == 503 and "Cancelled 2 of 4 runs" in report.text and "is away" in report.text
    assert "Cancelled 2 runs" in console.post("/bulk", data=hidden(report.text)).text
    assert len(flows.runs(status="cancelled")) == 4


def test_an_old_bulk_confirmation_does_not_release_a_run_paused_on_purpose_since(console, flows, harness):
    run = flows.start(shop.Wire())
    harness.drain()
    page = console.read("/bulk", action="resume")
    assert "In 1 run, a step that must not run twice runs again" in page
    flows.resume(run.id)
    flows.pause(run.id, by="legal")
    assert "paused by legal in the meantime" in console.post("/bulk", data=hidden(page)).text
    assert "releases 1 run paused on purpose" in console.read("/bulk", action="resume")


def test_every_count_that_needs_attention_opens_exactly_its_runs(console, flows, harness):
    broken = [flows.start(shop.Checkout(order_id=number, declines=2)).id for number in range(2)]
    harness.advance(5)
    held, retrying = (flows.start(shop.Checkout(order_id=number, declines=2)).id for number in range(2))
    harness.drain()
    assert flows.get(held).error_type == "ConnectionError"
    flows.pause(held)
    flows.start(shop.Payout(), delay=3600)
    late = flows.start(shop.Payout()).id
    harness.now += timedelta(minutes=5)
    attention = section(console.read("/"), "attention")
    rows = re.findall(r'href="(/runs\?[^"]*)">\s*<span class="clip">([^<]*).*?<b>(\d+)</b>', attention, re.DOTALL)
    opened = [
        (cause, int(size), sorted(listed(console.read(path.replace("&amp;", "&"))))) for path, cause, size in rows
    ]
    assert sorted(opened) == [
        ("ConnectionError", 2, broken),
        ("Overdue", 1, [retrying]),
        ("Overdue", 1, [late]),
        ("Paused on purpose", 1, [held]),
    ]
    assert flows.bulk("resume", error=ConnectionError).done == broken


def test_an_overdue_schedule_needs_attention(console, flows, harness):
    flows.pipelines.save("p", "tasks: [{type: core/pass}]", every="15m")
    assert "Its next job starts in 15m" in words(console.read("/pipelines/p"))
    harness.now += timedelta(hours=1)
    page = words(console.read("/"))
    assert "Schedule overdue" in page and "No worker is running" in page and "Nothing is stuck" not in page
