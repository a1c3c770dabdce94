"""Past a limit a value is refused quickly, by the limit's name. Below it, it works."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from orchestrator import Flow, Orchestrator, step
from orchestrator.errors import StateError
from orchestrator.testing import Harness


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_each_limit_is_refused_under_a_cap_on_memory_and_time():
    script = Path(__file__).with_name("oversized.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    said = json.loads(done.stdout)
    assert "10,000 children (max_children)" in said.pop("children")
    assert len(said) == 48
    for case, message in said.items():
        limit = "100 levels (max_depth)" if "deep" in case or "circular" in case else "8,388,608 bytes"
        assert limit in str(message), case


def holder(flows):
    @flows.register
    class Holder(Flow):
        value: Any

        @step
        def only(self, ctx):
            self.value = self.value[::-1]

    return Holder


def test_state_just_under_the_limits_works_on_every_database(flows, each):
    flow = holder(flows)
    large = "a" + "x" * (8 * 2**20 - 20)
    deep = functools.reduce(lambda inner, _: [inner], range(98), [])
    for value in (large, deep):
        assert each.speedrun(flows.start(flow(value=value)).id).state == {"value": value[::-1]}


def test_the_limits_are_settings():
    flows = Orchestrator(max_state_bytes=50, max_depth=3)
    flow = holder(flows)
    with Harness(flows):
        flows.start(flow(value=[["fits"]]))
        with pytest.raises(StateError, match="50 bytes"):
            flows.start(flow(value="x" * 50))
        with pytest.raises(StateError, match="3 levels"):
            flows.start(flow(value=[[[1]]]))
