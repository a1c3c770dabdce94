"""Runs the tests of `django_project` under pytest-django, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).with_name("django_project")


def python(*arguments, cwd=PROJECT, **env):
    options = {"cwd": cwd, "env": {**os.environ, **env}, "text": True, "capture_output": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("folder", [PROJECT, PROJECT / "with_admin"], ids=["plain", "admin"])
def test_a_django_project_on_each_database(database_url, folder):
    env = {"STORE_DATABASE": database_url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = python("-m", "pytest", "-q", "--tb=short", cwd=folder, **env)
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


def test_a_project_without_the_admin_imports_none_of_it():
    code = """if True:
        import sys, store, django
        django.setup()
        print([name for name in ("django.contrib.admin", "django.contrib.auth", "fastapi") if name in sys.modules])
    """
    assert python("-c", code, STORE_DATABASE="sqlite:///unused.db").strip() == "[]"
