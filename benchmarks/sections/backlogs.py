"""Many runs at once: how fast they go, and how long others wait behind them."""

import time
from collections import defaultdict
from datetime import timedelta

import celery

from benchmarks.contenders import chain, ours
from benchmarks.figures import Result
from tests.rig import eventually


def fan_out(lab):
    """Empty children, from the start until the step after them has ended, having read their results. The chord keeps
    its results in Redis. Workers have 2 prefork children.
    """
    result = Result()
    for size in lab.sizes.fan_outs:
        rates = defaultdict(list)
        for name in lab.in_turn(("Child flows", "Child tasks", "Celery chord")):
            with lab.database() as url, chain(lab, chords=True) if name == "Celery chord" else ours(lab, url) as each:
                _fan_out_seconds(each, name, min(size, 200))
                rates[name].append(size / _fan_out_seconds(each, name, size))
        rate = {name: result.add(name, f"{size:,} children, a second", *found) for name, found in rates.items()}
        for name in ("Child flows", "Child tasks"):
            result.ratio(f"{size:,} {name.lower()} over a chord", rate, name, "Celery chord", "at least", 1.2)
    return result


def _fan_out_seconds(contender, name, size):
    began = time.monotonic()
    if name == "Celery chord":
        work = contender.client.tasks["work"]
        celery.chord([work.s(0, False) for _ in range(size)], work.si(0, True), app=contender.client).apply_async()
    else:
        contender.client.start("Fan", state={"size": size, "tasks": name == "Child tasks"})
    return contender.stamps.last_of() - began


def fairness(lab):
    """How long a plain task, and a run with another `fair_key`, wait on a queue whose backlog has just begun to move.
    Each is the worst of 3 in a row. The starts and the timers are flows of 10 steps.
    """
    result, size = Result(), lab.sizes.backlog
    for kind in ("children", "starts", "timers"):
        with lab.database() as url, ours(lab, url) as durable:
            flows = durable.client
            _make_backlog(flows, kind, size)
            waits = defaultdict(list)
            for _ in range(3):
                for who, send in (("a plain task", _plain_task), ("another tenant", _other_tenant)):
                    began = time.monotonic()
                    send(durable)
                    waits[who].append(time.monotonic() - began)
            result.add(f"Behind {size:,} {kind}", "still waiting", flows.count(status="ready")[0]["count"])
        for who, found in waits.items():
            wait = result.add(f"Behind {size:,} {kind}", f"{who}, s", max(found))
            result.target(f"Seconds that {who} waits behind {kind}", wait, "at most", 2)
    return result


def _make_backlog(flows, kind, size):
    if kind == "children":
        flows.start("Fan", state={"size": size})
        eventually(lambda: flows.runs(flow="Child", limit=1), timeout=120)
        return
    flow = flows.engine.registry.flows["default10"].source(io=0.002)
    if kind == "starts":
        for _ in range(size):
            flows.start(flow)
    else:
        due = flows.engine.database.now() + timedelta(seconds=2 + size / 2000)
        flows.start_many([flow] * size, delay=due)
        eventually(lambda: flows.engine.database.now() > due, timeout=120, interval=0.01)


def _plain_task(durable):
    durable.client.app.tasks["work"].delay(True)
    durable.stamps.last_of(key="plain")


def _other_tenant(durable):
    durable.client.result(durable.client.start("default1", state={"io": 0}, fair_key="other").id)
