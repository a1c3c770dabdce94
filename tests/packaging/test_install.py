"""The package as users get it: outside the checkout, with only the dependencies of the base install."""

import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.packaging import image
from tests.packaging.environments import lend, new_environment
from tests.rig import ROOT, require_program

PIP = (sys.executable, "-m", "pip", "--isolated", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-compile")
PACKAGES = {"orchestrator": ".", "orchestrator_stores": "stores", "orchestrator_tasks": "tasks"}

TASKS = """
from orchestrator import Flow, Orchestrator, step
import stores

flows = Orchestrator()

@flows.app.task
def double(n):
    return n * 2

@flows.register
class Doubling(Flow):
    n: int

    @step
    def fan_out(self, ctx):
        return ctx.spawn([double.s(self.n)])

    @step
    def join(self, ctx):
        import orchestrator
        return ctx.finish([ctx.results[0], stores.NAME, orchestrator.__file__])
"""


def lend_dependencies(site):
    (installed,) = metadata.distributions(path=[str(site)])
    lend(site, installed.requires)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return image.lay_out(tmp_path_factory.mktemp("image")) / "src"


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=source, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    site = new_environment(folder)
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", *OFFLINE, wheel], check=True)
    lend_dependencies(site)
    return folder


@pytest.fixture
def application(tmp_path):
    folder = tmp_path / "application"
    folder.mkdir()
    (folder / "tasks.py").write_text(TASKS)
    (folder / "stores.py").write_text("NAME = 'ours'")
    return folder


def test_the_wheel_holds_every_file_of_the_three_packages_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (
        (path, source / root) for package, root in PACKAGES.items() for path in (source / root / package).rglob("*")
    )
    assert names == {path.relative_to(root).as_posix() for path, root in files if path.is_file()}
    assert {f"{package}/py.typed" for package in PACKAGES} <= names
    assert "orchestrator_stores/migrations/versions/0001_initial.py" in names
    assert {".html", ".css"} <= {Path(name).suffix for name in names if name.startswith("orchestrator/web/console/")}


def test_a_flow_runs_beside_an_applications_own_tasks_module(call, installed, application):
    *result, place = json.loads(call(installed / "bin/orchestrator", "run", "tasks.py", "n=21", cwd=application))
    assert result == [42, "ours"] and Path(place).is_relative_to(installed)


def test_celery_finds_the_commands(call, installed, application):
    call(installed / "bin/python", "-m", "celery", "flows", "migrate", cwd=application)
    assert (application / "orchestrator.db").exists()


def test_a_missing_extra_is_named(installed, application):
    done = subprocess.run([installed / "bin/orchestrator", "serve"], cwd=application, capture_output=True, text=True)
    assert done.returncode == 3 and "`server` extra" in done.stderr and done.stderr.count("\n") == 1


def test_the_demo_needs_only_the_base_install_and_leaves_nothing(call, installed, tmp_path):
    shutil.copy(ROOT / "celeryconfig.py", tmp_path)
    text = call(
        installed / "bin/python", "-B", ROOT / "examples/checkout.py", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}
    )
    steps = [line.split()[1:5] for line in text.splitlines() if " try " in line]
    assert [f"{step} {outcome}" for step, _, _, outcome in steps] == [
        "reserve_stock done",
        "charge error",
        "charge done",
        "pack done",
        "ship finished",
    ]
    assert "'tracking': 'parcel-1042'" in text
    assert [path.name for path in tmp_path.iterdir()] == ["celeryconfig.py"]


def test_it_installs_from_a_git_url(call, source, wheel, application, tmp_path):
    git, repository = require_program("git"), shutil.copytree(source, tmp_path / "repository")
    for name in (".gitignore", "celeryconfig.py"):
        shutil.copy(ROOT / name, repository)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "All"]):
        call(git, *settings, *command, cwd=repository)
    site = new_environment(tmp_path / "env")
    call(*PIP, "install", *OFFLINE, "--no-build-isolation", "--target", site, f"git+{repository.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if not (site / name).exists()] == []
    assert not (site / "celeryconfig.py").exists()
    lend_dependencies(site)
    text = call(tmp_path / "env/bin/python", "-m", "orchestrator.cli", "run", "tasks.py", "n=4", cwd=application)
    assert json.loads(text) == [8, "ours", str(site / "orchestrator/__init__.py")]
