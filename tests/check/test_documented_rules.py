"""The examples of docs/reference/check.md are the first tests of each rule."""

import re
from pathlib import Path

import pytest

from orchestrator.check.rules import RULES
from orchestrator.check.settings import Settings

PAGE = (Path(__file__).parents[2] / "docs/reference/check.md").read_text(encoding="utf-8")
INTRODUCTION, *SECTIONS = re.split(r"^### ", PAGE, flags=re.MULTILINE)
ENTRIES = {section[:6]: section for section in SECTIONS}


def blocks(text, language, after=""):
    return re.findall(rf"{after}```{language}\n(.*?)```", text, flags=re.DOTALL)


def write_example(project, rule, side):
    (example,) = blocks(ENTRIES[rule], "python", after=f"{side}:\n\n")
    project.write("example.py", blocks(INTRODUCTION, "python")[-1] + example)
    for settings in blocks(ENTRIES[rule], "toml"):
        project.write("pyproject.toml", settings)


def test_the_rules_are_documented_in_order():
    assert list(ENTRIES) == sorted(RULES) == [f"ORC{number:03}" for number in range(1, 27)]


@pytest.mark.parametrize("rule", sorted(RULES))
def test_wrong_example_is_reported_on_its_marked_lines(project, rule):
    write_example(project, rule, "Wrong")
    assert {marked for _, _, marked in project.marked} == {rule}
    project.expect_marked()
    assert project.run().exit_code == (1 if RULES[rule].level == "error" else 0)


@pytest.mark.parametrize("rule", sorted(RULES))
def test_right_example_breaks_no_rule(project, rule):
    write_example(project, rule, "Right")
    assert project.found() == []


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_entry_gives_the_summary_and_level(rule):
    assert f"**{rule.summary}** ({'opt-in, ' if rule.needs else ''}{rule.level})" in ENTRIES[rule.id]


def test_every_setting_and_default_sdk_is_documented():
    keys = {field.alias for field in Settings.model_fields.values()} - {"root", "levels"}
    assert [name for name in (*keys, *Settings(root=Path()).sdks) if f"`{name}`" not in PAGE] == []


def test_documented_settings_and_suppression_work(project):
    project.write("pyproject.toml", blocks(INTRODUCTION, "toml")[0])
    suppressed = blocks(INTRODUCTION, "python")[0]
    project.flow(suppressed)
    assert project.run().exit_code == 0
    project.flow(suppressed.replace("# orchestrator:", "#"))
    assert project.run().exit_code == 1
