"""Who is answered: the token, loopback, other sites, read-only mode, mounting, and the size of a request."""

import re
import time

import pytest
from fastapi import FastAPI

from orchestrator.web import Loopback, console, create_app, sessions
from orchestrator_stores.errors import ConfigurationError

TOKEN = "a-token-for-these-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
RUN = "/api/v1/wfw/run"
FORM = {"workflowId": "job"}


@pytest.fixture(autouse=True)
def saved(flows, h):
    flows.pipelines.save("job", "tasks: [{type: core/pass}]")


@pytest.fixture
def remote(connect):
    return connect(auth=TOKEN, url="http://flows.test", address="192.0.2.7")


def every_route(app):
    documented = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
    pages = [(method, route.path) for route in app.routes for method in getattr(route, "methods", None) or ()]
    return {(method.upper(), re.sub(r"\{.*?\}", "x", path)) for method, path in documented + pages}


@pytest.mark.parametrize("headers", [{}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": b"Bearer \xff"}])
def test_without_the_token_only_health_and_the_sign_in_pages_files_answer(remote, headers):
    routes = every_route(remote.app) | {("GET", "/nowhere"), ("GET", "/healthz/"), ("POST", "/healthz")}
    assert len(routes) > 30
    answered = {path for method, path in routes if remote.request(method, path, headers=headers).status_code != 401}
    assert answered == {"/healthz", *console.PUBLIC_PATHS}


def test_the_token_opens_every_kind_of_route(remote):
    for path in ("/", "/metrics", "/openapi.json", "/api/v1/dump", "/api/v1/runs"):
        assert remote.get(path, headers=BEARER).status_code == 200
    assert remote.post(RUN, data=FORM, headers=BEARER).status_code == 200


@pytest.mark.parametrize("path", ["/login", "/logout"])
def test_the_address_of_signing_in_leads_to_the_overview(remote, path):
    browser = {"Accept": "text/html"}
    assert remote.get(path, headers={**browser, **BEARER}).headers["location"] == "/"
    assert f'name="next" value="{path}"' in remote.get(path, headers=browser).text
    reply = remote.post("/login", data={"token": TOKEN, "next": path}, headers=browser, follow_redirects=True)
    assert (reply.url.path, "<h1>Overview</h1>" in reply.text) == ("/", True)


def test_a_browser_signs_in_and_out(remote):
    page = remote.get("/runs?status=paused", headers={"Accept": "text/html"})
    assert (page.status_code, 'value="/runs?status=paused"' in page.text) == (401, True)
    assert remote.post("/login", data={"token": "wrong"}).status_code == 401
    reply = remote.post("/login", data={"token": TOKEN, "next": "/runs?status=paused"})
    assert reply.headers["location"] == "/runs?status=paused"
    assert "HttpOnly" in reply.headers["set-cookie"]
    assert TOKEN not in reply.headers["set-cookie"]
    assert remote.get("/api/v1/runs").status_code == 200
    assert remote.post(RUN, data=FORM, headers={"Origin": "http://other.test"}).status_code == 403
    remote.post("/logout")
    assert remote.get("/api/v1/runs").status_code == 401


def test_a_cookie_that_was_signed_out_opens_no_server(remote, connect):
    other, copied = (remote.post("/login", data={"token": TOKEN}).cookies[sessions.COOKIE] for _ in range(2))
    remote.post("/logout")
    for cookie, status in ((copied, 401), (other, 200)):
        reply = connect(auth=TOKEN).get("/api/v1/runs", headers={"Cookie": f"{sessions.COOKIE}={cookie}"})
        assert reply.status_code == status


def test_a_form_from_another_site_is_not_offered_to_be_sent_again(remote):
    headers = {"Accept": "text/html", "Origin": "http://other.test"}
    reply = remote.post("/bulk", data={"action": "cancel"}, headers=headers)
    assert reply.status_code == 403 and "another site" in reply.text and "Send again" not in reply.text


def test_a_session_ends_with_time_and_with_its_token(remote, connect, monkeypatch):
    cookie = remote.post("/login", data={"token": TOKEN}).cookies[sessions.COOKIE]
    remote.cookies.clear()

    def status(client, value):
        return client.get("/api/v1/runs", headers={"Cookie": f"{sessions.COOKIE}={value}"}).status_code

    assert (status(remote, cookie), status(remote, f"9{cookie}")) == (200, 401)
    assert status(connect(auth=TOKEN + "-changed"), cookie) == 401
    later = time.time() + sessions.SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert status(remote, cookie) == 401


@pytest.mark.parametrize("target", ["//other.test", "https://other.test", "/\\other.test", "/\t/other.test"])
def test_signing_in_never_leads_to_another_site(remote, target):
    location = remote.post("/login", data={"token": TOKEN, "next": target}).headers["location"]
    assert re.match(r"/[\w%]", location)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:18020", "127.0.0.1:18020", "[::1]:18020"])
def test_without_a_token_local_names_are_answered(client, host):
    assert client.get("/api/v1/runs", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Host": "rebound.test:18020"}, "Host"),
        ({"Host": "localhost.other.test"}, "Host"),
        ({"Host": "127.0.0.1.other.test"}, "Host"),
        ({"X-Forwarded-For": "192.0.2.7"}, "proxy"),
        ({"X-Forwarded-Host": "flows.test"}, "proxy"),
        ({"Forwarded": "for=192.0.2.7"}, "proxy"),
        ({"X-Real-IP": "192.0.2.7"}, "proxy"),
        ({"Origin": "https://other.test"}, "another site"),
        ({"Origin": "http://localhost:3000"}, "another site"),
        ({"Origin": "null"}, "another site"),
        ({"Origin": "http://["}, "another site"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, "another site"),
        ({"Sec-Fetch-Site": "same-site"}, "another site"),
    ],
)
def test_without_a_token_strangers_start_nothing(flows, client, headers, cause):
    reply = client.post(RUN, data=FORM, headers=headers)
    assert (reply.status_code, flows.runs()) == (403, [])
    assert cause in reply.json()["message"]


def test_without_a_token_another_machine_is_refused_whatever_it_claims(connect):
    assert connect(address="192.0.2.7").get("/api/v1/runs").status_code == 403


def test_our_own_pages_may_post_and_other_sites_may_only_link(client):
    for headers in ({"Origin": "http://localhost:18020"}, {"Sec-Fetch-Site": "same-origin"}):
        assert client.post(RUN, data=FORM, headers=headers).status_code == 200
    for destination, status in (("document", 200), ("script", 403), ("iframe", 403)):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert client.get("/", headers=headers).status_code == status


def test_a_read_only_server_refuses_every_change(connect):
    client = connect(read_only=True)
    changes = [(method, path) for method, path in every_route(client.app) if method not in ("GET", "HEAD")]
    assert len(changes) > 10
    assert {client.request(*change).json()["message"] for change in changes} == {"This server is read-only."}
    assert client.get("/api/v1/runs").status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_request_is_refused(flows, connect, chunked):
    body = b"workflowId=job&a=" + b"x" * 1000
    reply = connect(max_request_bytes=1000).post(RUN, content=iter([body]) if chunked else body)
    assert (reply.status_code, flows.runs()) == (413, [])
    assert "limit of 1,000 bytes" in reply.json()["message"]


@pytest.mark.parametrize("auth", [None, True, "", "short", "sixteen characters with spaces", Loopback])
def test_mounting_needs_a_real_auth(flows, auth):
    with pytest.raises(ConfigurationError):
        create_app(flows, auth=auth)


async def later(request):
    return request.headers.get("x-staff")


@pytest.mark.parametrize("auth", [lambda request: request.headers.get("x-staff"), later])
def test_mounted_it_asks_the_application_and_records_the_name(flows, connect, auth):
    site = FastAPI()
    site.mount("/flows", create_app(flows, auth=auth))
    client, job = connect(site, url="https://shop.test", address="192.0.2.7"), flows.pipelines.start("job")
    assert client.get("/flows/healthz").status_code == 200
    assert client.post(f"/flows/api/v1/runs/{job.id}/pause").status_code == 403
    assert client.post(f"/flows/api/v1/runs/{job.id}/pause", headers={"X-Staff": "support"}).status_code == 200
    assert [entry.by for entry in flows.history(job.id)] == ["support"]


def test_only_a_name_or_true_means_yes(connect):
    assert connect(auth=lambda request: True).get("/api/v1/runs").status_code == 200
    assert connect(auth=lambda request: object()).get("/api/v1/runs").status_code == 403


def test_mounted_with_a_token_it_signs_in_under_its_prefix(flows, connect):
    site = FastAPI()
    site.mount("/flows", create_app(flows, auth=TOKEN))
    client = connect(site, url="https://shop.test")
    assert 'action="/flows/login"' in client.get("/flows/runs", headers={"Accept": "text/html"}).text
    reply = client.post("/flows/login", data={"token": TOKEN, "next": "/runs"})
    assert reply.headers["location"] == "/flows/runs"
    assert re.search(r"Path=/flows;.*Secure", reply.headers["set-cookie"])
    assert client.get("/flows/runs").status_code == 200
