"""A program with an embedded worker. It starts its runs the first time, and ends when they have."""

import time

from orchestrator import Orchestrator
from tests.system import shop

flows = Orchestrator(lease=3, heartbeat=0.5, sweep_interval=0.25)
for flow in (shop.Hold, shop.Later):
    flows.register(flow)

with flows.worker(concurrency=2):
    if not flows.runs():
        flows.start(shop.Later(seconds=2))
        while flows.runs()[0].step != "remind":
            time.sleep(0.05)
        flows.start_many([shop.Hold(gate="go")] * 3)
    for run in flows.runs():
        flows.result(run.id)
    print("finished:", len(flows.runs(status="finished")))
