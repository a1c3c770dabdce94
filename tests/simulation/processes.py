"""Processes that take turns, so that a seed decides every interleaving and every fault."""

import contextlib
import sys
import traceback

from greenlet import greenlet

from orchestrator.worker.attempt import ProcessDeath
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_tasks.step_task import SoftTimeLimitExceeded

_PLUMBING = ("contextlib.py", "database.py", "processes.py", "world.py", "publishing.py", "outages.py")


class Process:
    def __init__(self, name, worker=None, task_id=None, time_limit=False):
        self.name, self.worker, self.task_id, self.time_limit = name, worker, task_id, time_limit
        self.greenlet = self.began_at = None
        self.alive = self.healthy = True
        self.transactions = 0
        self.dies_after_commit = False
        self.own_connection = lambda: None  # a step's or a caller's

    @property
    def holds_locks(self):
        """Another process would wait for it, and so the whole simulation would."""
        connection = self.own_connection()
        on_sqlite = connection is not None and connection.dialect.name == "sqlite"
        return self.transactions or (on_sqlite and connection.connection.driver_connection.in_transaction)


class Processes:
    def __init__(self, world):
        self._world = world
        self.suspended = []
        self.current = None

    def spawn(self, process, work):
        def run():
            try:
                work()
            except ProcessDeath:
                pass
            except Exception:
                self._world.violate("engine", f"{process.name} raised\n{traceback.format_exc()}")
            process.alive = False

        process.greenlet, process.began_at = greenlet(run), self._world.now
        self.suspended.append(process)
        self.resume(process)

    def resume(self, process):
        self.current = process
        process.greenlet.switch()
        if process.greenlet.dead:
            self.suspended.remove(process)
        self._world.audit.look()
        self.current = None

    def kill_all(self):
        for process in list(self.suspended):
            process.alive = False
            self.resume(process)

    def give_way(self):
        process = self.current
        if not process.holds_locks:
            process.greenlet.parent.switch()
        if not process.alive:
            raise ProcessDeath

    def point(self, side, *, database=True, switches=1):
        """A moment at which the current process may crash, lose its database, meet its time limit or be overtaken."""
        world, process = self._world, self.current
        if process is None:
            return
        if not process.alive or world.violation:
            raise ProcessDeath
        world.audit.look()
        mix = world.mix
        if not (mix.crashes or mix.outages or mix.switches or process.dies_after_commit):
            return
        roll = 199 - world.dice.below(200)
        if roll < mix.crashes or (process.dies_after_commit and side == "after"):
            self._fault("crash", side)
            process.alive = False
            raise ProcessDeath
        if roll < mix.crashes + mix.outages:
            if process.time_limit and world.dice.chance(40):
                self._fault("time limit", side)
                process.time_limit = False
                raise SoftTimeLimitExceeded
            if database:
                self._fault("outage", side)
                raise DatabaseUnavailable("The simulated database is away")
        elif roll < mix.crashes + mix.outages + 2 * min(mix.switches * switches, 70) and not process.holds_locks:
            world.note("switch", f"{side} {_site()}")
            self.give_way()

    def _fault(self, fault, side):
        self.current.healthy = False
        site = _site()
        self._world.note(f"fault: {fault}", f"{side} {site}")
        self._world.sites[f"{side} {site}"][fault] += 1

    @contextlib.contextmanager
    def locking(self):
        process = self.current or Process("the simulation itself")
        process.transactions += 1
        try:
            yield
        finally:
            process.transactions -= 1


def _site():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.endswith(_PLUMBING):
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].rpartition('.')[2]}.{frame.f_code.co_name}"
