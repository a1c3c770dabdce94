"""Every form that changes something, with two tabs, Back, reload and an ended session.

The harness stands in for the workers, so a run moves only when a test says so.
"""

import os
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from playwright.sync_api import expect

from orchestrator.web import create_app
from tests.web.console import shop, stage
from tests.web.console.browsing import TOKEN, button, watched_page

ONE, MINE, THEIRS = (f"tasks: [{{type: core/pass, label: {label}}}]" for label in ("one", "mine", "theirs"))


@pytest.fixture(scope="module")
def browser():
    with stage.chromium() as running:
        yield running


@pytest.fixture
def site(flows, harness):
    with stage.serving(create_app(flows, auth=TOKEN)) as address:
        yield address


@pytest.fixture
def page(browser, site):
    with watched_page(browser, base_url=site) as tab:
        sign_in(tab)
        yield tab


def sign_in(page):
    page.request.post("/login", form={"token": TOKEN}, max_redirects=0)


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


@contextmanager
def new_content(page):
    """Waits until what the block sends has been answered, with a page or with a new body."""
    page.evaluate("document.body.dataset.old = ''")
    yield
    expect(page.locator("body:not([data-old]) main")).to_be_visible()
    page.wait_for_load_state()


def rested(flows, harness, flow, **options):
    run = flows.start(flow, **options)
    harness.advance(5)
    return run.id


def outcomes(flows, run_id, outcome):
    return [entry.outcome for entry in flows.history(run_id)].count(outcome)


class Form(NamedTuple):
    """`fill` returns the button that sends. `times` counts the effect, and `typed` is a field's label and text."""

    path: str
    fill: Callable
    times: Callable
    refusal: str | None
    typed: tuple[str, str] | None = None


def dialog(opener, sender):
    def fill(page):
        button(page, opener).click()
        return button(page, sender)

    return fill


def run_form(flows, run_id, action, outcome, refusal, typed=None):
    fill = dialog(action, f"{action} {'step' if action == 'Skip' else 'run'}")
    return Form(f"/runs/{run_id}", fill, lambda: outcomes(flows, run_id, outcome), refusal, typed)


def signal(flows, harness):
    run_id = rested(flows, harness, shop.Checkout(order_id=1))

    def fill(page):
        page.get_by_label("Yes").check()
        return button(page, "Send approval")

    return Form(f"/runs/{run_id}", fill, lambda: outcomes(flows, run_id, "received"), "already answered", ("Note", "x"))


def second_approval(flows, harness):
    run_id = rested(flows, harness, shop.Mailbox())

    def times():
        harness.drain()
        return len(flows.get(run_id).state["letters"])

    return Form(
        f"/runs/{run_id}",
        lambda page: page.locator("#signal-1-0-letter button"),
        times,
        "already answered",
        ("Payload", "y"),
    )


def pause(flows, harness):
    run_id = rested(flows, harness, shop.Haggle())
    return resuming(flows, run_id, run_form(flows, run_id, "Pause", "paused", "resumed by", ("Reason", "On hold")))


def resuming(flows, run_id, form):
    """Someone resumes the run after each pause, so that an old form could pause it again."""

    def times():
        if flows.get(run_id).status == "paused":
            flows.resume(run_id)
        return form.times()

    return form._replace(times=times)


def attempts_after_the_first(flows, harness, run_id):
    harness.drain()
    return outcomes(flows, run_id, "error") - 1


def resume(flows, harness):
    run_id = rested(flows, harness, shop.Wire())
    form = run_form(flows, run_id, "Resume", "resumed", "resumed by token")
    return form._replace(times=lambda: attempts_after_the_first(flows, harness, run_id))


def skip(flows, harness):
    return run_form(flows, rested(flows, harness, shop.Wire()), "Skip", "skipped", "skipped by token")


def cancel(flows, harness):
    run_id = rested(flows, harness, shop.Haggle())
    return run_form(flows, run_id, "Cancel", "cancelled", "cancelled by token", ("Reason", "A duplicate"))


def restart(flows, harness):
    return run_form(flows, rested(flows, harness, shop.Payout()), "Restart", "restarted", "restarted by token")


def rerun(flows, harness):
    flows.pipelines.save("p", ONE)
    job = harness.speedrun(flows.pipelines.start("p").id).id
    flows.pipelines.save("p", MINE)
    fill = dialog("Run the latest with these inputs", "Run version 2")
    return Form(f"/runs/{job}", fill, lambda: sum(run.version == 2 for run in flows.runs()), "restarted by token")


def bulk(flows, harness):
    run_id = rested(flows, harness, shop.Wire())
    return Form(
        "/bulk?action=resume",
        lambda page: button(page, "Resume 1 run"),
        lambda: attempts_after_the_first(flows, harness, run_id),
        "resumed by token",
    )


def bulk_form(flows, run_id, action, outcome, typed=None):
    path, sender = f"/bulk?action={action.lower()}", f"{action} 1 run"
    return Form(
        path, lambda page: button(page, sender), lambda: outcomes(flows, run_id, outcome), "1 run refused", typed
    )


def bulk_pause(flows, harness):
    run_id = rested(flows, harness, shop.Haggle())
    return resuming(flows, run_id, bulk_form(flows, run_id, "Pause", "paused", ("Reason", "On hold")))


def bulk_skip(flows, harness):
    return bulk_form(flows, rested(flows, harness, shop.Wire()), "Skip", "skipped")


def bulk_cancel(flows, harness):
    return bulk_form(flows, rested(flows, harness, shop.Haggle()), "Cancel", "cancelled", ("Reason", "A duplicate"))


def bulk_restart(flows, harness):
    return bulk_form(flows, rested(flows, harness, shop.Payout()), "Restart", "restarted")


def new_pipeline(flows, harness):
    def fill(page):
        page.get_by_role("textbox", name="Id").fill("p")
        return button(page, "Save").first

    return Form("/new-pipeline", fill, lambda: len(flows.pipelines.list()), "has that id already", ("YAML", MINE))


def pipeline_form(flows, fill, times, refusal, typed=None):
    flows.pipelines.save("p", f"inputs: [{{name: day}}]\n{ONE}")
    return Form("/pipelines/p", fill, times, refusal, typed)


def save(flows, harness):
    def saves():
        return flows.pipelines.get("p").version - 1

    return pipeline_form(
        flows, lambda page: button(page, "Save").first, saves, "while you were editing", ("YAML", MINE)
    )


def turn_off(flows, harness):
    fill = dialog("Turn off", "Turn off pipeline")
    return pipeline_form(flows, fill, lambda: int(not flows.pipelines.get("p").active), "changed")


def turn_on(flows, harness):
    fill = dialog("Turn on", "Turn on pipeline")
    form = pipeline_form(flows, fill, lambda: int(flows.pipelines.get("p").active), "changed")
    flows.pipelines.set_active("p", False)
    return form


def delete(flows, harness):
    return pipeline_form(flows, dialog("Delete", "Delete pipeline"), lambda: 1 - len(flows.pipelines.list()), "no pipe")


def start_job(flows, harness):
    return pipeline_form(
        flows, lambda page: button(page, "Run version 1"), lambda: len(flows.runs()), None, ("day", "9")
    )


# One form of each way of checking always runs, and FULL=1 adds the others.
FULL_ONLY = [pytest.mark.full_size, pytest.mark.skipif(os.environ.get("FULL") != "1", reason="needs FULL=1")]
FORMS = [second_approval, resume, bulk, save] + [
    pytest.param(form, marks=FULL_ONLY)
    for form in (signal, pause, skip, cancel, restart, rerun, new_pipeline, turn_off, turn_on, delete, start_job)
]
FORMS += [pytest.param(form, marks=FULL_ONLY) for form in (bulk_pause, bulk_skip, bulk_cancel, bulk_restart)]


def filled(page, form):
    sender = form.fill(page)
    if form.typed:
        field(page, form).fill(form.typed[1])
    return sender


def field(page, form):
    return page.get_by_role("textbox", name=form.typed[0])


@pytest.mark.parametrize("arrange", FORMS)
def test_a_form_outlives_its_session_and_acts_once(page, flows, harness, arrange):
    form = arrange(flows, harness)
    page.goto(form.path)
    old_tab = second_tab(page)
    sender, old_sender = filled(page, form), filled(old_tab, form)

    page.request.post("/logout", max_redirects=0)
    sender.click()
    expect(page.locator(".unsent")).to_contain_text("Your session has ended")
    if form.typed:
        expect(field(page, form)).to_have_value(form.typed[1])
    assert form.times() == 0

    sign_in(page)
    with new_content(page):
        sender.click()
    assert form.times() == 1
    page.reload()
    page.go_back()
    page.go_forward()
    assert form.times() == 1

    old_sender.click()
    if form.refusal:
        expect(old_tab.locator("#messages, .unsent, .narrow").filter(has_text=form.refusal)).to_be_visible()
        assert form.times() == 1
    else:  # two people who each ask for a job get one each
        expect(old_tab.locator("#status")).to_be_visible()
        assert form.times() == 2


def test_a_signal_is_confirmed_with_its_sender_and_a_late_no_is_given_back(page, flows, harness):
    run_id = rested(flows, harness, shop.Checkout(order_id=1))
    flows.pause(run_id)
    page.goto(f"/runs/{run_id}")
    late = second_tab(page)
    late.get_by_label("No", exact=True).check()
    late.get_by_label("Note").fill("Looks forged")
    page.get_by_label("Yes").check()
    page.get_by_label("Note").fill("Card 4000056655665556 is known")
    page.reload()
    button(page, "Send approval").click()
    expect(page.locator("#answer")).to_contain_text("Your approval was sent")
    entry = page.locator("#timeline li", has_text="Signal approval")
    expect(entry).to_contain_text("by token")
    expect(entry).to_contain_text("Card [redacted] is known")
    button(late, "Send approval").click()
    expect(late.locator("#messages")).to_contain_text("already answered")
    expect(late.locator("#unsent")).to_contain_text("Looks forged")


def test_back_keeps_the_ticks_on_their_runs(page, flows, harness):
    first, _, third = (rested(flows, harness, shop.Mailbox()) for _ in range(3))
    page.goto("/runs")
    for run_id in (first, third):
        page.get_by_label(f"Select run {run_id}").check()
    with new_content(page):
        page.get_by_role("link", name=first[-8:]).click()
    newcomer = rested(flows, harness, shop.Mailbox())
    page.go_back()
    expect(page.get_by_label(f"Select run {newcomer}")).not_to_be_checked()
    page.wait_for_load_state()
    button(page, "Cancel…").click()
    button(page, "Cancel 2 runs").click()
    expect(page.get_by_role("heading")).to_have_text("Cancelled 2 runs")
    assert {run.id for run in flows.runs(status="cancelled")} == {first, third}


def test_children_are_ticked_by_their_items_and_resumed_together(page, flows, harness):
    parent = rested(flows, harness, shop.Billing(size=4, broken=[0, 1, 3]))
    page.goto(f"/runs/{parent}")
    for number in (1, 3):
        page.get_by_role("row", name=f"number={number}").get_by_role("checkbox").check()
    button(page, "Resume…").click()
    button(page, "Resume 2 runs").click()
    page.get_by_role("heading", name="Resumed 2 runs").wait_for()
    assert {run.state["number"] for run in flows.runs(status="ready")} == {1, 3}
    page.get_by_role("link", name="Back to the list").click()
    expect(page.locator("#children")).to_be_visible()


def test_a_draft_that_back_restores_overwrites_nobody(page, flows):
    flows.pipelines.save("p", ONE)
    page.goto("/pipelines/p")
    page.get_by_label("YAML").fill(MINE)
    page.goto("/pipelines")
    flows.pipelines.save("p", THEIRS, name="Theirs", active=False)
    page.go_back()
    expect(page.get_by_label("YAML")).to_have_value(MINE)
    with new_content(page):
        button(page, "Save").first.click()
    expect(page.locator("#conflict .removed")).to_have_text(f"-{THEIRS}")
    expect(page.locator("#conflict .added")).to_have_text(f"+{MINE}")
    expect(page.locator("#conflict tbody")).to_contain_text("Theirs")
    assert flows.pipelines.get("p").text == THEIRS

    with new_content(page):
        button(page, "Save").first.click()
    assert (flows.pipelines.get("p").text, flows.pipelines.get("p").active) == (MINE, False)
    flows.pipelines.save("p", THEIRS)
    page.goto("/pipelines")
    page.go_back()
    expect(page.get_by_label("YAML")).to_have_value(THEIRS)

    page.get_by_label("YAML").fill(MINE)
    page.reload()
    button(page, "Discard the draft").click()
    expect(page.get_by_label("YAML")).to_have_value(THEIRS)


def test_turning_off_from_an_old_jobs_link_keeps_the_latest_text(page, flows):
    flows.pipelines.save("p", ONE)
    job = flows.pipelines.start("p")
    flows.pipelines.save("p", THEIRS)
    page.goto(f"/runs/{job.id}")
    with new_content(page):
        page.get_by_role("link", name="p, version 1").click()
    dialog("Turn off", "Turn off pipeline")(page).click()
    expect(page.get_by_text("inactive", exact=True)).to_be_visible()
    assert (flows.pipelines.get("p").version, flows.pipelines.get("p").text) == (2, THEIRS)


def test_a_stopped_server_loses_no_text(browser, flows, harness):
    flows.pipelines.save("p", ONE)
    with watched_page(browser) as page:
        with stage.serving(create_app(flows, auth=TOKEN)) as address:
            page.request.post(f"{address}/login", form={"token": TOKEN})
            page.goto(f"{address}/pipelines/p")
        page.get_by_label("YAML").fill(MINE)
        button(page, "Save").first.click()
        expect(page.locator(".unsent")).to_contain_text("The server did not answer")
        with stage.serving(create_app(flows, auth=TOKEN), int(address.rpartition(":")[2])), new_content(page):
            button(page, "Save").first.click()
    assert flows.pipelines.get("p").text == MINE


def test_a_job_whose_reply_was_lost_is_not_started_twice(page, flows):
    flows.pipelines.save("p", ONE)
    page.goto("/pipelines/p")
    page.route("**/pipelines/p", lambda route: (route.fetch(), route.abort()), times=1)
    button(page, "Run version 1").click()
    expect(page.locator(".unsent")).to_contain_text("The server did not answer")
    button(page, "Run version 1").click()
    expect(page.locator("#status")).to_be_visible()
    assert len(flows.runs()) == 1


def test_without_the_script_an_ended_session_gives_the_text_back(browser, site, flows):
    flows.pipelines.save("p", ONE)
    with watched_page(browser, base_url=site, java_script_enabled=False) as page:
        page.goto("/login")
        page.get_by_label("Token").fill(TOKEN)
        button(page, "Sign in").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
        page.goto("/pipelines/p")
        page.get_by_label("YAML").fill(f"\n{MINE} # é\n")
        page.context.clear_cookies()
        button(page, "Save").first.click()
        expect(page.get_by_role("heading")).to_have_text("Your session has ended")
        sign_in(page)
        button(page, "Send again").click()
        expect(page.get_by_text("version 2", exact=True)).to_be_visible()
    assert flows.pipelines.get("p").text == f"\n{MINE} # é\n"


def test_tab_stays_in_a_dialog_and_a_phone_shows_the_hero_and_the_reason(page, flows, harness):
    run_id = rested(flows, harness, shop.Checkout(order_id=1, declines=2), hero=("orders", 1042))
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto("/runs")
    expect(page.get_by_text("orders 1042")).to_be_visible()
    expect(page.get_by_text("charge raised ConnectionError")).to_be_visible()
    page.goto(f"/runs/{run_id}")
    button(page, "Cancel").click()
    for key in ["Tab"] * 6 + ["Shift+Tab"] * 6:
        page.keyboard.press(key)
        assert page.evaluate("document.activeElement.closest('dialog[open]') !== null")
