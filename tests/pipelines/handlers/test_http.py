import json
import logging
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from orchestrator.pipelines import Handlers, Scope, TaskFailed, TaskRefused
from orchestrator_stores.db.schema import metadata
from orchestrator_stores.errors import ConfigurationError
from tests.rig import eventually


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        self.server.keys.append(self.headers.get("Idempotency-Key"))
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        echo = json.dumps({"path": self.path, "headers": dict(self.headers), "sent": sent}).encode()
        body = query.get("body", "").encode() or echo + b" " * int(query.get("pad", 0))
        if "silent" in query:
            self.rfile.read()  # until the client gives up
            return
        self.send_response(int(query.get("status", 200)))
        self.send_header("Location", query.get("to", self.path))
        self.send_header("Retry-After", query.get("wait", ""))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def servers():
    pair = [ThreadingHTTPServer(("127.0.0.1", 0), Echo) for _ in range(2)]
    for server in pair:
        server.seen, server.keys, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    yield pair
    for server in pair:
        server.shutdown()
        server.server_close()


@pytest.fixture
def call(perform):
    def request(url, variables=None, **keys):
        ctx = SimpleNamespace(idempotency_key="key-1")
        return perform(json.dumps({"type": "http/request", "url": url, **keys}), ctx, **(variables or {}))

    return request


@pytest.fixture
def api(servers, handlers):
    handlers.enable_http([f"{servers[0].url}/v1"])
    return servers[0]


def test_a_post_carries_its_json_and_the_idempotency_key(api, call):
    reply = call(f"{api.url}/v1/pay?a=1", {"n": 2}, method="post", json={"n": "${n}"}, query={"b": "가"})
    echo = reply["body"]
    assert (reply["status"], echo["path"]) == (200, "/v1/pay?a=1&b=%EA%B0%80")
    assert (json.loads(echo["sent"]), echo["headers"]["Idempotency-Key"]) == ({"n": 2}, "key-1")


def test_a_value_in_a_url_or_header_stays_data(api, call):
    reply = call("${base}/v1/${id}?q=${id}", {"base": api.url, "id": "a/b?c&d"})
    assert reply["body"]["path"] == "/v1/a%2Fb%3Fc%26d?q=a%2Fb%3Fc%26d"
    with pytest.raises(TaskRefused, match="segment"):
        call(api.url + "/v1/orders/${id}/all", {"id": ".."})
    with pytest.raises(TaskRefused, match="one line"):
        call(f"{api.url}/v1", {"v": "a\r\nX-Admin: 1"}, headers={"X-Note": "${v}"})


@pytest.mark.parametrize("url", ["{other}/v1", "{api}/v2", "{api}/v10", "{api}/v1/../v2", "{api}/v1/%2e%2e/v2"])
def test_an_address_outside_the_list_is_not_called_even_by_redirect(api, servers, call, url):
    url = url.format(api=api.url, other=servers[1].url)
    with pytest.raises(TaskRefused):
        call(url)
    with pytest.raises(TaskRefused, match="allow list"):
        call(f"{api.url}/v1", query={"status": 302, "to": url})
    assert (len(api.seen), servers[1].seen) == (1, [])


def test_an_allowed_redirect_is_followed_without_the_first_hosts_keys(servers, handlers, call):
    handlers.enable_http([server.url for server in servers])
    query = {"status": 302, "to": f"{servers[1].url}/next"}
    echo = call(servers[0].url, query=query, headers={"X-Api-Key": "secret"})["body"]
    assert (echo["path"], "secret" in str(echo)) == ("/next", False)


@pytest.mark.parametrize(
    ("query", "error", "words"),
    [
        ({"status": 404}, TaskRefused, "404"),
        ({"status": 429}, TaskFailed, "429"),
        ({"status": 503}, TaskFailed, "503"),
        ({"status": 302}, TaskRefused, "redirects"),
        ({"pad": 2**23}, TaskRefused, "limit"),
    ],
)
def test_only_a_failure_that_may_pass_is_retried(api, call, query, error, words):
    with pytest.raises(error, match=words):
        call(f"{api.url}/v1", query=query)


def test_a_password_in_the_url_is_sent_and_never_shown(api, call, caplog):
    caplog.set_level(logging.INFO)
    base = api.url.replace("//", "//me:hunter2@")
    assert call(f"{base}/v1")["body"]["headers"]["Authorization"] == "Basic bWU6aHVudGVyMg=="
    with pytest.raises(TaskRefused) as caught:
        call(f"{base}/v2")
    assert "hunter2" not in caplog.text + str(caught.value)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://API.shop.test:443/a", True),
        ("https://eu.pay.test", True),
        ("http://api.shop.test", False),
        ("https://api.shop.test.other.test", False),
        ("https://api.shop.test@other.test", False),
        ("https://notpay.test", False),
        ("api.shop.test", False),
    ],
)
def test_a_bare_host_allows_https_to_that_host_alone(handlers, call, monkeypatch, url, allowed):
    sent = []
    monkeypatch.setattr(
        httpx.HTTPTransport, "handle_request", lambda _, request: sent.append(request) or httpx.Response(204)
    )
    handlers.enable_http(["api.shop.test", "*.pay.test"])
    if allowed:
        assert call(url)["status"] == 204
    else:
        with pytest.raises(TaskRefused, match="allow list"):
            call(url)
    assert len(sent) == allowed


def test_a_query_and_headers_are_sent_as_written(api, perform):
    keys = "query: {to: +4930123456, v: [1.10, 0x1F]}, headers: {X-Version: 1.10}"
    echo = perform(f"{{type: http/request, url: '{api.url}/v1', {keys}}}")["body"]
    assert (echo["path"], echo["headers"]["X-Version"]) == ("/v1?to=%2B4930123456&v=1.10&v=0x1F", "1.10")


def test_a_replys_decimals_are_never_rounded(api, call):
    reply = call(f"{api.url}/v1", query={"body": "[19.99, 12345678901234567.89, 0.123456789012345678]"})
    assert reply["body"] == [19.99, "12345678901234567.89", "0.123456789012345678"]


@pytest.mark.parametrize(("method", "status"), [("POST", 301), ("POST", 302), ("PUT", 302)])
def test_a_redirect_that_would_drop_the_content_is_refused(api, call, method, status):
    with pytest.raises(TaskRefused, match="turn it into a GET"):
        call(f"{api.url}/v1", method=method, json=1, query={"status": status, "to": "/v1/moved"})
    assert len(api.seen) == 1


@pytest.mark.parametrize(("status", "sent"), [(303, ""), (307, "1"), (308, "1")])
def test_the_other_redirects_of_a_post_are_followed(api, call, status, sent):
    echo = call(f"{api.url}/v1", method="POST", json=1, query={"status": status, "to": "/v1/moved"})["body"]
    assert (echo["path"], echo["sent"]) == ("/v1/moved", sent)


@pytest.mark.parametrize(
    ("keys", "times"),
    [
        ("method: POST, query: {silent: 1}", 1),
        ("method: POST, query: {silent: 1}, idempotent: true", 2),
        ("method: GET, query: {silent: 1}", 2),
        ("method: GET, query: {status: 500}, idempotent: false", 1),
        ("method: POST, query: {status: 504}", 1),
        ("method: POST, query: {status: 503}", 2),
        ("method: POST, query: {status: 303, to: '/v1/next?status=503'}", 1),
        ("method: POST, post: [{type: fail}]", 1),
    ],
)
def test_a_request_is_sent_again_only_if_that_is_safe(flows, servers, run, keys, times):
    server = servers[0]
    flows.handlers.enable_http([server.url], timeout=0.2 if "silent" in keys else 30)
    job = run(f"tasks: [{{type: http/request, url: '{server.url}/v1/pay', {keys}}}]")
    eventually(lambda: sum(path.startswith("/v1/pay") for path in server.seen) == times)
    assert (job.status, "'idempotent: true'" in job.reason) == ("failed", times == 1)


@pytest.mark.parametrize(
    ("task", "pauses"),
    [
        ("{REQUEST, method: post}", True),
        ("{REQUEST, method: \"${'POST'}\"}", True),
        ("{REQUEST, idempotent: false}", True),
        ("{type: core/pass, post: [{REQUEST, method: POST}]}", True),
        ("{type: time/sleep, millis: 0, pre: [{REQUEST, method: POST}]}", True),
        ("{REQUEST, method: POST, idempotent: true}", False),
        ("{REQUEST}", False),
    ],
)
def test_after_a_crash_a_request_is_sent_again_only_if_that_is_safe(flows, servers, start, h, task, pauses):
    server = servers[0]
    flows.handlers.enable_http([server.url])
    job = start(f"tasks: [{task}]".replace("REQUEST", f"type: http/request, url: '{server.url}'"))
    h.crash_next_step()
    h.drain()
    flows.repair()
    h.drain()
    if pauses:
        job = flows.get(job.id)
        assert (job.status, len(server.seen), "may have been carried out" in job.reason) == ("paused", 1, True)
        flows.resume(job.id)
    assert (h.speedrun(job.id).status, len(server.seen), len(set(server.keys))) == ("finished", 2, 1)


def test_a_post_that_was_never_sent_is_retried(api, call):
    api.shutdown()
    api.server_close()
    with pytest.raises(TaskFailed, match="ConnectError"):
        call(f"{api.url}/v1", method="POST")


def test_a_retry_waits_as_long_as_the_server_asks(flows, servers, start, h):
    flows.handlers.enable_http([servers[0].url])
    job = start(f"tasks: [{{type: http/request, url: '{servers[0].url}?status=429&wait=120'}}]")
    h.drain()
    h.advance(119)
    assert len(servers[0].seen) == 1
    h.advance(1)
    assert (len(servers[0].seen), flows.get(job.id).status) == (2, "failed")


def test_retry_after_may_be_a_date(api, call):
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    with pytest.raises(TaskFailed) as caught:
        call(f"{api.url}/v1", query={"status": 503, "wait": in_an_hour})
    assert 3000 < caught.value.retry_after <= 3600


def test_a_token_in_the_path_is_in_no_error_and_no_log(api, call, caplog):
    caplog.set_level(logging.INFO)
    for url in (f"{api.url}/v1/hunter2?status=404", f"{api.url}/v2/hunter2"):
        with pytest.raises(TaskRefused) as caught:
            call(url)
        assert "hunter2" not in caplog.text + str(caught.value)
    assert "HTTP Request" in caplog.text


def test_a_private_ca_is_trusted_once_it_is_named(handlers, call, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run(
        ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.seen, server.keys, url = [], [], f"https://127.0.0.1:{server.server_port}"
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        trusting = Handlers()
        trusting.enable_http([url], ca_file=certificate)
        assert trusting.require("http/request").call({"url": url}, Scope({}))["status"] == 200
        handlers.enable_http([url])
        with pytest.raises(TaskFailed, match="ca_file"):
            call(url)
        server.shutdown()
    with pytest.raises(ConfigurationError, match="PEM"):
        Handlers().enable_http([url], ca_file=key)


def test_a_workers_secret_is_sent_and_is_nowhere_in_the_database(flows, servers, run, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("ORCHESTRATOR_SECRET_SHOP", "hunter2/+ x\n")
    flows.handlers.enable_http([servers[0].url])
    job = run(f"""
        tasks:
          - type: http/request
            url: {servers[0].url}/${{secret('shop')}}
            headers:
              Authorization: Bearer ${{secret('shop')}}
            output: reply
          - type: io/print
            text: ${{secret('shop')}}
          - type: http/request
            url: {servers[0].url}/?status=500&body=${{secret('shop')}}
    """)
    assert servers[0].seen[0] == "/hunter2%2F%2B%20x"
    assert job.state["variables"]["reply"]["body"]["headers"]["Authorization"] == "Bearer [redacted]"
    with flows.engine.database.connect() as connection:
        stored = [connection.execute(table.select()).all() for table in metadata.sorted_tables]
    assert "hunter2" not in str([tuple(row) for rows in stored for row in rows]) + caplog.text


@pytest.mark.parametrize("allow", [[], ["*"], ["ftp://files.test"], ["https://shop.test/*"]])
def test_an_allow_list_must_name_hosts(handlers, allow):
    with pytest.raises(ConfigurationError):
        handlers.enable_http(allow)
