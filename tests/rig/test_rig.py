import re
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from celery import Celery
from sqlalchemy import NullPool, create_engine, inspect, text
from sqlalchemy.exc import OperationalError

from tests import rig


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_can_be_broken_and_leaves_nothing_behind(make_setup, redis_server, sqlite_url, tmp_path):
    gate = tmp_path / "gate"
    setup = make_setup("plain_app", redis_server, sqlite_url, cwd=rig.ROOT / "tests/rig")
    worker = setup.start_worker(concurrency=2)
    assert setup.ready()

    setup.app.send_task("hold", [str(gate)])
    worker.wait_for_log(f"with {sqlite_url}")
    busy = int(re.search(r"holding in (\d+)", worker.logs())[1])
    worker.kill_child(busy)
    assert not alive(busy)

    pids = [worker.pid, *rig.eventually(worker.children)]
    worker.freeze()
    assert {psutil.Process(pid).status() for pid in pids} == {psutil.STATUS_STOPPED}
    worker.restart(force=True)
    assert not any(map(alive, pids))
    assert worker.logs().count(" ready.") == 2

    pids = [worker.pid, *worker.children()]
    setup.teardown()
    assert not any(map(alive, pids))


def test_teardown_ends_a_child_whose_parent_has_gone():
    with rig.Process(["sh", "-c", "sleep 600 & echo $!; wait"], ready_log="\n") as shell:
        orphan = int(shell.logs())
        shell.kill("SIGTERM")
        rig.eventually(lambda: not shell.running)
        assert alive(orphan)
    assert not alive(orphan)


def test_a_process_that_exits_at_boot_fails_with_its_log():
    process = rig.Process(["sh", "-c", "echo no such app; exit 3"], ready_log="ready")
    with pytest.raises(AssertionError, match=r"(?s)exited with 3.*no such app"), process:
        pass


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_database_is_dropped_despite_an_open_transaction(kind):
    with rig.DATABASES[kind]() as url:
        engine = create_engine(url, poolclass=NullPool)
        assert inspect(engine).get_table_names() == []
        leaked = engine.connect()
        leaked.execute(text("CREATE TABLE ledger (id INTEGER)"))
        leaked.execute(text("INSERT INTO ledger VALUES (1)"))
    leaked.invalidate()
    with pytest.raises(OperationalError, match=engine.url.database):
        engine.connect()


def test_another_process_is_never_given_a_port_of_this_one():
    mine = {rig.free_port() for _ in range(3)}
    script = "from tests.rig import free_port; print(*(free_port() for _ in range(60)))"
    theirs = subprocess.check_output([sys.executable, "-c", script], cwd=rig.ROOT)
    assert mine.isdisjoint(map(int, theirs.split()))


def test_a_new_app_has_none_of_the_sample_tasks_of_pytest_celery():
    assert [name for name in Celery(set_as_current=False).tasks if "pytest_celery" in name] == []


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_program_fails_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="not installed") as raised:
        rig.require_program("no-such-program")
    assert raised.type is outcome


def test_a_silenced_proxy_leaves_old_connections_unanswered_and_serves_new_ones(redis_server):
    with rig.Proxy(redis_server.url) as proxy, socket.create_connection(("127.0.0.1", proxy.port), 30) as old:
        old.sendall(b"PING\r\n")
        assert old.recv(99) == b"+PONG\r\n"
        proxy.silence()
        old.sendall(b"PING\r\n")
        with socket.create_connection(("127.0.0.1", proxy.port), 30) as new:
            new.sendall(b"PING\r\n")
            assert new.recv(99) == b"+PONG\r\n"
        proxy.cut()
        with suppress(ConnectionResetError):
            assert old.recv(99) == b""
