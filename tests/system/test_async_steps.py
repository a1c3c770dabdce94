"""Async steps on each pool of a real worker, and under Django."""

import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.errors import RunFailed
from tests import rig
from tests.system import async_app

FULL = os.environ.get("FULL") == "1"
DJANGO_PROJECT = rig.ROOT / "tests" / "contrib" / "django_project"
SITES = [("prefork", False), ("threads", False), ("gevent", False), ("threads", True)]
MORE_SITES = [("solo", False), ("prefork", True), ("gevent", True), ("solo", True)]


class TellPort(BaseHTTPRequestHandler):
    """Keeps connections open, and answers with the client's port."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), TellPort) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.full_size
@pytest.mark.parametrize(("pool", "django"), SITES + MORE_SITES if FULL else SITES)
def test_a_client_outlives_its_attempts_and_a_task_does_not(
    make_setup, redis_server, postgres_url, url, tmp_path, pool, django
):
    flows = async_app.build(redis_server.url, postgres_url)
    with contextlib.closing(flows.engine.database) as database:
        flows.migrate()
        env = {"STORE_DATABASE": postgres_url} if django else {}
        setup = make_setup("tests.system.async_app", redis_server, postgres_url, env=env, cwd=DJANGO_PROJECT)
        setup.start_worker(pool=pool, concurrency=1 if pool == "prefork" else 4)

        def results(*started):
            return [flows.result(run.id, 60) for run in flows.start_many(started)]

        ports = [results(async_app.Call(url=url))[0] for _ in range(6)]
        assert len(set(ports)) < 6, "the client has used a connection again"
        assert len(results(*[async_app.Call(url=url)] * 12)) == 12

        with pytest.raises(RunFailed, match="ConnectionError"):
            results(async_app.Gather(folder=str(tmp_path)))
        (tmp_path / "go").touch()
        results(*[async_app.Linger()] * 4)
        assert not (tmp_path / "acted").exists()

        if not django:
            with database.connect() as connection:
                connection.exec_driver_sql("CREATE TABLE counter AS SELECT 0 AS n")
                results(*[async_app.Count()] * 8)
                assert connection.exec_driver_sql("SELECT n FROM counter").scalar() == 8
