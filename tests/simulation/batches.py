"""Plays many schedules in batches, in this process or in several, and adds up what they reached."""

import collections
import contextlib
import gc
import multiprocessing
import signal
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from tests.rig.databases import DATABASES
from tests.simulation.schedule import play_seeded
from tests.simulation.world import Violation, World

_BATCH = 50
_own = {}  # in a process of the pool: its world


@dataclass
class Totals:
    """`violations` has the text of each, by the number of its schedule."""

    played: int = 0
    cpu_seconds: float = 0
    violations: dict = field(default_factory=dict)
    reached: collections.Counter = field(default_factory=collections.Counter)
    sites: dict = field(default_factory=lambda: collections.defaultdict(collections.Counter))

    def add(self, other):
        self.played += other.played
        self.cpu_seconds += other.cpu_seconds
        self.violations |= other.violations
        self.reached.update(other.reached)
        for site, counts in other.sites.items():
            self.sites[site].update(counts)


def play_batch(world, seed, numbers):
    totals, began = Totals(played=len(numbers)), time.process_time()
    world.reached, world.sites = totals.reached, totals.sites
    for number in numbers:
        try:
            play_seeded(world, seed, number)
        except Violation as violation:
            totals.violations[number] = str(violation)
        except Exception:  # such as a row that the audit cannot make sense of
            totals.violations[number] = f"[simulation] {traceback.format_exc()}"
    totals.cpu_seconds = time.process_time() - began
    return totals


def play_batches(database, seed, numbers, processes):
    """Yields the `Totals` of each batch, in the order of their numbers."""
    batches = [numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH)]
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(DATABASES[database]()) for _ in range(processes)]
        if processes == 1:
            world = stack.enter_context(World(urls[0]))
            stack.callback(gc.set_threshold, *gc.get_threshold())
            stack.callback(gc.unfreeze)
            _collect_rarely()
            yield from (play_batch(world, seed, batch) for batch in batches)
            return
        context = multiprocessing.get_context("spawn")
        free_urls = context.SimpleQueue()
        for url in urls:
            free_urls.put(url)
        pool = ProcessPoolExecutor(processes, context, _open_world, (free_urls,))
        stack.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(_play_in_pool, [seed] * len(batches), batches)


def _collect_rarely():
    gc.freeze()
    gc.set_threshold(20_000)


def _open_world(free_urls):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
    _own["world"] = World(free_urls.get())
    _collect_rarely()


def _play_in_pool(seed, numbers):
    return play_batch(_own["world"], seed, numbers)
