"""Runs the tests of `django_project` under pytest-django, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).with_name("django_project")


def python(*arguments, **env):
    options = {"cwd": PROJECT, "env": {**os.environ, **env}, "text": True, "capture_output": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_django_project_on_each_database(database_url):
    output = python("-m", "pytest", "-q", "--tb=short", STORE_DATABASE=database_url, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert " passed" in output


def test_the_core_works_without_django():
    code = """if True:
        import sys
        sys.modules["django"] = sys.modules["asgiref"] = None
        from orchestrator import Orchestrator
        from orchestrator.testing import Harness
        with Harness(flows := Orchestrator()):
            print(flows.runs())
    """
    assert python("-c", code).strip() == "[]"
