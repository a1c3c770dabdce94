"""The manual's examples pass `mypy --strict` and pyright, and wrong code does not. Each checker runs once."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig import ROOT
from tests.rig.requirements import require
from tests.test_docs import BLOCK, PAGES, text_of

USES = Path(__file__).with_name("uses.py")
SOURCES = [str(ROOT / folder) for folder in (".", "stores", "tasks")]
CELERY_TYPES = Path(sys.prefix) / "celery-types"
# What a page takes from the reader's application without showing it.
GIVEN = {"docs_reference_pipelines_md.py": "from orchestrator import Orchestrator; flows = Orchestrator()"}
WRONG = re.compile(r"# wrong(?:: (\w+))?$")


def modules_of(page):
    """The page's Python by file name, each line under the number that it has on the page."""
    text, modules = text_of(page), {}
    name = re.sub(r"\W", "_", str(page.relative_to(ROOT))) + ".py"
    for block in BLOCK.finditer(text):
        if block[2] == "python" and not block[1]:
            if page.name == "quickstart.md":  # each of its blocks is a file, named in its first line
                name = block[3].split()[1]
            code = modules.get(name, GIVEN.get(name, ""))
            modules[name] = code + "\n" * (text.count("\n", 0, block.start(3)) - code.count("\n")) + block[3]
    return modules


def write_examples(folder):
    # The checker's page shows wrong code on purpose.
    for page in (page for page in PAGES if page.name != "check.md"):
        for name, code in modules_of(page).items():
            (folder / name).write_text(code, encoding="utf-8")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("onboarding", "pipelines"))
    shutil.copy(USES, folder)


def output_of(folder, *command, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stdout, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    # As in an installed package, errors inside the library are not the reader's.
    options = ["--strict", "--follow-imports=silent", "--output=json", "--config-file=", "--explicit-package-bases"]
    output = output_of(
        folder, "mypy", *options, ".", MYPYPATH=os.pathsep.join([str(folder), *SOURCES]), PYTHONPATH=str(CELERY_TYPES)
    )
    found = [json.loads(line) for line in output.splitlines()]
    return [(each["file"], each["line"], each["message"]) for each in found if each["severity"] == "error"]


def pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [*SOURCES, str(CELERY_TYPES)]}))
    # With --outputjson, the package runs the pyright that it bundles and does not ask whether there is a newer one.
    found = json.loads(output_of(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in found["generalDiagnostics"]
    ]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_the_examples_pass_and_only_the_wrong_lines_are_reported(checker, tmp_path):
    require(CELERY_TYPES.exists(), "celery-types is missing. `make test` installs it.")
    write_examples(tmp_path)
    errors = checker(tmp_path)
    lines = enumerate(text_of(USES).splitlines(), 1)
    wrong = {number: marked[1] or "" for number, line in lines if (marked := WRONG.search(line))}

    unexpected = [f"{file}:{line}: {text}" for file, line, text in errors if file != USES.name or line not in wrong]
    assert not unexpected, "\n".join(unexpected)
    for number, word in wrong.items():
        assert any((file, line) == (USES.name, number) and word in text for file, line, text in errors), number
