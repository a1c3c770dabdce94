"""The admin and the mounted console of examples/onboarding, in real Chromium, behind a real WSGI and ASGI server."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests import rig
from tests.web.console import stage
from tests.web.console.browsing import button, watched_page

PROJECT = rig.ROOT / "examples" / "onboarding"
PREPARE = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
call_command("migrate")
User.objects.create_superuser("support", password="for this test")
Client(headers={"host": "localhost"}).post("/sign-up", {"email": "new@example.com", "zone": "Asia/Tokyo"})
"""
ASGI = """
import sys, project, uvicorn
from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.asgi import get_asgi_application
uvicorn.run(ASGIStaticFilesHandler(get_asgi_application()), port=int(sys.argv[1]), lifespan="off", ws="none")
"""


@contextmanager
def serving(command, env):
    port = rig.free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, *command, str(port)], cwd=PROJECT, env=env) as server:
        try:
            rig.eventually(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def servers(tmp_path):
    env = {**os.environ, "DB_FILE": str(tmp_path / "site.db"), "CELERY_BROKER_URL": "memory://"}
    subprocess.run([sys.executable, "manage.py", "shell", "-c", PREPARE], cwd=PROJECT, env=env, check=True)
    with serving(["manage.py", "runserver", "--noreload"], env) as wsgi, serving(["-c", ASGI], env) as asgi:
        yield wsgi, asgi


def test_support_pauses_and_patches_a_members_run_and_operates_it_in_the_console(servers):
    with stage.chromium() as browser, watched_page(browser) as page:
        page.goto(f"{servers[0]}/admin/orchestrator/run/")
        page.get_by_label("Username").fill("support")
        page.get_by_label("Password").fill("for this test")
        button(page, "Log in").click()
        page.get_by_label("Select all runs").check()
        expect(page.locator(".action-counter")).to_have_text("1 of 1 selected")
        page.get_by_label("Action:").select_option("pause")
        button(page, "Go").click()
        page.get_by_label("Reason").fill("<b>Wrong zone</b>")
        button(page, "Pause 1 run").click()

        page.get_by_role("link", name="members.Member 1").click()
        page.locator("#runs-group").get_by_role("link", name="Onboarding").click()
        expect(page.locator("#summary")).to_contain_text("<b>Wrong zone</b>")
        page.get_by_role("link", name="Patch").click()
        page.get_by_label("zone").fill("Europe/Berlin")
        button(page, "Patch run").click()
        expect(page.locator("#state")).to_contain_text("Europe/Berlin")

        page.get_by_role("link", name="Open in the console").click()
        path = page.url.removeprefix(servers[0])
        for server, action, entries in zip(servers, ("Resume", "Pause"), (3, 4), strict=True):
            page.goto(server + path)
            button(page, action).click()
            button(page, f"{action} run").click()
            expect(page.locator("#timeline").get_by_text("by support", exact=True)).to_have_count(entries)
