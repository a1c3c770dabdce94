"""The harness and its fixture, as a user's test suite meets them."""

import subprocess
import sys
import threading
from datetime import UTC, datetime

import pytest

from orchestrator import Flow, Orchestrator, step
from orchestrator.testing import Harness
from orchestrator_stores.errors import ConfigurationError


@pytest.fixture
def pair(flows):
    @flows.register
    class Pair(Flow):
        loop: bool = False

        @step
        def one(self, ctx):
            return ctx.repeat() if self.loop else None

        @step(delay=60)
        def two(self, ctx):
            return ctx.finish(ctx.now)

    return Pair


def test_it_moves_only_by_hand_and_starts_no_thread(flows, pair):
    threads = set(threading.enumerate())
    with Harness(flows, now=datetime(2031, 1, 1, tzinfo=UTC)) as h:
        run = flows.start(pair())
        with pytest.raises(TimeoutError, match="drain or speedrun"):
            flows.result(run.id)
        assert (h.tick(), h.tick()) == (True, False)
        h.advance(600)
        assert flows.result(run.id) == "2031-01-01T00:01:00Z"
        assert set(threading.enumerate()) <= threads


def test_it_leaves_the_real_database_alone(tmp_path):
    flows = Orchestrator(database=f"sqlite:///{tmp_path}/real.db")

    @flows.register
    class Single(Flow):
        @step
        def only(self, ctx): ...

    real = flows.start(Single())
    for _ in range(2):
        with Harness(flows):
            assert flows.runs() == []
            flows.start(Single())
    assert [run.id for run in flows.runs()] == [real.id]


def test_an_endless_loop_fails_the_test(flows, pair):
    with Harness(flows, max_ticks=20) as h, pytest.raises(AssertionError, match="may be looping"):
        h.speedrun(flows.start(pair(loop=True)).id)


def test_two_harnesses_cannot_overlap(flows, h):
    with pytest.raises(ConfigurationError, match="already has a harness"), Harness(flows):
        pass


SHOP = """
from orchestrator import Flow, Orchestrator, step
flows = Orchestrator()

@flows.register
class Checkout(Flow):
    @step(delay=86400)
    def ship(self, ctx): ...
"""
TEST = """
{imports}

def test_it(flow_harness):
    assert flow_harness.speedrun(flow_harness.flows.start("Checkout").id).status == "finished"
"""


@pytest.mark.parametrize(
    ("imports", "options", "expected"),
    [
        ("from shop import flows", [], "1 passed"),
        ("", ["-o", "orchestrator=shop:flows"], "1 passed"),
        ("", [], "Import it into the test module"),
    ],
)
def test_the_fixture_finds_the_orchestrator(tmp_path, monkeypatch, imports, options, expected):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "test_shop.py").write_text(TEST.format(imports=imports))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "orchestrator", *options]
    assert expected in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert not list(tmp_path.glob("*.db"))
