"""Servers of a test's own, on loopback ports that they keep across restarts."""

import getpass
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGQUIT

import redis
from sqlalchemy import make_url

from tests.rig.ports import HOST, free_port, listening
from tests.rig.process import Process
from tests.rig.requirements import require_program
from tests.rig.waiting import PATIENCE


def _unprivileged():
    """Popen options for programs that refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _new_folder(user=-1, group=-1, **_):
    folder = Path(tempfile.mkdtemp(prefix="rig-"))
    os.chown(folder, user, group)
    return folder


def _run(command, **popen):
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **popen)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


class Server(Process):
    """A process with a `url`, a `port`, and a `folder` that lasts until teardown."""

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url, "hostname": HOST, "port": self.port}

    def teardown(self):
        super().teardown()
        shutil.rmtree(self.folder, ignore_errors=True)


class RedisServer(Server):
    """A Redis that forgets everything when it stops: `with RedisServer() as broker: broker.flush()`.

    `options` go to the command line; `RedisServer("--appendonly", "yes")` remembers.
    """

    def __init__(self, *options):
        program = require_program("redis-server")
        self.port, self.folder = free_port(), _new_folder()
        self.url = f"redis://{HOST}:{self.port}/0"
        command = [program, "--bind", HOST, "--port", self.port, "--save", "", *options]
        super().__init__(command, name="redis", cwd=self.folder, ready_log="Ready to accept connections")

    @property
    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=PATIENCE)

    def flush(self):
        """Lose every message."""
        with self.client as client:
            client.flushall()


class PostgresServer(Server):
    """A PostgreSQL with fsync on: `with PostgresServer(max_connections=20) as db: db.kill(); db.start()`."""

    # SIGTERM would wait for every client to leave.
    stop_signal = SIGINT

    def __init__(self, **settings):
        self._initdb = Path(require_program("initdb", "/usr/lib/postgresql/*/bin")).resolve()
        self.port, self.folder = free_port(), _new_folder(**_unprivileged())
        self.url = f"postgresql+psycopg://postgres@{HOST}:{self.port}/postgres"
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on",
            # In the data folder, so that a crash leaves nothing in /dev/shm.
            "dynamic_shared_memory_type": "mmap",
            **settings,
        }
        command = [self._initdb.with_name("postgres"), "-D", self.folder]
        command += [f"--{key}={value}" for key, value in settings.items()]
        ready = "database system is ready to accept connections"
        super().__init__(command, name="postgres", cwd=self.folder, ready_log=ready, **_unprivileged())

    def start(self, wait=True):
        if not (self.folder / "PG_VERSION").exists():
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
            _run([self._initdb, *options, self.folder], cwd=self.folder, **_unprivileged())
        return super().start(wait)

    def teardown(self):
        # Unlike SIGKILL, an immediate shutdown gives the System V memory segment back.
        if self.running:
            self.thaw()
            self.send(SIGQUIT)
            with suppress(AssertionError):
                self.wait()
        super().teardown()


class MySQLServer(Server):
    """A MariaDB, or the MySQL that TEST_MYSQLD names: `with MySQLServer(max_connections=20) as db: db.url`.

    `url` is that of an ordinary user, to whom `read_only` applies, and `admin_url` is root's.
    """

    def __init__(self, **settings):
        program = os.environ.get("TEST_MYSQLD") or require_program("mariadbd")
        self.port, self.folder = free_port(), _new_folder()
        self.url = f"mysql+pymysql://shop@{HOST}:{self.port}/shop"
        self.admin_url = f"mysql+pymysql://root@{HOST}:{self.port}"
        self._data = Path(settings.pop("datadir", self.folder / "data"))
        common = ["--no-defaults", f"--datadir={self._data}", "--innodb-buffer-pool-size=32M"]
        if os.environ.get("TEST_MYSQLD"):
            common += [f"--user={getpass.getuser()}", "--innodb-redo-log-capacity=8M"]
            self._install = [program, *common, "--initialize-insecure"]
            settings = {"mysqlx": "off", "skip_log_bin": None, "performance_schema": "off", **settings}
        else:
            common += [f"--user={getpass.getuser()}", "--innodb-log-file-size=8M"]
            self._install = [require_program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"]
            self._install.append("--skip-test-db")
        script = self.folder / "init.sql"
        script.write_text(
            "CREATE DATABASE IF NOT EXISTS shop;\n"
            f"CREATE USER IF NOT EXISTS shop@'{HOST}';\n"
            f"GRANT ALL ON shop.* TO shop@'{HOST}';\n"
        )
        settings = {"bind_address": HOST, "port": self.port, "socket": self.folder / "socket", **settings}
        command = [program, *common, f"--init-file={script}"]
        command += [f"--{key}" if value is None else f"--{key}={value}" for key, value in settings.items()]
        super().__init__(command, name="mysql", cwd=self.folder, ready_log="ready for connections")

    def start(self, wait=True):
        if not (self._data / "mysql").exists():
            _run(self._install, cwd=self.folder)
        return super().start(wait)


class PgBouncer(Server):
    """PgBouncer in transaction mode before a database: `with PgBouncer(postgres_url) as pool: pool.url`."""

    def __init__(self, database_url, **settings):
        program = require_program("pgbouncer")
        self.port, self.folder = free_port(), _new_folder(**_unprivileged())
        target = make_url(database_url)
        self.url = target.set(host=HOST, port=self.port).render_as_string(hide_password=False)
        login = {
            "host": target.host,
            "port": target.port,
            "user": target.username or getpass.getuser(),
            "password": target.password and "'{}'".format(target.password.replace("'", "''")),
        }
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            # Successive transactions land on different connections, so reliance on session state shows.
            "server_round_robin": 1,
            "max_client_conn": 500,
            **settings,
        }
        route = " ".join(f"{key}={value}" for key, value in login.items() if value)
        lines = ["[databases]", f"{target.database} = {route}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        config = self.folder / "pgbouncer.ini"
        config.write_text("\n".join(lines) + "\n")
        config.chmod(0o644)
        super().__init__(
            [program, config], name="pgbouncer", cwd=self.folder, ready_log="process up", **_unprivileged()
        )


class RabbitMQServer(Server):
    """A RabbitMQ node that keeps durable queues across restarts: `with RabbitMQServer() as broker: ...`.

    `settings` go to rabbitmq.conf: `RabbitMQServer(consumer_timeout=5000)`.
    """

    def __init__(self, **settings):
        # Debian's commands on PATH are wrappers that switch user and write to the machine's own logs.
        program = require_program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        self._ctl = Path(program).with_name("rabbitmqctl")
        epmd, epmd_port, ctl_port = require_program("epmd"), free_port(), free_port()
        self.port, self.folder = free_port(), _new_folder()
        self.url = f"amqp://guest:guest@{HOST}:{self.port}//"
        # Erlang would otherwise leave an epmd daemon behind.
        self._epmd = Process([epmd, "-address", HOST, "-port", epmd_port], ready_when=lambda: listening(epmd_port))
        settings = {"listeners.tcp.1": f"{HOST}:{self.port}", **settings}
        config = self.folder / "rabbitmq.conf"
        config.write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
        env = {
            "HOME": self.folder,
            "ERL_EPMD_PORT": epmd_port,
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"rig{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CTL_DIST_PORT_MIN": ctl_port,
            "RABBITMQ_CTL_DIST_PORT_MAX": ctl_port,
            "RABBITMQ_CONFIG_FILE": config,
            "RABBITMQ_CONF_ENV_FILE": self.folder / "rabbitmq-env.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder,
            "RABBITMQ_LOGS": "-",
            # The default pins Erlang's schedulers to cores, which the other tests need as well.
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
        }
        super().__init__([program], name="rabbitmq", env=env, cwd=self.folder, ready_log="startup complete")

    def start(self, wait=True):
        self._epmd.start()
        return super().start(wait)

    def ctl(self, *arguments):
        """Run rabbitmqctl against this node and return its output: `broker.ctl("list_queues")`."""
        env = {**os.environ, **{key: str(value) for key, value in self.env.items()}}
        return _run([self._ctl, *arguments], env=env, cwd=self.folder)

    def flush(self):
        """Lose every message, queue and exchange, and drop the clients."""
        # One call rather than three commands, each of which would boot an Erlang machine.
        self.ctl(
            "eval",
            # Clients are kept out meanwhile. They would be refused their permissions, on which a Celery worker exits.
            "ok = rabbit_maintenance:suspend_all_client_listeners(),"
            " [{rabbit_maintenance:close_all_client_connections(), timer:sleep(250)} || _ <- [open, opening]],"
            ' V = <<"/">>, U = <<"guest">>, All = <<".*">>, ok = rabbit_vhost:delete(V, U),'
            " ok = rabbit_vhost:add(V, U),"
            " ok = rabbit_auth_backend_internal:set_permissions(U, V, All, All, All, U),"
            " ok = rabbit_maintenance:resume_all_client_listeners().",
        )

    def teardown(self):
        super().teardown()
        self._epmd.teardown()
