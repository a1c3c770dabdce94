"""What every section shares: the sizes, one PostgreSQL, one Redis, and the peers' environment."""

import contextlib
import functools
import itertools
import random
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import psutil
import sqlalchemy as sa

from tests import rig

_VENV = rig.ROOT / ".venv-bench"
REQUIREMENTS = rig.ROOT / "benchmarks/peers/requirements.txt"
_POSTGRES = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
    "max_connections": 200,
    "shared_preload_libraries": "pg_stat_statements",
}


@dataclass(frozen=True)
class Sizes:
    rounds: int = 3
    batch: int = 200  # flows started at once
    seconds: float = 3  # batches follow each other for at least this long
    lone: int = 100  # flows, or signals, timed one at a time in each round
    io_slots: int = 32
    ended: int = 1_000_000  # with a tenth as many waiting
    sweeping: float = 12  # seconds; long enough for the work that a sweeper does every tenth time
    loop: int = 20_000
    window: int = 200  # steps of a loop that are timed together
    soak: int = 100_000
    idle: float = 60  # seconds; a worker tidies up once a minute
    tasks: int = 1000
    fan_outs: tuple[int, ...] = (1000, 10_000)
    backlog: int = 10_000


QUICK = Sizes(1, 10, 0, 5, 4, ended=5000, sweeping=2, loop=200, window=20, soak=1000, idle=3, tasks=100)
QUICK = replace(QUICK, fan_outs=(50,), backlog=100)


class Lab:
    def __init__(self, sizes, contenders, postgres, redis):
        self.sizes, self.contenders, self.postgres, self.redis = sizes, contenders, postgres, redis
        self._numbers, self._random = itertools.count(), random.Random(0)

    @contextlib.contextmanager
    def database(self):
        name = f"bench{next(self._numbers)}"
        sql(self.postgres.url, f"CREATE DATABASE {name}")
        try:
            yield sa.make_url(self.postgres.url).set(database=name).render_as_string()
        finally:
            sql(self.postgres.url, f"DROP DATABASE {name} WITH (FORCE)")

    def broker(self):
        """The URL of an empty Redis database."""
        return f"{self.redis.url.removesuffix('/0')}/{next(self._numbers)}"

    def in_turn(self, things, times=1):
        """Each thing once a round, and another one first in the next, so that drift falls on all alike."""
        things = list(things)
        for number in range(self.sizes.rounds * times):
            first = number % max(len(things), 1)
            yield from things[first:] + things[:first]

    def postgres_seconds(self):
        """Its CPU time so far. A backend that has ended counts in its parent."""

        def cpu():
            server = psutil.Process(self.postgres.pid)
            return sum(sum(process.cpu_times()[:4]) for process in (server, *server.children()))

        return rig.eventually(cpu, ignoring=psutil.NoSuchProcess)

    def pause(self):
        """Before a lone flow, which would otherwise always arrive at the same point between a peer's polls."""
        time.sleep(self._random.uniform(0.005, 0.055))


@contextlib.contextmanager
def open_lab(sizes, contenders):
    with rig.PostgresServer(**_POSTGRES) as postgres, rig.RedisServer("--databases", "10000") as redis:
        sql(postgres.url, "CREATE EXTENSION pg_stat_statements")
        yield Lab(sizes, contenders, postgres, redis)


def sql(url, statement, **values):
    """Run one statement on a connection of its own, and return its first row if it has rows."""
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        result = connection.execute(sa.text(statement), values)
        return result.first() if result.returns_rows else None


@functools.cache
def peers_python():
    """The interpreter of .venv-bench, which is made on first use."""
    python, installed, wanted = _VENV / "bin/python", _VENV / "installed.txt", REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers in {_VENV.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", _VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", REQUIREMENTS], check=True)
        installed.write_text(wanted)
    return python
