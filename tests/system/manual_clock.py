"""The real sweeper and lease on the harness's clock, with stand-ins for Celery's worker and the broker.

Counts of messages and queries are then the same on every machine, however busy it is.
"""

from collections import Counter, deque
from types import SimpleNamespace

from orchestrator.maintenance import lease, resending, sweeper
from orchestrator_tasks.messages import Probe


class Broker:
    """One queue. `sent` counts the step messages that each run has been given."""

    def __init__(self):
        self.queue, self.sent, self.probes = deque(), Counter(), 0

    def send(self, messages):
        for message in messages:
            if isinstance(message, Probe):
                self.probes += 1
            else:
                self.sent[message.run_id] += 1
        self.queue.extend(messages)
        return len(messages)

    send_promptly = send


class Worker:
    """Receives up to `per_second` messages a second while it has a free slot, and holds each for `step_seconds`."""

    connected = has_connected = True

    def __init__(self, name, site, slots, step_seconds, per_second):
        self.name, self.probes = name, deque()
        self._site, self._slots, self._step_seconds, self._per_second = site, slots, step_seconds, per_second
        self._held, self._accepted = {}, 0
        self.lease = lease.Lease(site.engine, self)
        self.sweeper = sweeper.Sweeper(site.engine, self, self.lease)

    def work(self):
        self._finish_steps()
        queue = self._site.broker.queue
        for _ in range(self._per_second):
            if not queue or self.free_slots() <= 0:
                break
            message = queue.popleft()
            if isinstance(message, Probe):
                self.probes.append(message)
            else:
                self._accept(message)
        self._finish_steps()

    def _accept(self, message):
        self._accepted += 1
        self._held[f"{self.name}/{self._accepted}"] = (message, self._site.second + self._step_seconds)

    def _finish_steps(self):
        for task_id, (message, ends) in list(self._held.items()):
            if ends <= self._site.second:
                self._site.harness.deliver(message)
                del self._held[task_id]

    # What the sweeper and the lease ask of a worker.

    def take(self, message):
        self._site.broker.sent[message.run_id] += 1
        self._accept(message)

    def queues(self):
        return ["celery"]

    def free_slots(self):
        return self._slots - len(self._held)

    def capacity(self):
        return 5 * self._slots

    def accepted(self):
        return self._accepted

    def steps(self):
        return {task_id: message.run_id for task_id, (message, _) in self._held.items()}

    def task_ids(self):
        return list(self._held)

    def killed(self):
        return set()

    def kill_grace(self):
        return 0.0


class ManualSite:
    def __init__(self, harness, monkeypatch):
        self.harness, self.flows, self.engine = harness, harness.flows, harness.flows.engine
        self.broker, self.workers, self.second = Broker(), [], 0
        for module in (lease, resending, sweeper):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.second))
        monkeypatch.setattr(self.engine.environment, "sender", self.broker)
        monkeypatch.setattr(self.engine.environment, "throttle", lambda interval: interval)
        monkeypatch.setattr(self.engine.integration, "database", lambda **_: self.engine.database)  # for the leases

    def start_worker(self, slots=2, step_seconds=0, per_second=1000):
        self.workers.append(Worker(f"worker{len(self.workers)}", self, slots, step_seconds, per_second))

    def run_for(self, seconds):
        """Let each worker renew, work and sweep at the intervals of the settings, which must be whole seconds."""
        settings = self.engine.settings
        for _ in range(seconds):
            for worker in self.workers:
                if self.second % settings.heartbeat == 0:
                    worker.lease.renew()
                worker.work()
                if self.second % settings.sweep_interval == 0:
                    worker.sweeper.sweep()
            self.second += 1
            self.harness.jump(1)
