"""The manual's examples run with what their page says to install, its excerpts match, and its links lead somewhere."""

import ast
import functools
import inspect
import re
import shlex
import subprocess
import sys
import typing

import pytest

import orchestrator
from orchestrator import Orchestrator, StepContext
from orchestrator.authoring.steps import HOOKS, StepOptions
from orchestrator.settings import Settings
from orchestrator.testing import Harness
from tests.packaging.environments import lend, new_environment
from tests.rig import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("skills/*/SKILL.md")])
BLOCK = re.compile(r"(?:<!-- from: (\S+) -->\n+)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TESTED_BY = re.compile(r"<!-- tested by: (\S+) -->")
INSTALL = re.compile(r"pip install ([^`\n#]+)")
# Modules that stand for the reader's own code.
READERS_OWN = {"checkout", "shop"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def code_of(page, language="python"):
    return "\n\n".join(code for source, kind, code in BLOCK.findall(text_of(page)) if kind == language and not source)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run(folder, *arguments, python=sys.executable):
    done = subprocess.run([python, *arguments], cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


def requirements_of(page):
    """The base install, and what the page's `pip install` commands add to it."""
    named = [word for command in INSTALL.findall(text_of(page)) for word in shlex.split(command)]
    return frozenset(re.sub(r"^\.", "celery-orchestrator", word) for word in [".", *named])


@pytest.fixture(scope="module")
def python_for(tmp_path_factory):
    """The Python of a reader who has installed what a page names, and nothing else."""

    @functools.cache
    def make(requirements):
        folder = tmp_path_factory.mktemp("reader")
        lend(new_environment(folder), requirements)
        return folder / "bin/python"

    return lambda page: make(requirements_of(page))


@each([page for page in PAGES if code_of(page) and not TESTED_BY.search(text_of(page))])
def test_the_examples_run(page, python_for, tmp_path):
    """If a module is missing here, name its package or extra in a `pip install` on the page."""
    code = code_of(page)
    (tmp_path / "shop.py").write_text(code, encoding="utf-8")
    run(tmp_path, *(["-m", "pytest"] if "\ndef test_" in code else []), "shop.py", python=python_for(page))


def imports_of(page):
    """The top-level packages that the page's code, and the examples that it quotes, import."""
    quoted = {source for source, _, _ in BLOCK.findall(text_of(page)) if re.fullmatch(r"examples/.*\.py", source)}
    found = set()
    for code in [code_of(page), *(text_of(ROOT / source) for source in quoted)]:
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module)
    examples = {path.stem for path in ROOT.glob("examples/**/*")}
    return {name.split(".")[0] for name in found} - READERS_OWN - examples - {"examples"}


# The checker's page shows code that is parsed and never run.
@each([page for page in PAGES if page.name != "check.md" and imports_of(page)])
def test_a_page_names_the_packages_that_its_code_imports(page, python_for):
    site = next(python_for(page).parents[1].glob("lib/*/site-packages"))
    installed = {path.name.split(".")[0] for path in site.iterdir()} | {"orchestrator", *sys.stdlib_module_names}
    assert imports_of(page) - installed == set()


@each([page for page in PAGES if page.name == "SKILL.md"])
def test_a_skill_is_well_formed_and_passes_the_checker(page, tmp_path):
    assert re.match(rf"---\nname: {page.parent.name}\ndescription: [^\n]{{50,1024}}\n---\n", text_of(page))
    (tmp_path / "shop.py").write_text(code_of(page), encoding="utf-8")
    (tmp_path / "pyproject.toml").write_text(code_of(page, "toml"), encoding="utf-8")
    run(tmp_path, "-m", "orchestrator.check", "--fail-on", "note")


def test_the_tables_page_has_real_columns_and_queries(postgres_url):
    page = ROOT / "docs/reference/tables.md"
    flows = Orchestrator(database=postgres_url)
    flows.migrate()
    with flows.engine.database.connect() as connection:
        for table, rows in re.findall(r"## (orchestrator_\w+)\n\n(.*?)\n\n", text_of(page), re.DOTALL):
            columns = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in rows.splitlines()))
            assert len(columns) > 10
            connection.exec_driver_sql(f"SELECT {', '.join(columns)} FROM {table}")
        for query in code_of(page, "sql").split("\n\n\n"):
            connection.exec_driver_sql(query)


def lines(text):
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_excerpts_and_links_hold(page):
    text = text_of(page)
    for source, _, code in BLOCK.findall(text):
        assert not source or lines(code) in lines(text_of(ROOT / source)), f"not in {source}:\n{code}"
    for tester in TESTED_BY.findall(text):
        assert (ROOT / tester).exists()
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = text_of(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []


def public(cls):
    return [name for name, _ in inspect.getmembers(cls) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        (orchestrator.__all__, ["reference/flows", "reference/orchestrator", "reference/limits-and-schedules"]),
        ([*public(Orchestrator), *orchestrator.Run.model_fields], ["reference/orchestrator"]),
        ([*public(StepContext), *typing.get_type_hints(StepOptions), *HOOKS], ["reference/flows"]),
        (Settings.model_fields, ["reference/settings"]),
        ([name for name in public(Harness) if not name.startswith("send")], ["how-to/testing"]),
    ],
)
def test_every_public_name_is_documented(names, pages):
    text = " ".join(text_of(ROOT / f"docs/{page}.md") for page in pages)
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))
    assert sorted(set(names) - quoted) == []


@pytest.mark.parametrize(
    ("page", "prefix", "cls"),
    [("reference/orchestrator", "", Orchestrator), ("reference/flows", "ctx.", StepContext)],
)
def test_a_table_of_calls_shows_their_real_arguments(page, prefix, cls):
    """What stands before a `*` is passed by position, and the rest by name."""
    rows = re.findall(rf"^\| `{re.escape(prefix)}([a-z_]+)\((.*?)\)`", text_of(ROOT / f"docs/{page}.md"), re.MULTILINE)
    assert len(rows) > 10
    wrong = []
    for name, arguments in rows:
        by_position, _, by_name = (re.findall(r"(?:^|, )(\w+)", part) for part in arguments.partition("*"))
        signature = inspect.signature(getattr(cls, name))
        try:
            signature.bind_partial(cls, *by_position, **dict.fromkeys(by_name))
        except TypeError as error:
            wrong.append(f"{name}: {error}")
    assert wrong == []
