import subprocess
import sys

import pytest

ERROR = "class A(Flow):\n    @step\n    def a(self, ctx):\n        ctx.done()  # ORC020\n"
WARNING = "class B(Flow):\n    @step(wait_for='a')  # ORC018\n    def b(self, ctx): ...\n"


@pytest.mark.parametrize(
    ("code", "settings", "arguments", "exit_code"),
    [
        ("", "", [], 0),
        (ERROR, "", [], 1),
        (WARNING, "", [], 0),
        (WARNING, "", ["--fail-on", "warning"], 1),
        (WARNING, 'fail-on = "warning"', [], 1),
        (WARNING, 'fail-on = "warning"', ["--fail-on", "error"], 0),
        (WARNING, 'ORC018 = "error"', [], 1),
        (ERROR, 'ORC020 = "note"', ["--fail-on", "warning"], 0),
        (ERROR, 'ORC020 = "note"', ["--fail-on", "note"], 1),
        (ERROR, 'ORC020 = "off"', ["--fail-on", "note"], 0),
        (ERROR, "", ["--format", "sarif"], 1),
        (ERROR, "", ["absent.py"], 2),
        (ERROR, "", ["--format", "xml"], 2),
    ],
)
def test_exit_code(project, code, settings, arguments, exit_code):
    project.flow(code)
    project.configure(settings)
    assert project.run(*arguments).exit_code == exit_code


def test_text_gives_place_rule_fix_and_level(project):
    project.flow(ERROR.replace("ctx.done()", "'€é'; ctx.done()") + WARNING, "shop/flows.py")
    result = project.run()
    first, second = result.stdout.splitlines()
    assert first == (
        "shop/flows.py:8:15: ORC020 ctx.done() makes a result that the step A.a does not return. "
        "Put `return` before it."
    )
    assert second.startswith("shop/flows.py:10:20: ORC018 ") and second.endswith(" [warning]")
    assert result.stderr == "Checked 1 file: 1 error, 1 warning.\n"


def test_a_files_name_cannot_forge_a_line(project):
    project.flow(ERROR, "a\n\x1b[2Jb.py")
    assert project.run().stdout.startswith(r"a\n\x1b[2Jb.py:8:9: ORC020")


def test_list_rules_shows_this_projects_levels(project):
    project.configure('ORC004 = "off"\nneeds-approval = ["a"]')
    levels = dict(line.split()[:2] for line in project.run("--list-rules").stdout.splitlines())
    assert len(levels) == 28
    assert [levels[f"ORC00{n}"] for n in range(4, 9)] == ["off", "warning", "off", "off", "error"]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (b"x = 1\ndef f(:\n", 2, "Fix the syntax"),
        (b"x = '\xe9'\n", 1, "UTF-8"),
        (b"\n\n\nx = '\xe9'\n", 1, "UTF-8"),
        ("x = 1".encode("utf-16"), 1, "UTF-8"),
        (b"x = 1\0", 1, "UTF-8"),
        (b"# coding: rot13\n", 1, "UTF-8"),
        (b"x = " + b"-" * 100_000 + b"1", 1, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_reported_and_the_others_are_checked(project, content, line, cause):
    (project.root / "broken.py").write_bytes(content)
    project.flow("import broken\n" + ERROR + "        broken.f()")
    assert project.found() == [("broken.py", line, "ORC900"), ("flows.py", 9, "ORC020")]
    assert cause in project.run().stdout


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: ("# coding: latin-1\n'é'; " + text.replace("\n", "; ", 1)).encode("latin-1"),
        lambda text: text.replace("\n", "  # \f \u2028\n", 1).encode(),
    ],
)
def test_files_as_editors_save_them(project, save):
    path = project.flow(ERROR + "        ctx.skip()  # orchestrator: ignore[ORC020] on purpose\n")
    path.write_bytes(save(path.read_text()))
    project.expect_marked()


def test_what_is_skipped(project):
    project.configure('exclude = ["./tests/", "*/generated_*.py"]')
    project.write("env/pyvenv.cfg", "")
    for name in ("tests/a/b.py", "a/b/generated_1.py", ".git/a.py", "env/a.py", "node_modules/a.py", "a.txt"):
        project.flow(ERROR, name)
    (project.root / "dangling.py").symlink_to("absent")
    (project.root / "loop").symlink_to(".")
    project.flow(ERROR, "tests_of_mine.py")
    assert project.found(".", "tests/a/b.py", "tests_of_mine.py") == [("tests_of_mine.py", 8, "ORC020")]


def test_it_runs_as_a_module_without_celery_or_sqlalchemy(project):
    project.flow(ERROR)
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator.check"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, result.stdout[:20]) == (1, "flows.py:8:9: ORC020")
    assert imported & {"click", "celery", "sqlalchemy"} == {"click"}
