"""Tries each limit under a cap on memory and CPU time, and prints what happened as JSON."""

import functools
import itertools
import json
import resource
from typing import Any

import psutil

from orchestrator import Flow, Orchestrator, step
from orchestrator.errors import StateError
from orchestrator.testing import Harness

flows = Orchestrator()


def circular():
    value = []
    value.append(value)
    return value


VALUES = {
    "one long text": lambda: "x" * 9 * 2**20,
    "wide characters": lambda: "\U0001f4b8" * 3 * 2**20,
    "many items": lambda: [0] * 5_000_000,
    "one text many times": lambda: ["x" * 2**20] * 100_000,
    "doubling lists": lambda: functools.reduce(lambda inner, _: [inner, inner], range(60), []),
    "just too deep": lambda: functools.reduce(lambda inner, _: [inner], range(101), []),
    "very deep": lambda: functools.reduce(lambda inner, _: {"a": inner}, range(20_000), {}),
    "circular": circular,
}


@flows.register
class Holder(Flow):
    value: Any = None

    @step(wait_for="go")
    def act(self, ctx):
        use, name = ctx.signal.payload
        if use == "children":
            return ctx.spawn(Holder() for _ in itertools.count())
        if use == "result":
            return ctx.finish(VALUES[name]())
        self.value = VALUES[name]()


def refusal(call):
    try:
        call()
    except StateError as error:
        return str(error)


def in_a_step(h, *payload):
    run = flows.start(Holder(value="good"))
    flows.signal(run.id, "go", payload)
    run = h.speedrun(run.id)
    return (run.status, run.state) == ("paused", {"value": "good"}) and run.reason


def main():
    with Harness(flows) as h:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        waiting = flows.start(Holder())
        said = {"children": in_a_step(h, "children", None)}
        for name, make in VALUES.items():
            said[f"{name}: start"] = refusal(lambda make=make: flows.start(Holder(value=make())))
            said[f"{name}: context"] = refusal(lambda make=make: flows.start(Holder(), context={"a": make()}))
            said[f"{name}: signal"] = refusal(lambda make=make: flows.signal(waiting.id, "go", make()))
            said[f"{name}: event"] = refusal(lambda make=make: flows.publish("news", make()))
            said[f"{name}: state"] = in_a_step(h, "state", name)
            said[f"{name}: result"] = in_a_step(h, "result", name)
            h.errors.clear()
    print(json.dumps(said))


if __name__ == "__main__":
    main()
