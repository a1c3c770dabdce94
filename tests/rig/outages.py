"""Makes a database refuse writes for the length of a `with` block."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from tests.rig.requirements import require
from tests.rig.waiting import eventually

_POSTGRES_FULL = """
    CREATE OR REPLACE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF EXISTS (SELECT FROM full_tables WHERE name = TG_TABLE_NAME) THEN
            RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
        END IF;
        RETURN NEW;
    END $$
"""
_MYSQL_FULL = """
    CREATE TRIGGER no_space_{table} BEFORE INSERT ON {table} FOR EACH ROW
    IF EXISTS (SELECT 1 FROM full_tables WHERE name = '{table}') THEN
        SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114, MESSAGE_TEXT = 'The table is full';
    END IF
"""


def execute(url, *statements):
    """Run statements that each commit by themselves, and return the rows of the last."""
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        for statement in statements:
            result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


@contextmanager
def failover(server, proxy):
    """Cut every connection. Those opened inside the block are read-only, and on PostgreSQL they stay so."""
    if server.name == "mysql":
        execute(server.admin_url, "SET GLOBAL read_only = ON")
    else:
        _set_postgres_read_only(server.url, "on")
    proxy.cut()
    try:
        yield
    finally:
        if server.name == "mysql":
            execute(server.admin_url, "SET GLOBAL read_only = OFF")
        else:
            _set_postgres_read_only(server.url, "off")


def _set_postgres_read_only(url, value):
    setting = "default_transaction_read_only"
    execute(url, f"SET {setting} = off", f"ALTER DATABASE {sa.make_url(url).database} SET {setting} = {value}")


def allow_filling(url, *tables):
    """Prepare tables for `full`. This needs them to itself, so it comes before any work."""
    # In InnoDB, a trigger's read would lock the table until its step ends.
    engine = "ENGINE = MEMORY" if url.startswith("mysql") else ""
    execute(url, f"CREATE TABLE full_tables (name varchar(64)) {engine}")
    for table in tables:
        if url.startswith("mysql"):
            execute(url, _MYSQL_FULL.format(table=table))
        else:
            trigger = f"CREATE TRIGGER no_space BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION no_space()"
            execute(url, _POSTGRES_FULL, trigger)


@contextmanager
def full(url, *tables):
    """Inserts into these tables get the server's error for a full disk. Updates still find room, as they often do."""
    execute(url, *(f"INSERT INTO full_tables VALUES ('{table}')" for table in tables))
    try:
        yield
    finally:
        execute(url, "DELETE FROM full_tables")


@contextmanager
def small_disk(megabytes):
    """Yield a folder that is a file system of its own. It needs the right to mount one."""
    with tempfile.TemporaryDirectory(prefix="rig-") as folder:
        mount = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "rig", folder], capture_output=True)
        require(mount.returncode == 0, f"Cannot mount a tmpfs: {mount.stderr.decode().strip()}")
        try:
            yield Path(folder)
        finally:
            eventually(lambda: subprocess.run(["umount", "--lazy", folder]).returncode == 0)


@contextmanager
def filled(folder):
    """Take all the space that is left on a `small_disk`."""
    path = folder / "filler"
    with path.open("wb", buffering=0) as filler, suppress(OSError):
        while filler.write(os.urandom(4096) * 64):
            pass
    try:
        yield
    finally:
        path.unlink()
