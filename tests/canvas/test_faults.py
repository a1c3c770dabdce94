"""Random canvases through killed workers and a flushed Redis, which is both the broker and the result backend."""

import itertools
import json
import os
import time
from collections import Counter

import pytest

from tests import rig
from tests.canvas import generated
from tests.canvas.site import FAILED, open_site

FULL = os.environ.get("FULL") == "1"
CANVASES = int(os.environ.get("CANVASES", 100 if FULL else 10))
FAULTS = max(CANVASES // 10, 3)


def _cause_faults(site, worker, side):
    """At even steps through the calls that all the canvases make, or at once if no more come."""

    def calls():
        return sum(site.notes.llen(key) for key in site.notes.keys(f"calls/{side}*"))

    total = sum(site.notes.llen(key) for key in site.notes.keys("calls/calm*"))
    faults = itertools.cycle([worker.kill_child, site.server.flush, lambda: worker.restart(force=True)])
    for number, fault in zip(range(1, FAULTS + 1), faults, strict=False):
        patience = time.monotonic() + 10
        rig.eventually(lambda: calls() >= total * number / (FAULTS + 2) or time.monotonic() > patience)  # noqa: B023
        fault()


@pytest.mark.full_size
@pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")
def test_every_canvas_gives_its_result_and_checkpoints_each_task_once():
    shapes = [generated.Shapes(seed, failures=False).any() for seed in range(CANVASES)]
    with open_site(QUICK="1", TASK_SECONDS="0.01") as site:
        worker = site.start_worker(log_level="CRITICAL")

        def canvases(side):
            return (generated.build(site.celery, shape, f"{side}{seed}") for seed, shape in enumerate(shapes))

        calm = site.send_plainly(canvases("calm"))
        site.wait_for_plain_tasks()
        expected = [site.outcome(saved) for saved in calm]
        assert FAILED not in expected

        started = [site.flows.durable(canvas).delay("in").run_id for canvas in canvases("durable")]
        _cause_faults(site, worker, "durable")
        site.wait_for_runs()

        assert [site.flows.get(run_id).result for run_id in started] == expected
        for seed in range(CANVASES):
            assert site.calls(f"durable{seed}").keys() == site.calls(f"calm{seed}").keys()
        entries = [entry for run in site.flows.runs(limit=None) for entry in site.flows.history(run.id)]
        outcomes = Counter(entry.outcome for entry in entries if entry.step == "work")
        # A call of `work` is noted with its arguments and its retries, and one of `each` with a number alone.
        calm_calls = [json.loads(call) for seed in range(CANVASES) for call in site.calls(f"calm{seed}").elements()]
        asked = sum(len(call) == 3 for call in calm_calls)
        assert outcomes["goto"] + outcomes["finished"] + outcomes["reattempt"] == asked
        assert any(entry.outcome == "crashed" for entry in entries) or not FULL

        if FULL:
            plain = site.send_plainly(canvases("plain"))
            finished = set()

            def look():  # before a flush takes a result that had come
                finished.update(seed for seed, saved in enumerate(plain) if site.outcome(saved) == expected[seed])

            flush = site.server.flush
            site.server.flush = lambda: (look(), flush())
            _cause_faults(site, worker, "plain")
            look()
            print(
                f"\nThrough {FAULTS} faults, of {CANVASES} canvases: durable {CANVASES}, plain Celery {len(finished)}"
            )
