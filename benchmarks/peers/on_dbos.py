"""DBOS with its default settings, in process or through a queue that is polled every 50 ms instead of every second."""

import os
import queue
import sys
import time

from dbos import DBOS

from benchmarks.peers.serving import serve

ended = queue.SimpleQueue()


@DBOS.step()
def work(io):
    if io:
        time.sleep(io)


@DBOS.workflow()
def flow(steps, io, queued):
    for _ in range(steps):
        work(io)
    if queued:
        ended.put(None)


@DBOS.step()
def talk(items):
    for _ in range(items):
        DBOS.write_stream("items", time.monotonic())


@DBOS.workflow()
def talking(items):
    talk(items)


def streaming(flows, items, io):
    """Writes from a step, where DBOS keeps no record of each write for a replay."""
    talking(items)


def in_process(flows, steps, io):
    if flows == 1:
        flow(steps, io, False)  # a plain call is its quickest way
    else:
        for handle in [DBOS.start_workflow(flow, steps, io, False) for _ in range(flows)]:
            handle.get_result()


def queued(flows, steps, io):
    """A queued handle polls for its result, which would add to the time. So DBOS is spared its last write."""
    for _ in range(flows):
        DBOS.enqueue_workflow("flows", flow, steps, io, True)
    for _ in range(flows):
        ended.get(timeout=600)


if __name__ == "__main__":
    address, database, mode = sys.argv[1:]
    DBOS(config={"name": "bench", "system_database_url": database, "executor_id": str(os.getpid())})
    DBOS.launch()
    if mode == "queued":
        DBOS.register_queue("flows", polling_interval_sec=0.05)
    serve(address, {"queued": queued, "streaming": streaming}.get(mode, in_process))
