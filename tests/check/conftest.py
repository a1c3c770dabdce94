import re
import textwrap

import pytest
from click.testing import CliRunner

from orchestrator.check.command import check

HEADER = """\
from celery import Celery
from orchestrator import Event, Flow, Limit, Orchestrator, Signal, StepContext, on, step
app = Celery()
flows = Orchestrator(app, "sqlite://")
"""


class Project:
    """A folder of source files, in which a comment such as `# ORC001` marks a line that must be reported."""

    def __init__(self, root):
        self.root = root
        self.marked = set()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        self.marked = {mark for mark in self.marked if mark[0] != name}
        for number, line in enumerate(path.read_text(encoding="utf-8").split("\n"), 1):
            if marks := re.search(r"#((?: ORC\d+)+)$", line):
                self.marked |= {(name, number, rule) for rule in marks[1].split()}
        return path

    def flow(self, text, name="flows.py"):
        return self.write(name, HEADER + textwrap.dedent(text))

    def configure(self, text):
        self.write("pyproject.toml", "[tool.orchestrator.check]\n" + textwrap.dedent(text))

    def run(self, *arguments):
        return CliRunner().invoke(check, arguments, catch_exceptions=False)

    def found(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code in (0, 1), result.output
        lines = [re.fullmatch(r"(.+?):(\d+):\d+: (ORC\d+) .+", line) for line in result.stdout.splitlines()]
        return sorted((line[1], int(line[2]), line[3]) for line in lines)

    def expect_marked(self, *arguments):
        assert self.found(*arguments) == sorted(self.marked), self.run(*arguments).output


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path.resolve())
    made.configure("")
    return made
