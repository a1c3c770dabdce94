"""The overview, the list of runs, the search box and bulk actions."""

from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import Orchestrator
from orchestrator.client import browsing
from orchestrator.testing import Harness
from orchestrator.web.console import bulk, listing
from tests import rig
from tests.web.console import shop
from tests.web.console.reader import Reader, hidden, link, listed, section, words


def test_every_page_and_filter_on_each_database(flows, database_url):
    with Harness(flows, database_url) as harness, Reader(flows) as console:
        paused = flows.start(shop.Checkout(order_id=1, declines=2), hero=("orders", 1)).id
        waiting = flows.start(shop.Checkout(order_id=2), hero=("carts", 1)).id
        failed = flows.start(shop.Payout(), key="p-1").id
        parent = flows.start(shop.Billing(size=2, broken=[0])).id
        harness.advance(5)
        tomorrow = f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%dT%H:%M}"
        for query, expected in {
            "flow=Checkout": [waiting, paused],
            "flow=checkout": [],
            "flow=Checkout&status=paused": [paused],
            "status=live&step=review": [waiting],
            "error=ConnectionError&flow=Checkout": [paused],
            "hero=1": [waiting, paused],
            "hero=1&hero_type=orders": [paused],
            "hero=1&status=waiting": [waiting],
            "key=p-1&within=1h": [failed],
            f"id={failed[:-2]}": [failed],
            f"from={tomorrow}": [],
            f"until={tomorrow}&status=failed": [failed],
        }.items():
            assert listed(console.read(f"/runs?{query}")) == expected, query

        overview = console.read("/")
        assert "ConnectionError 1 Checkout \u203a charge" in words(section(overview, "attention"))
        assert "Checkout \u2013 \u2013 1 1 \u2013" in words(section(overview, "flows"))
        assert "reserve_stock 0 charge 1 review 1" in words(section(overview, "steps"))
        assert "monthly-billing cron 30 2 1 * * Europe/Berlin in " in words(section(overview, "schedules"))
        assert listed(console.read(link(overview, "ConnectionError"))) == [paused]
        assert len(listed(console.read(f"/runs/{parent}", children="paused"))) == 1
        assert "1 paused" in console.read("/flows/Checkout")
        assert "Restart 1 run?" in console.read("/bulk", action="restart")


def test_runs_that_nobody_takes_need_attention(console, flows, harness):
    flows.start(shop.Payout(), queue="reports")
    assert "Nothing is stuck" in console.read("/")
    harness.now += timedelta(minutes=5)
    page = words(console.read("/"))
    assert "stalled Overdue 1 Payout" in page and "No worker is running" in page


def test_a_count_that_stops_early_says_so(console, flows, monkeypatch):
    monkeypatch.setattr(browsing, "WINDOW", 3)
    flows.start_many([shop.Payout() for _ in range(5)])
    assert "At least 3 runs" in console.read("/runs")


def test_paging_misses_no_match_however_rare(console, flows, monkeypatch):
    monkeypatch.setattr(browsing, "WINDOW", 4)
    monkeypatch.setattr(listing, "PAGE", 2)
    ids = [flows.start(shop.Payout()).id for _ in range(5)]
    others = [run.id for run in flows.start_many([shop.Export(path="") for _ in range(9)])]
    ids += [flows.start(shop.Payout()).id]
    for run_id in ids[::2] + others[::3]:
        flows.pause(run_id)
    for run_id in others:
        flows.skip(run_id)
    rivals = flows.register(type("Rival", (shop.Payout,), {}, name="Rival"))
    flows.start_many([rivals() for _ in range(9)])
    address, seen = "/runs?flow=Payout&step=verify", []
    while address:
        page = console.read(address)
        seen += listed(page)
        address = link(page, "Older") or link(page, "Look further back")
    assert seen == ids[::-1]


def test_search_opens_one_match_and_lists_several(console, flows):
    by_hero = flows.start(shop.Payout(), hero=("orders", 12)).id
    by_key = flows.start(shop.Payout(), key="k").id
    for text, run_id in {"12": by_hero, "k": by_key, f" {by_key.upper()} ": by_key, by_hero[:30]: by_hero}.items():
        assert console.get("/search", params={"q": text}).url.path == f"/runs/{run_id}"
    second = flows.start(shop.Haggle(), hero=("orders", 12)).id
    assert listed(console.read("/search", q="12")) == [second, by_hero]
    flows.start(shop.Mailbox(), key="12")
    assert link(console.read("/search", q="12"), "Runs with this key") == "/runs?q=12&key=12"
    assert console.get("/search?q=nothing").status_code == 404


def test_search_finds_what_the_lists_show_on_each_database(flows, database_url, monkeypatch):
    with Harness(flows, database_url), Reader(flows) as console:
        order = flows.start(shop.Payout(), hero=("Order", 1042)).id
        keyed = flows.start(shop.Haggle(), key="Inv-7a", hero=("Cart", "AbC")).id
        for run_id, texts in {
            order: [order[-8:], f"Payout …{order[-8:].upper()}", "Order 1042", "order #1042", "#1042", "payout"],
            keyed: ["inv-7A", "abc", "CART abc"],
        }.items():
            for text in texts:
                reply = console.get("/search", params={"q": text})
                assert (reply.url.path, f'value="{text}"' in reply.text) == (f"/runs/{run_id}", True), text
        assert 'value="Cart 1042"' in console.get("/search?q=Cart 1042").text
        monkeypatch.setattr(browsing, "SCAN_WINDOW", 1)
        assert console.get(link(console.read("/search", q=order[-8:]), "Look further back")).url.path.endswith(order)


def test_a_bulk_action_takes_only_what_was_counted_and_is_still_there(console, flows, harness):
    moved, kept = (flows.start(shop.Checkout(order_id=number, declines=2)).id for number in (1, 2))
    flows.start(shop.Checkout(order_id=3))
    harness.advance(5)
    page = console.read("/bulk", action="skip", flow="Checkout")
    assert "Skip 2 runs?" in page

    late = flows.start(shop.Checkout(order_id=4, declines=2)).id
    flows.resume(moved)
    harness.advance(5)
    report = words(console.post("/bulk", data=hidden(page)).text)
    assert "Skipped 1 run" in report and f"{moved} has moved on to review" in report
    assert [flows.get(each).step for each in (moved, kept, late)] == ["review", "review", "charge"]


@pytest.mark.parametrize("ticked", [False, True])
@pytest.mark.parametrize("action", ["skip", "cancel"])
def test_a_bulk_action_spares_a_run_that_no_longer_matches(console, flows, harness, action, ticked):
    run = flows.start(shop.Checkout(order_id=1, declines=2)).id
    harness.advance(5)
    page = console.read("/bulk", action=action, status="paused", **({"run": run} if ticked else {}))
    flows.resume(run)
    assert "no longer matches" in console.post("/bulk?status=paused", data=hidden(page)).text
    assert harness.speedrun(run).state["charge_id"] == "ch_1"


def test_a_bulk_restart_goes_on_where_the_last_one_stopped(console, flows, harness, monkeypatch):
    monkeypatch.setattr(bulk, "MOST", 2)
    flows.start_many([shop.Payout() for _ in range(3)])
    harness.drain()
    page = console.read("/bulk", action="restart")
    assert "More may match" in page
    console.post("/bulk", data=hidden(page))
    assert "Restarted 0 runs" in console.post("/bulk", data=hidden(page)).text
    assert "Restart 1 run?" in console.read("/bulk", action="restart")
    assert len(flows.runs(status="ready")) == 2


def test_a_bulk_action_never_widens_the_status_filter(console, flows):
    flows.pause(flows.start(shop.Payout()).id)
    assert "No run to resume" in console.read("/bulk", action="resume", status="failed")


def test_bad_input_gets_a_page_that_names_it(console, flows):
    run = f"/runs/{flows.start(shop.Payout()).id}"
    for path, status, message in [
        ("/runs?status=pasued", 400, "Did you mean 'paused'?"),
        ("/runs?from=yesterday", 400, "'yesterday' is not a time"),
        ("/runs?flow=%00", 400, "flow must be text"),
        ("/runs?before=%27", 400, "not the beginning of a run's id"),
        ("/runs?until=0001-01-01T00:00%2B14:00&from=9999-12-31T23:59-14:00", 200, "No run matches"),
        ("/search?q=%00", 400, "A search must be text"),
        ("/runs?cause=lat", 400, "Did you mean 'late'?"),
        ("/runs/nope", 404, "There is no run 'nope'"),
        ("/flows/Nope", 404, "no flow named 'Nope'"),
        ("/flows/pipeline:a b", 404, "no flow named"),
        ("/bulk?action=delete", 400, "The action must be one of"),
        (f"{run}?after=-1", 400, "after must be a whole number"),
        (f"{run}?spawn=1&children=x", 400, "children must be one of"),
        (f"{run}?spawn=1&child={10**17}&before={10**17}&path=1&self=1", 200, "No children here"),
        ("/pipelines/nope", 404, "There is no pipeline 'nope'"),
    ]:
        reply = console.get(path)
        assert (reply.status_code, message in words(reply.text)) == (status, True), (path, words(reply.text))


@pytest.mark.parametrize("path", ["/", "/runs", "/pipelines"])
def test_a_database_that_is_down_is_named_without_its_password(path):
    flows = Orchestrator(database=f"postgresql://shop:hunter2@127.0.0.1:{rig.free_port()}/shop")
    reply = Reader(flows).get(path)
    assert reply.status_code == 503 and "cannot be reached" in reply.text and "hunter2" not in reply.text


@pytest.mark.parametrize("path", ["/runz", "/runs/a/b/c", "/pipelines/p/edit"])
def test_a_mistyped_address_gets_a_page_and_a_program_gets_json(console, path):
    reply = console.get(path, headers={"Accept": "text/html"})
    assert reply.status_code == 404 and link(reply.text, "Go to the overview") == "/"
    assert console.get(path).json()["error"] == "NotFound"
