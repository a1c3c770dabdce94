import asyncio
import html
import re
import threading
from concurrent.futures import Future
from functools import partialmethod
from urllib.parse import urlencode

import pytest
from asgiref.sync import async_to_sync
from desk.celery import flows
from desk.flows import Checkout
from django.test import AsyncClient
from starlette.responses import StreamingResponse

CONSOLE = "/ops/eu/flows/"
OWN_SITE = {"Origin": "http://testserver"}


def post(client, path, form, headers=OWN_SITE):
    return client.post(CONSOLE + path, urlencode(form), "application/x-www-form-urlencoded", headers=headers)


def pausing(client, run):
    page = client.get(f"{CONSOLE}runs/{run.id}").text
    return {
        "action": "pause",
        "target": html.unescape(re.search(r'value="pause">\s*<input[^>]*value="([^"]+)', page)[1]),
    }


def test_it_is_behind_the_login_and_links_under_its_prefix(h, client, staff):
    run = flows.start(Checkout())
    assert client.get(CONSOLE).url == f"/admin/login/?next={CONSOLE}"
    assert staff().get(CONSOLE).status_code == 403
    viewer = staff("view")
    for path in ("", "runs", f"runs/{run.id}", "flows/Checkout", "pipelines"):
        page = viewer.get(CONSOLE + path, SCRIPT_NAME="/site")
        addresses = re.findall(r'(?:href|src|action|data-source)="([^"#][^"]*)"', page.text)
        assert "Read-only" in page.text and "secret-" not in page.text
        assert addresses and [each for each in addresses if not each.startswith(f"/site{CONSOLE}")] == []
    assert viewer.get(f"{CONSOLE}static/theme.css")["Content-Type"].startswith("text/css")


def test_a_write_needs_its_permission_and_must_come_from_this_site(h, staff):
    run, operator = flows.start(Checkout()), staff("view", "operate", name="operator", enforce_csrf_checks=True)
    form, path = pausing(operator, run), f"runs/{run.id}"
    refused = [
        post(staff("view"), path, form),
        post(staff("view", "patch", "erase"), path, form),
        post(operator, path, form, {}),
        post(operator, path, form, {"Origin": "http://elsewhere.test"}),
        post(operator, path, form, {"Sec-Fetch-Site": "same-site"}),
        post(operator, path, form | {"action": "erase"}),
        post(operator, path, form | {"action": "patch"}),
        post(operator, "new-pipeline", form),
        post(operator, f"api/v1/runs/{run.id}/pause", form),
    ]
    assert [response.status_code for response in refused] == [403] * len(refused)
    assert post(operator, path, form)["Location"] == CONSOLE + path
    root = staff(name="root", superuser=True)
    assert (
        root.post(f"{CONSOLE}api/v1/runs/{run.id}/resume", {}, "application/json", headers=OWN_SITE).status_code == 200
    )
    assert [entry.by for entry in flows.history(run.id) if entry.by] == ["operator", "root"]


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_an_endless_stream_passes_through_and_ends_with_its_reader(h, staff, monkeypatch, server):
    viewer, ended = staff("view"), threading.Event()

    async def events():
        try:
            yield b"data: 1\n\n"
            await asyncio.Event().wait()
        finally:
            ended.set()

    monkeypatch.setattr("orchestrator.web.django._app", lambda *_: StreamingResponse(events()))

    async def read_and_leave():
        client = AsyncClient()
        client.cookies = viewer.cookies
        chunks = aiter(await client.get(CONSOLE))
        first = await anext(chunks)
        waiting = asyncio.ensure_future(anext(chunks))
        await asyncio.sleep(0)
        waiting.cancel()
        return first

    if server == "asgi":
        assert async_to_sync(read_and_leave)() == b"data: 1\n\n"
    else:
        response = viewer.get(CONSOLE)
        assert next(iter(response)) == b"data: 1\n\n"
        response.close()
    assert ended.wait(60)


def form_of(client, path):
    page = client.get(CONSOLE + path).text
    inputs = re.findall(r'<input type="hidden" name="([^"]+)" value="([^"]*)"', page)
    return {name: html.unescape(value) for name, value in inputs}


def test_patching_and_erasing_need_their_own_permissions(h, staff):
    run, root = flows.start(Checkout()), staff(name="root", superuser=True)
    operator, patcher, eraser = (staff("view", name) for name in ("operate", "patch", "erase"))
    patching, erasing = f"runs/{run.id}/patch", f"runs/{run.id}/erase"
    forced = form_of(eraser, erasing) | {"force": "on"}
    refused = [
        post(operator, patching, {"action": "pause"}),
        post(eraser, patching, {"action": "erase"}),
        post(operator, erasing, forced | {"action": "pause"}),
        post(patcher, erasing, forced | {"action": "patch"}),
        post(eraser, erasing, forced),
    ]
    assert [response.status_code for response in refused] == [403] * len(refused)
    form = form_of(patcher, patching)
    assert post(patcher, patching, form).status_code == post(root, patching, form).status_code != 403
    assert post(staff("view", "erase", "operate"), erasing, forced).status_code == 303

    ended = flows.cancel(flows.start(Checkout()).id, force=True)
    assert post(eraser, f"runs/{ended.id}/erase", form_of(eraser, f"runs/{ended.id}/erase")).status_code == 303
    assert flows.runs() == []


def test_under_asgi_an_async_route_does_not_wait_for_the_thread_that_waits_for_it(h, staff, monkeypatch):
    run, client = flows.cancel(flows.start(Checkout()).id, force=True), AsyncClient()
    client.cookies = staff(name="root", superuser=True).cookies
    monkeypatch.setattr(
        Future, "result", partialmethod(Future.result, timeout=20)
    )  # a deadlock must fail, and not hang

    async def use():
        stream = await client.get(f"{CONSOLE}api/v1/runs/{run.id}/stream")
        assert b"event: ended" in b"".join([chunk async for chunk in stream])
        return await client.post(f"{CONSOLE}api/v1/runs/erase", {"id": run.id}, "application/json", headers=OWN_SITE)

    assert async_to_sync(use)().json() == {"dry_run": False, "runs": 1}
