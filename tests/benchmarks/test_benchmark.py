"""The benchmark's own contenders at a tiny size. Only counts are judged here, never times."""

import json
import subprocess
import sys

import psycopg

from benchmarks.figures import Target
from benchmarks.round_trips import CountingProxy
from tests import rig


def test_the_command_measures_our_contenders_and_the_chain(tmp_path):
    rig.require_program("redis-server")
    rig.require_program("initdb", "/usr/lib/postgresql/*/bin")
    path = tmp_path / "report.json"
    options = ["--quick", "--only", "throughput,trips", "--contenders", "default,brokered,chain", "--json", path]
    with rig.Process([sys.executable, "-m", "benchmarks", *options]) as command:
        assert command.wait(220) == 0
    report = json.loads(path.read_text())
    rows = report["sections"]["throughput"]
    assert list(rows) == ["orchestrator, default", "orchestrator, express=False", "Celery chain, not durable"]
    assert all(figure["median"] > 0 for row in rows.values() for figure in row.values())
    assert report["setup"]["fsync"] == "on"
    assert "Default steps/s over a plain chain's" in command.logs()
    # On a loaded machine the sweeper's own queries and the hand-off's time budget blur the count.
    default, brokered = (row["round trips a step"]["median"] for row in report["sections"]["trips"].values())
    assert 0.5 < default < brokered < 4


def test_an_unknown_section_is_refused_with_the_known_ones():
    command = [sys.executable, "-m", "benchmarks", "--only", "speed"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=rig.ROOT)
    assert done.returncode == 2
    assert "'speed' is not one of throughput" in done.stderr


def test_the_proxy_counts_begin_and_commit_and_is_not_fooled_by_data(postgres_url):
    with CountingProxy(postgres_url) as proxy, psycopg.connect(proxy.url.replace("+psycopg", "")) as connection:
        before = proxy.trips
        assert connection.execute("SELECT repeat('Z', 300000)").fetchone() == ("Z" * 300000,)
        connection.commit()
        assert proxy.trips - before == 3


def test_a_target_is_met_up_to_its_bound():
    assert [Target("t", value, "at most", 2).met for value in (1, 2, 2.01)] == [True, True, False]
    assert [Target("t", value, "at least", 2).met for value in (1.99, 2, 3)] == [False, True, True]
