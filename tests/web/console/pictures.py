"""Photographs every page in each state, theme and width: `python -m tests.web.console.pictures FOLDER [NAME...]`.

With names, such as `run-race`, it takes only those pages. `console.png` in that folder is the README's picture.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

from orchestrator import Orchestrator
from orchestrator.web import Loopback, create_app
from tests import rig
from tests.display import reacting
from tests.web.console import shop, stage


def fill(flows):
    """Returns the paths worth a look."""

    def resting(flow, status, **options):
        run = flows.start(flow, **options)
        rig.eventually(lambda: flows.get(run.id).status == status)
        return run.id

    rejected = resting(shop.Checkout(order_id=48207), "waiting", hero=("orders", 48207))
    flows.signal(rejected, "approval", {"ok": False})
    billing = resting(shop.Billing(size=60, broken=[3, 17, 40]), "waiting")
    failed = resting(shop.Payout(), "failed", key="payout-2291")
    haggle = resting(shop.Haggle(), "waiting")
    flows.pipelines.save("import-orders", shop.PIPELINE, name="Import orders", description="From every shop.", by="ops")
    flows.pipelines.save("heartbeat", "tasks: [{type: core/pass}]", cron="0 9 * * MON", by="ops")
    job = flows.pipelines.start("import-orders", {"day": "2030-01-31"}).id
    flows.result(job)
    for order in range(48208, 48214):
        flows.start(shop.Checkout(order_id=order, declines=2 * (order % 3 == 0)), hero=("orders", order))
    flows.start(shop.Export(path="orders.csv"), delay=3600)
    paused = resting(shop.Checkout(order_id=48214, declines=2), "paused", hero=("orders", 48214))
    context = {"tenant": "eu-store", "user": "web"}
    waiting = resting(shop.Checkout(order_id=48215, declines=2), "paused", hero=("orders", 48215), context=context)
    time.sleep(1.5)
    flows.resume(waiting, by="ops")
    rig.eventually(lambda: flows.get(waiting).status == "waiting")
    dunning = flows.start(reacting.Dunning()).id
    flows.ask(dunning, "new_card", {"number": "4000-0002"}, by="web")
    flows.signal(dunning, "new_card", {"number": "5500"}, by="web")
    rig.eventually(lambda: "rejected" in [entry.outcome for entry in flows.history(dunning)])
    flows.patch(dunning, {"email": "ann@example.org"}, by="ops")
    story, race = resting(reacting.Story(), "waiting"), flows.start(reacting.Tender()).id
    flows.signal(story, "more")
    rig.eventually(lambda: flows.get(race).step == "sign")
    flows.cancel(race, by="ops")
    rig.eventually(lambda: flows.get(race).status == "cancelled")
    runs = {
        "handlers": dunning,
        "stream": story,
        "race": race,
        "waiting": waiting,
        "paused": paused,
        "undone": rejected,
        "parent": billing,
        "failed": failed,
        "form": haggle,
    }
    return {f"run-{name}": f"/runs/{run_id}" for name, run_id in runs.items()} | {
        "patch": f"/runs/{dunning}/patch",
        "erase": f"/runs/{billing}/erase",
        "job": f"/runs/{job}",
        "pipelines": "/pipelines",
        "pipeline": "/pipelines/import-orders",
        "new-pipeline": "/new-pipeline",
        "overview": "/",
        "runs": "/runs",
        "flow": "/flows/Checkout",
        "bulk": "/bulk?action=resume",
    }


def photograph(browser, address, paths, folder):
    page = browser.new_page()
    for name, path in paths.items():
        page.goto(address + path)
        for scheme, (size, width) in itertools.product(("light", "dark"), (("wide", 1360), ("narrow", 390))):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 760})
            page.screenshot(path=folder / f"{name}-{scheme}-{size}.png", full_page=True)
    page.close()


def main(folder, only):
    folder.mkdir(parents=True, exist_ok=True)
    with stage.chromium() as browser, stage.working_shop(SHOP_PACE="1") as flows:
        paths = fill(flows)
        with stage.serving(create_app(flows, auth=Loopback())) as address:
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(address + paths["run-waiting"])
            page.screenshot(path=folder / "console.png", full_page=True)
            page.get_by_role("button", name="Cancel", exact=True).click()
            page.screenshot(path=folder / "dialog.png")
            page.goto(address + paths["pipeline"])
            page.get_by_label("YAML").fill(shop.PIPELINE.replace("uppercase", "upercase").replace("cases", "case"))
            page.get_by_role("button", name="Check").click()
            page.get_by_role("alert").wait_for()
            page.screenshot(path=folder / "faults.png", full_page=True)
            page.close()
            photograph(browser, address, {name: paths[name] for name in only} or paths, folder)
        if only:
            return
        with stage.serving(create_app(flows, auth="a-token-for-pictures")) as address:
            photograph(browser, address, {"login": "/"}, folder)
        with tempfile.TemporaryDirectory() as scratch:
            empty = Orchestrator(database=f"sqlite:///{scratch}/flows.db")
            paths = {
                "empty-overview": "/",
                "empty-runs": "/runs",
                "empty-pipelines": "/pipelines",
                "missing": "/runs/x",
            }
            with stage.serving(create_app(empty, auth=Loopback())) as address:
                photograph(browser, address, paths, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
