"""The same canvas objects, sent by Celery and through `flows.durable`."""

import contextlib
import time
from collections import defaultdict
from functools import partial

import celery

from benchmarks.apps import canvases
from benchmarks.contenders import MB, STEPS, OnCelery, start_worker
from benchmarks.figures import Result

_SIDES = ("Plain", "Durable")


@contextlib.contextmanager
def _side(lab, side, backend):
    """A contender whose `start` sends a chain, and a function that sends a chord."""
    broker = lab.broker()
    with lab.database() as url:
        flows = canvases.build(broker, url, backend)
        work, wrap = flows.app.tasks["work"], flows.durable if side == "Durable" else lambda canvas: canvas

        def send_chain(steps, io):
            wrap(celery.chain([work.si(n == steps - 1) for n in range(steps)], app=flows.app)).delay()

        def send_chord(size):
            return wrap(celery.chord([work.s() for _ in range(size)], work.si(True), app=flows.app)).delay()

        with contextlib.closing(flows.engine.database):
            flows.migrate()
            with start_worker(canvases, broker, url, 2, "backend" if backend else "none") as worker:
                contender = OnCelery(worker, broker, flows, send_chain)
                yield contender, partial(_chord_rate, contender, send_chord)
        if backend:  # or each result that is collected later would wait for a Redis that has stopped
            flows.app.backend.result_consumer.cancel_for = lambda task_id: None


def _chord_rate(contender, send, size):
    began = time.monotonic()
    sent = send(size)  # kept, as a caller would, so that unsubscribing is not timed
    rate = size / (contender.stamps.last_of() - began)
    del sent
    return rate


def canvas(lab):
    """Chains of 10 empty tasks, without a result backend and with one in Redis, and chords, which need one on plain
    Celery. Each is timed from the building of the canvas to its last task. Workers have 2 prefork children.
    """
    sizes, result, rates = lab.sizes, Result(), defaultdict(lambda: defaultdict(list))
    bare, stored, chords = f"chain of {STEPS}", f"chain of {STEPS}, with results", f"chord of {sizes.fan_outs[0]:,}"
    for side in lab.in_turn(_SIDES):
        for measure, backend in ((bare, False), (stored, True)):
            with _side(lab, side, backend) as (contender, chord_rate):
                contender.warm(sizes)
                rates[measure][side].append(contender.rate(sizes))
                if backend:
                    chord_rate(50)
                    rates[chords][side].append(chord_rate(sizes.fan_outs[0]))
    for measure, found in rates.items():
        rate = {side: result.add(side, f"{measure}, tasks/s", *found[side]) for side in _SIDES}
        bound = 1 if measure == chords else 1.2
        result.ratio(f"A durable {measure}, over the plain one", rate, "Durable", "Plain", "at least", bound)
    return result


def canvas_size(lab):
    """One durable chord of each size, with results in Redis, on a new worker. Memory is the most that any process of
    the worker has held.
    """
    result, rates = Result(), {}
    for size in (*lab.sizes.fan_outs, 10 * lab.sizes.fan_outs[-1]):
        with _side(lab, "Durable", backend=True) as (contender, chord_rate):
            chord_rate(50)
            rates[size] = result.add(f"Chord of {size:,}", "members/s", chord_rate(size))
            result.add(f"Chord of {size:,}", "memory MB", max(map(_peak, contender.processes())) / MB)
    result.ratio("The largest chord's rate over the smallest's", rates, max(rates), min(rates), "at least", 0.7)
    return result


def _peak(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
