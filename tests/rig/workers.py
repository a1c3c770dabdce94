"""Real Celery workers behind pytest-celery's setup and node API."""

import os
import sys
from signal import SIGKILL

import celery
import psutil
from pytest_celery import (
    CeleryBrokerCluster,
    CeleryTestBroker,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from tests.rig.process import ROOT, Process
from tests.rig.waiting import PATIENCE, eventually


def _client(broker_url):
    app = celery.Celery("rig", broker=broker_url, set_as_current=False)
    # CELERY_BROKER_URL in this process's environment would override `broker`, but not these.
    app.conf.update(broker_read_url=broker_url, broker_write_url=broker_url)
    return app


class Worker(CeleryTestWorker):
    """`celery -A <module> worker` as a local process: `with Worker("shop.app", env={...}) as worker: ...`.

    Without `queues` it consumes those that the app declares. `Setup.start_worker` fills in the URLs.
    With `alone=False` it looks for other workers at its start, as by default, which takes a second.
    """

    def __init__(
        self,
        module,
        *,
        pool="prefork",
        concurrency=2,
        queues=(),
        name="worker",
        log_level="INFO",
        args=(),
        alone=True,
        env=None,
        cwd=ROOT,
        app=None,
    ):
        self._hostname = name if "@" in name else f"{name}@localhost"
        self._queues = queues if isinstance(queues, str) else ",".join(queues)
        self._log_level = log_level
        command = [sys.executable, "-m", "celery", "-A", module, "worker", "--hostname", self._hostname]
        command += ["--pool", pool, "--concurrency", concurrency, "--loglevel", log_level]
        command += ["--without-mingle", "--without-gossip"] if alone else []
        command += args
        if self._queues:
            command += ["--queues", self._queues]
        # Celery logs "ready." at INFO only, so a quieter worker is asked instead.
        ready = {"ready_log": f"{self._hostname} ready."}
        if log_level.upper() not in {"DEBUG", "INFO"}:
            ready = {"ready_when": self._answers_ping}
        # pytest-django exports its settings module, which would make Celery load Django in any app.
        env = {"C_FORCE_ROOT": "1", "DJANGO_SETTINGS_MODULE": None, **(env or {})}
        super().__init__(Process(command, name=self._hostname, env=env, cwd=cwd, **ready), app)

    def _answers_ping(self):
        with _client(self.container.env["CELERY_BROKER_URL"]) as app:
            return app.control.ping([self._hostname], timeout=0.2)

    def __enter__(self):
        self.container.__enter__()
        return self

    def __exit__(self, *failure):
        self.container.__exit__(*failure)

    @property
    def version(self):
        return celery.__version__

    @property
    def log_level(self):
        return self._log_level

    @property
    def worker_name(self):
        return self._hostname.partition("@")[0]

    @property
    def worker_queue(self):
        return self._queues or "celery"

    def hostname(self):
        return self._hostname

    @property
    def pid(self):
        return self.container.pid

    @property
    def running(self):
        return self.container.running

    def wait_for_log(self, log, message="", timeout=PATIENCE, *, count=1):
        __tracebackhide__ = True
        self.container.wait_for_log(log, timeout, count=count)

    def assert_log_does_not_exist(self, log, message="", timeout=1):
        try:
            self.wait_for_log(log, timeout=timeout)
        except AssertionError:
            return
        raise AssertionError(message or f"{self.name()} logged {log!r}")

    def children(self):
        """The process ids of the prefork pool."""
        return [child.pid for child in self.container.descendants()]

    def kill_child(self, pid=None):
        """SIGKILL one child of the pool (the first, by default) and return its id."""
        children = self.children()
        assert children, f"{self.name()} has no child processes"
        pid = pid or children[0]
        assert pid in children, f"{pid} is not a child of {self.name()}: {children}"
        psutil.Process(pid).send_signal(SIGKILL)
        eventually(lambda: pid not in self.children(), message=f"child {pid} to die")
        return pid

    def freeze(self):
        """SIGSTOP the worker and its children."""
        self.container.freeze()

    def thaw(self):
        self.container.thaw()

    def start(self, wait=True):
        self.container.start(wait)
        return self

    def stop(self, timeout=PATIENCE):
        """Shut down warmly and return the exit code. `kill("SIGTERM")` asks without waiting."""
        return self.container.stop(timeout)

    def wait(self, timeout=PATIENCE):
        """Wait for the worker to exit, and return its exit code."""
        return self.container.wait(timeout)

    def restart(self, reload_container=True, force=False):
        """Shut down warmly (SIGKILL with `force`), and start again under the same name."""
        # The inherited method would also make `app` the current app of every later test.
        if force:
            self.kill()
        self.container.restart()


class Setup(CeleryTestSetup):
    """The workers of the app in `module`, on a broker and a database that the caller owns.

    `app` sends by task name unless you pass your own. Example::

        with redis_broker() as broker, Setup("shop.app", broker, postgres_url) as setup:
            worker = setup.start_worker(pool="threads")
            setup.app.send_task("shop.ship", [7])
    """

    def __init__(self, module, broker, database_url=None, *, env=None, cwd=ROOT, app=None):
        self.module, self.cwd, self.database_url = module, cwd, database_url
        self.env = {
            "CELERY_BROKER_URL": broker.url,
            "ORCHESTRATOR_DATABASE": database_url,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            **(env or {}),
        }
        self.workers = []
        self._owns_app = app is None
        app = app or _client(broker.url)
        super().__init__(None, CeleryBrokerCluster(CeleryTestBroker(broker, app)), None, app)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for worker in self.workers:
            worker.__exit__(*failure)
        self.teardown()

    def start_worker(self, *, module=None, env=None, wait=True, **options):
        """Start one more worker, with the options of `Worker`, and by default wait until it is ready."""
        options = {"name": f"worker{len(self.workers) + 1}", "cwd": self.cwd, **options}
        worker = Worker(module or self.module, env={**self.env, **(env or {})}, app=self.app, **options)
        self.workers.append(worker)
        self._worker_cluster = CeleryWorkerCluster(*self.workers)
        return worker.start(wait)

    def start_workers(self, count, **options):
        """Boot `count` workers side by side, and return them once all are ready."""
        workers = [self.start_worker(wait=False, **options) for _ in range(count)]
        for worker in workers:
            worker.container.wait_until_ready()
        return workers

    def teardown(self):
        for worker in self.workers:
            worker.teardown()
        if self._owns_app:
            self.app.close()
