"""The console in real Chromium, with a real worker. Every test also fails on a script error or a breach of the CSP."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route

from orchestrator.web import Loopback, create_app
from orchestrator.web.console import stream
from tests import rig
from tests.display import reacting
from tests.web.console import shop, stage
from tests.web.console.browsing import TOKEN, button, watched_page


# Not for the session: while Playwright is open, this thread has a running event loop, which other tests must not meet.
@pytest.fixture(scope="module")
def browser():
    with stage.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def flows():
    with stage.working_shop() as working:
        yield working


@pytest.fixture(scope="module")
def server(flows):
    mounts = [
        Mount("/ops/flows", create_app(flows, auth=Loopback())),
        Mount("/locked", create_app(flows, auth=TOKEN)),
        Mount("/look", create_app(flows, auth=Loopback(), read_only=True)),
    ]
    with stage.serving(Starlette(routes=mounts)) as address:
        yield address


@pytest.fixture
def site(server):
    return f"{server}/ops/flows"


@pytest.fixture
def page(browser, server):
    with watched_page(browser) as tab:
        yield tab


def resting(flows, flow, status, **options):
    run = flows.start(flow, **options)
    rig.eventually(lambda: flows.get(run.id).status == status)
    return run.id


def tab_to(page, target):
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"The Tab key never reaches {target}")


def test_a_paused_run_is_found_read_resumed_and_seen_to_finish(page, site, flows, tmp_path):
    missing = tmp_path / "orders.csv"
    run_id = resting(flows, shop.Export(path=str(missing)), "paused")
    page.goto(site + "/")
    page.locator("#attention").get_by_role("link", name="FileNotFoundError", exact=True).click()
    page.get_by_role("link", name=run_id[-8:]).click()
    expect(page.locator("#reason")).to_contain_text("orders.csv")
    expect(page.locator("[data-step=upload]")).to_contain_text("not run")
    page.locator("#timeline summary").click()
    expect(page.get_by_text("Path(self.path).read_text()")).to_be_visible()
    links = [link.get_attribute("href") for link in page.get_by_role("link", name="Flower").all()]
    assert links == [f"{stage.FLOWER}task/{entry.task_id}" for entry in flows.history(run_id)]

    missing.write_text("")
    button(page, "Resume").click()
    button(page, "Resume run").click()
    expect(page.locator("#status")).to_have_text("finished")
    expect(page.locator("[data-step=upload]")).to_contain_text("done")
    expect(page.locator("#timeline")).to_contain_text(re.compile(r"Resumed\s+at read\s+by local"))


def test_a_waiting_run_is_found_and_approved_by_keyboard_alone(page, site, flows):
    run_id = resting(flows, shop.Checkout(order_id=7001), "waiting", hero=("orders", 7001))
    page.goto(site + "/")
    page.keyboard.type("/7001\n")
    expect(page).to_have_url(f"{site}/runs/{run_id}?q=7001")
    expect(page.get_by_label("Find a run")).to_have_value("7001")
    page.wait_for_load_state()

    tab_to(page, button(page, "Cancel"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_label("Reason")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Cancel")).to_be_focused()

    tab_to(page, page.get_by_label("Yes"))
    page.keyboard.press("Space")
    page.keyboard.press("Tab")
    page.keyboard.type("ship 1/2 today\n")
    expect(page.locator("#status")).to_have_text("finished")
    assert flows.get(run_id).state["note"] == "ship 1/2 today"


def test_a_pipeline_is_written_fixed_and_run(page, site, flows):
    page.goto(site + "/pipelines")
    page.get_by_role("link", name="New pipeline").click()
    page.get_by_role("textbox", name="Id").fill("import-orders")
    page.get_by_label("YAML").fill(shop.PIPELINE.replace("uppercase", "upercase"))
    button(page, "Save").first.click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Line 10 .*text/uppercase"))
    expect(page.locator(".editor li.failed")).to_have_count(1)
    expect(page.locator(".editor li").nth(9)).to_have_class("failed")
    page.wait_for_load_state()

    page.get_by_role("link", name="Line 10").press("Enter")
    page.keyboard.insert_text(shop.PIPELINE.splitlines()[9])
    page.keyboard.press("Control+Enter")
    page.get_by_role("textbox", name="Day").fill("Monday")
    assert flows.pipelines.get("import-orders").text == shop.PIPELINE
    page.get_by_role("textbox", name="Shops").fill('["lima"]')
    button(page, "Run version 1").click()
    expect(page.locator("#status")).to_have_text("finished")
    expect(page.locator("#result")).to_contain_text("LIMA")
    expect(page.locator("#timeline")).to_contain_text("Number the batch of Monday")
    expect(page.locator("[data-step$='io/print']")).to_contain_text("not run")


def test_refreshing_keeps_focus_typed_text_and_an_open_traceback(page, site, flows):
    run_id = resting(flows, shop.Checkout(order_id=7002, declines=1), "waiting")
    page.goto(f"{site}/runs/{run_id}")
    page.locator("#timeline summary").click()
    page.get_by_label("No", exact=True).check()
    page.get_by_label("Note").press_sequentially("half a th")
    flows.pause(run_id, by="support")
    expect(page.locator("#status")).to_have_text("paused")
    page.keyboard.type("ought")
    expect(page.get_by_label("Note")).to_have_value("half a thought")

    button(page, "Cancel").focus()
    flows.resume(run_id)
    expect(page.locator("#status")).to_have_text("waiting")
    expect(button(page, "Cancel")).to_be_focused()
    expect(page.get_by_label("Note")).to_have_value("half a thought")
    expect(page.get_by_label("No", exact=True)).to_be_checked()
    expect(page.locator("#timeline pre")).to_be_visible()
    expect(page.locator("#timeline")).to_contain_text("by support")


def test_a_form_in_use_stays_bound_to_its_visit(page, site, flows):
    run_id = resting(flows, shop.Haggle(), "waiting")
    page.goto(f"{site}/runs/{run_id}")
    page.get_by_label("Price").fill("9.90")
    page.get_by_label("Count").fill("2")
    flows.signal(run_id, "quote", {"price": "5", "count": 1})
    stale = page.locator("form[data-stale]")
    expect(stale.get_by_text("The run has moved on")).to_be_visible()
    expect(stale.get_by_label("Price")).to_have_value("9.90")
    stale.get_by_role("button").click()
    expect(page.locator("#messages")).to_contain_text("already answered")
    assert [quote["price"] for quote in flows.get(run_id).state["quotes"]] == ["5"]


def test_ticked_runs_are_counted_confirmed_and_cancelled(page, site, flows):
    first, second, spared = (resting(flows, shop.Mailbox(), "waiting") for _ in range(3))
    page.goto(site + "/runs")
    page.get_by_role("combobox", name="Flow").select_option("Mailbox")
    button(page, "Filter").click()
    expect(page).to_have_url(site + "/runs?flow=Mailbox")
    page.wait_for_load_state()
    page.get_by_label("Select every run").check()
    page.get_by_label(f"Select run {spared}").uncheck()
    button(page, "Cancel…").click()
    button(page, "Cancel 2 runs").click()
    expect(page.get_by_role("heading")).to_have_text("Cancelled 2 runs")
    assert [flows.get(each).status for each in (first, second, spared)] == ["cancelled", "cancelled", "waiting"]


def test_markup_stays_text_and_no_page_is_wider_than_a_phone(page, site, flows):
    markup = shop.MARKUP
    waiting = resting(flows, shop.Marked(), "waiting", key=markup, context={markup: markup})
    paused = resting(flows, shop.Marked(), "waiting", hero=(markup, markup))
    flows.signal(paused, markup)
    rig.eventually(lambda: flows.get(paused).status == "paused")
    text = f"# </textarea>{markup}\ntasks:\n  - type: core/pass\n    label: |-\n      {markup}"
    flows.pipelines.save("marked", text, name=markup, description=markup, by=markup)
    page.set_viewport_size({"width": 375, "height": 700})
    paths = ["/", "/runs", f"/runs/{waiting}", f"/runs/{paused}", f"/flows/Marked/{quote(markup)}", "/pipelines"]
    for path in [*paths, "/pipelines/marked", f"/bulk?action=resume&hero={quote(markup)}"]:
        reply = page.goto(site + path)
        assert "unsafe" not in reply.headers["content-security-policy"]
        assert markup in page.locator("main").text_content(), path
        assert page.locator("main img, main script, [style], [onerror]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path


def test_the_token_is_asked_for_and_is_never_in_an_address(page, server, flows):
    run_id, addresses = resting(flows, shop.Haggle(), "waiting"), []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"{server}/locked/runs/{run_id}")
    expect(page.locator("form")).to_have_css("border-radius", "10px")
    page.get_by_label("Token").fill("not the token")
    button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_have_text("That is not the token.")
    page.get_by_label("Token").fill(TOKEN)
    button(page, "Sign in").click()
    expect(page.locator("#status")).to_have_text("waiting")

    cookies = page.context.cookies()
    page.context.clear_cookies()
    expect(page.locator("#live")).to_have_text("Signed out")
    page.context.add_cookies(cookies)
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not any(TOKEN in address for address in addresses)


def test_read_only_mode_shows_no_action_and_accepts_none(page, server, flows):
    run_id = resting(flows, shop.Checkout(order_id=7003), "waiting")
    flows.pipelines.save("looked-at", shop.PIPELINE)
    for path in (f"/runs/{run_id}", "/runs", "/bulk?action=cancel", "/pipelines", "/pipelines/looked-at"):
        page.goto(f"{server}/look{path}")
        expect(page.get_by_text("Read-only", exact=True)).to_be_visible()
        assert set(page.locator("main button, main a.primary").all_inner_texts()) <= {"Filter"}, path
    reply = page.request.post(f"{server}/look/runs/{run_id}", form={"action": "cancel", "visit": 3})
    assert (reply.status, flows.get(run_id).status) == (403, "waiting")


def test_a_form_on_another_site_cannot_cancel_a_run(page, site, flows):
    run_id = resting(flows, shop.Haggle(), "waiting")
    form = (
        f'<link rel="icon" href="/"><form method="post" action="{site}/runs/{run_id}">'
        '<input name="visit" value="1"><button name="action" value="cancel">Go</button></form>'
    )
    with stage.serving(Starlette(routes=[Route("/", lambda request: HTMLResponse(form))])) as elsewhere:
        page.goto(elsewhere)
        with page.expect_response(f"{site}/runs/{run_id}") as answered:
            button(page, "Go").click()
    assert (answered.value.status, flows.get(run_id).status) == (403, "waiting")


def test_a_stream_arrives_live_as_text_and_a_handlers_reply_is_shown(page, site, flows, monkeypatch):
    monkeypatch.setattr(stream, "MOST_ITEMS", 3)
    run_id = resting(flows, reacting.Story(words=["<img src=x>", "!"]), "waiting")
    rig.eventually(lambda: flows.get(run_id).waiting_for == ["more"])
    page.goto(f"{site}/runs/{run_id}")
    page.route(f"{site}/runs/{run_id}", lambda route: route.abort())  # so that no refresh brings the items
    flows.signal(run_id, "more")
    expect(page.locator("#emitted > *")).to_have_text(['{"model":"small"}', "<img src=x>", "!"])
    page.evaluate("showItem(followed.box, {step: 'write', value: '?'})")
    expect(page.locator("#emitted")).to_have_text("<img src=x>!?")

    page.goto(f"{site}/runs/{flows.start(reacting.Dunning()).id}")
    page.locator("summary", has_text="new_card").click()
    page.get_by_label("Number").fill("5500")
    button(page, "Send new_card").click()
    expect(page.locator("#answer")).to_have_text("Your new_card was rejected. We take <b>Visa</b> only.")
