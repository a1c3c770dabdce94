"""Migration 0001 is frozen."""

import os
import subprocess
import sys

import pytest

from tests.compatibility.recording import frozen_ddl, statements


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql", "mysql"])
def test_the_migrations_begin_with_the_statements_of_0_1_0(dialect, tmp_path):
    env = {**os.environ, "ORCHESTRATOR_DATABASE": f"{dialect}:///shop"}
    command = [sys.executable, "-m", "orchestrator.cli", "migrate", "--sql"]
    printed = subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout
    frozen = frozen_ddl(dialect)
    assert sorted(statements(printed)[: len(frozen)]) == sorted(frozen)  # the indexes come in any order
