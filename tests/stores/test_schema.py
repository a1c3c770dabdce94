"""The migration, and the schema on each dialect."""

import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.dialects.oracle.base import RESERVED_WORDS

from orchestrator_stores.db import migrate
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.schema import metadata, runs
from orchestrator_stores.errors import SchemaError
from tests.stores import oracle


def differences(url):
    with Database(url, create=False).connect() as connection:
        options = {"version_table": migrate.VERSION_TABLE}
        found = compare_metadata(MigrationContext.configure(connection, opts=options), metadata)
        # Older Alembic misses an IDENTITY on databases that spell it in another way.
        spelled_otherwise = connection.dialect.name in ("sqlite", "mysql", "mariadb")
        return [each for each in found if not (spelled_otherwise and "Identity()" in repr(each))]


def test_the_migration_makes_the_declared_schema(database_url):
    for _ in range(2):
        Database(database_url).migrate()
    assert differences(database_url) == []


def test_several_processes_may_migrate_at_once(database_url):
    script = (
        "import sys, alembic.command; from orchestrator_stores.db.database import Database;"
        "print(flush=True); input(); Database(sys.argv[1]).migrate()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, database_url], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [process.communicate()[1].decode() for process in processes] == [""] * 3
    assert differences(database_url) == []


def test_the_printed_ddl_makes_the_same_schema(postgres_url):
    database = Database(postgres_url)
    with database.checkout() as connection:
        connection.exec_driver_sql(migrate.ddl(database.url))
    assert differences(postgres_url) == []


def test_an_older_schema_is_named_in_one_line(postgres_url):
    database = Database(postgres_url)
    database.migrate()
    with database.connect() as connection:
        connection.exec_driver_sql(f"UPDATE {migrate.VERSION_TABLE} SET version_num = '0000'")
    with pytest.raises(SchemaError, match=r"^[^\n]*has schema 0000.*orchestrator migrate`.*\.$"):
        Database(postgres_url).check_schema()


def test_the_applications_own_alembic_history_is_left_alone(sqlite_url):
    Database(sqlite_url).migrate()
    assert {name.split("_")[0] for name in sa.inspect(sa.create_engine(sqlite_url)).get_table_names()} == {
        "orchestrator"
    }


def test_the_schema_compiles_for_oracle():
    ddl = migrate.ddl(sa.make_url("oracle+oracledb://"))
    assert ddl.count("CREATE TABLE") == len(metadata.tables) + 1
    assert "state CLOB" in ddl
    names = {column.name.upper() for table in metadata.tables.values() for column in table.c}
    assert not names & RESERVED_WORDS


@pytest.mark.parametrize(
    "statement",
    [
        sa.select(runs.c.id).limit(1).with_for_update(),
        sa.select(runs.c.id).where(runs.c.reason == "x"),
        sa.select(runs.c.reason).distinct(),
        sa.dialects.postgresql.insert(runs).on_conflict_do_nothing(),
    ],
)
def test_the_oracle_check_notices_what_oracle_refuses(statement):
    assert list(oracle.problems(statement))
