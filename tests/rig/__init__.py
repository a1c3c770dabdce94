"""Real databases, brokers and workers for tests and scripts. All are context managers, and clean up.

    def test_survives_a_kill(make_setup, redis_server, postgres_url):
        setup = make_setup("tests.shop.app", redis_server, postgres_url)  # a CeleryTestSetup
        worker = setup.start_worker(pool="prefork", concurrency=2, queues=["celery"], args=[], env={})
        setup.app.send_task("ship")
        worker.wait_for_log("shipping")
        worker.restart(force=True)
        eventually(lambda: count_rows(), until=lambda rows: rows == 1)

    with redis_broker() as broker, postgres_database() as url, Setup("shop.app", broker, url) as setup:
        first, second = setup.start_workers(2)

Databases  Fixtures `postgres_url`, `mysql_url`, `sqlite_url`, and `database_url` for each in turn; in
           scripts `postgres_database()` and its kin. Each is empty, with a URL of its own. TEST_POSTGRES_URL
           and TEST_MYSQL_URL name the servers; TEST_ORACLE_URL adds Oracle.
Servers    Fixtures `redis_server`, `postgres_server`, `rabbitmq_server` (one node a session, flushed between
           tests), `pgbouncer_url`, `silent_port`; classes `RedisServer`, `PostgresServer`, `RabbitMQServer`,
           `MySQLServer`, `PgBouncer`. They have `url`, `port`, `start`, `stop`, `kill` (a crash), `restart`, `freeze`
           and `thaw`; brokers also `flush`. TEST_DOCKER=1 puts `redis_server` in pytest-celery's container.
Networks   `Proxy(server.url)` has a `url` of its own, and `silence` (a stuck proxy), `cut` and `redirect`.
           `tests.rig.outages` makes a database read-only or full.
Workers    Get CELERY_BROKER_URL and ORCHESTRATOR_DATABASE (`setup.env`). They have `ready`, `logs`,
           `wait_for_log`, `kill`, `children`, `kill_child`, `freeze`, `thaw`, `stop` (warm), `wait`,
           `start` and `restart`. A failing test shows what they logged.
Commands   `Process([...], env=setup.env, ready_when=lambda: listening(port))`, with `port = free_port()`.
Missing    `require(present, reason)` and `require_program(name)` skip the test, or fail it when CI=true.

An app module that imports `tests.rig` slows each worker's boot by a second.
Leave pytest-celery's `celery_setup` and `celery_worker` fixtures alone: they always need Docker.
"""

from tests.rig.containers import redis_broker
from tests.rig.databases import DATABASES, mysql_database, postgres_database, sqlite_database
from tests.rig.ports import free_port, listening, silent_listener
from tests.rig.process import ROOT, Process
from tests.rig.proxy import Proxy
from tests.rig.requirements import require, require_program
from tests.rig.servers import MySQLServer, PgBouncer, PostgresServer, RabbitMQServer, RedisServer
from tests.rig.waiting import eventually
from tests.rig.workers import Setup, Worker

__all__ = [
    "DATABASES",
    "ROOT",
    "MySQLServer",
    "PgBouncer",
    "PostgresServer",
    "Process",
    "Proxy",
    "RabbitMQServer",
    "RedisServer",
    "Setup",
    "Worker",
    "eventually",
    "free_port",
    "listening",
    "mysql_database",
    "postgres_database",
    "redis_broker",
    "require",
    "require_program",
    "silent_listener",
    "sqlite_database",
]
