import os
import sys

import httpx
from playwright.sync_api import expect, sync_playwright

from tests import rig
from tests.system import shop

EVENTS = {"worker_send_task_events": True, "task_send_sent_event": True}


def test_flower_shows_each_step_by_name_and_run_id_and_no_probe(make_site, redis_server, postgres_url):
    chromium, port = rig.require_program("chromium"), rig.free_port()
    site = make_site(redis_server, postgres_url, conf=EVENTS)
    command = [sys.executable, "-m", "celery", "-A", site.module, "flower", "--address=127.0.0.1", f"--port={port}"]
    env = {**site.env, "FLOWER_UNAUTHENTICATED_API": "1", "DJANGO_SETTINGS_MODULE": None}
    home = f"http://127.0.0.1:{port}"

    def tasks(**query):
        return list(httpx.get(f"{home}/api/tasks", params=query, timeout=60, trust_env=False).json().values())

    def shown(run_id):
        return sorted((task["name"], task["state"]) for task in tasks(search=f"kwargs:run_id={run_id}"))

    with rig.Process(command, name="flower", env=env, ready_when=lambda: rig.listening(port)):
        lost = site.start(shop.Hold())
        redis_server.client.delete("celery")
        rig.eventually(
            lambda: (
                any("celeryev" in name for name in redis_server.client.pubsub_channels())
                or redis_server.client.pubsub_numpat()
            )
        )
        with redis_server.client.monitor() as monitor:
            worker = site.start_worker()
            next(line for line in monitor.listen() if "orchestrator.probe" in line["command"])
        order, declined = site.start(shop.Order()), site.start(shop.Declined())
        site.wait_for(lost)

        steps = [("Order.charge", "SUCCESS"), ("Order.reserve", "SUCCESS"), ("Order.ship", "SUCCESS")]
        rig.eventually(lambda: shown(order), until=lambda seen: seen == steps, interval=0.2)
        failures = [("Declined.charge", "FAILURE"), ("Declined.charge", "RETRY")]
        rig.eventually(lambda: shown(declined), until=lambda seen: seen == failures, interval=0.2)
        failed = tasks(search=f"kwargs:run_id={declined}")
        assert all("CardDeclined('insufficient funds')" in task["exception"] for task in failed)
        assert all("shop.py" in task["traceback"] and task["root_id"] == declined for task in failed)
        assert {task["uuid"] for task in failed} == {entry.task_id for entry in site.flows.history(declined)}
        assert {task["name"].partition(".")[0] for task in tasks()} == {"Order", "Declined", "Hold"}

        laps = site.start(shop.Laps(left=30, fails=True))
        rows = [("Laps.lap", "FAILURE")] + [("Laps.lap", "SUCCESS")] * 29
        rig.eventually(lambda: shown(laps), until=lambda seen: seen == rows, interval=0.2)
        ids = {task["uuid"] for task in tasks(search=f"kwargs:run_id={laps}")}
        assert ids == {entry.task_id for entry in site.flows.history(laps)}
        assert sum(f"[{each}] received" in worker.logs() for each in ids) < 30
        assert "Task orchestrator.probe" not in worker.logs()

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": 1700, "height": 700}
            )
            page.goto(f"{home}/tasks")
            page.get_by_role("searchbox").first.fill(f"kwargs:run_id={order}")
            for entry in site.flows.history(order):
                row = page.get_by_role("row").filter(has=page.locator(f"a[href$='{entry.task_id}']"))
                expect(row).to_contain_text(f"Order.{entry.step}", timeout=60_000)
            page.screenshot(path=os.environ.get("FLOWER_SCREENSHOT") or site.folder / "flower.png")
