"""Random canvases give the same results and make the same calls durably as on plain Celery, on one real worker."""

import os
from collections import Counter

import pytest

from tests.canvas import generated
from tests.canvas.site import FAILED, open_site

CANVASES = int(os.environ.get("CANVASES", 2000 if os.environ.get("FULL") == "1" else 60))


@pytest.mark.full_size
@pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")
def test_random_canvases_do_what_they_do_on_plain_celery():
    shapes = [generated.Shapes(seed).any() for seed in range(CANVASES)]
    with open_site() as site:
        site.start_worker(log_level="CRITICAL")

        def canvases(side):
            return (generated.build(site.celery, shape, f"{side}{seed}") for seed, shape in enumerate(shapes))

        plain = site.send_plainly(canvases("plain"))
        site.wait_for_plain_tasks()
        durable = [site.flows.durable(canvas).delay("in") for canvas in canvases("durable")]
        site.wait_for_runs()

        differences, failed, excused = [], 0, 0
        for seed, (theirs, ours) in enumerate(zip(plain, durable, strict=True)):
            expected, run = site.outcome(theirs), site.flows.get(ours.run_id)
            found = (
                site.outcome(ours.as_tuple()),
                run.result if run.status == "finished" else run.status,
                ours.ready(),
            )
            their_calls, our_calls = site.calls(f"plain{seed}"), site.calls(f"durable{seed}")
            if generated.has_long_body(shapes[seed]):
                lost = Counter(call for call in (our_calls - their_calls).elements() if call.startswith('["e'))
                our_calls -= lost
                excused += bool(lost)
            if found != (expected, expected, True) or their_calls != our_calls:
                only = f"only Celery: {list(their_calls - our_calls)}, only ours: {list(our_calls - their_calls)}"
                differences.append(f"{generated.sketch(shapes[seed])}\n  seed {seed}: {expected} and {found}; {only}")
            failed += expected == FAILED
        assert not differences, f"{len(differences)} differ:\n" + "\n".join(sorted(differences, key=len)[:25])
        assert CANVASES / 10 < failed < CANVASES * 0.9 and excused < CANVASES / 10
        print(f"\nOf {CANVASES} canvases, {failed} failed on both sides, and Celery lost an errback in {excused}")
