"""The code of 0.1.0, from the git history."""

import os
import subprocess

import pytest

from tests import rig

COMMIT = "94e92d7"


def unpack(folder):
    """Put its three packages in the folder, or skip the test if the history lacks them."""
    command = [rig.require_program("git"), "archive", COMMIT, "orchestrator", "stores", "tasks"]
    archive = subprocess.run(command, cwd=rig.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This copy of the repository lacks commit {COMMIT}, which is 0.1.0")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python_path(folder):
    """For a process that runs in the folder, and imports the library from there and the tests from here."""
    return os.pathsep.join(map(str, [folder, folder / "stores", folder / "tasks", rig.ROOT]))
