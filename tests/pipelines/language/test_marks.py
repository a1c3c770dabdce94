"""A mistake is marked on its own line, in plain words."""

import pytest

PIPELINE = """\
inputs:
  - name: player
    type: string
    required: true
tasks:
  - type: text/uppercase
    value: ${player}
    output: loud
  - type: each
    list: ${range(1, 3)}
    iteratee:
      type: io/print
      text: ${loud} ${item}
  - type: io/print
    text: Done
"""


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("number", [2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])
def test_a_line_that_slipped_is_marked_with_its_right_indentation(flows, number, shift):
    lines = PIPELINE.splitlines()
    right = len(lines[number - 1]) - len(lines[number - 1].lstrip())
    lines[number - 1] = " " * (right + shift) + lines[number - 1].lstrip()
    assert flows.pipelines.check("\n".join(lines)).faults == [
        (number, f"The indentation is wrong. Indent this line by {right} spaces, not {right + shift}.")
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("inputs:", "```yaml\ninputs:", 1, "Markdown"),
        ("text: Done", "text: Done: all", 15, "holds a colon"),
        ("text: Done", "text: 'It's done'", 15, "after the closing quote"),
        ("text: Done", "text: @ops done", 15, "cannot start with @"),
        ("text: Done", 'text: "C:\\data"', 15, "backslash"),
        ("value: ${player}", "value: 'open", 7, "is not closed"),
        ("value: ${player}", "value ${player}", 7, "no colon"),
        ("value: ${player}", "value:${player}", 7, "space after the colon"),
        ("- type: each", "-type: each", 9, "space after the dash"),
        ("${range(1, 3)}", "[1, 2", 10, "closing bracket"),
        ("${range(1, 3)}", "[${player}]", 10, "quotes around a value that holds an expression"),
        ("    output: loud", "      output: loud", 8, "by 4 spaces, not 6"),
        ("    output: loud", "  output: loud", 8, "by 4 spaces, not 2"),
        ("output: loud", "name: very loud", 8, "'name': 'very loud' cannot name"),
        ("required: true", "required: maybe", 4, "true or false"),
        ("type: text/uppercase", "type: io/rm", 6, "'io/rm'. Register it"),
        ("type: text/uppercase", "type: text/upercase", 6, "Did you mean 'text/uppercase'?"),
        ("type: text/uppercase", "type: uppercase", 6, "Did you mean 'text/uppercase'?"),
    ],
)
def test_a_mistake_is_named_on_its_line(flows, right, wrong, line, words):
    (fault,) = flows.pipelines.check(PIPELINE.replace(right, wrong)).faults
    assert (fault.line, words in fault.message) == (line, True), fault


def test_a_slip_is_found_far_down_in_a_long_pipeline(flows):
    task = "  - type: io/print\n    text: Done\n"
    (fault,) = flows.pipelines.check(PIPELINE + task * 50 + " " + task + task * 50).faults
    assert fault == (116, "The indentation is wrong. Indent this line by 2 spaces, not 3.")


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("${player}", "${plyaer}", 7, "Did you mean 'player'?"),
        ("${player}", "${loud}", 7, "'loud' is not an input"),
        ("text: Done", "text: ${item}", 15, "'item' is not an input"),
        ("text: Done", "text: Order #1042 is done", 15, "'#1042 is done' is read as a comment"),
        ("text: Done", "text: 12 #3", 15, "'#3' is read as a comment"),
        ("required: true", "default: #ops", 4, "'#ops' is read as a comment"),
        ("text: Done", "text: {say: Hello, world}", 15, "'world' is read as a key"),
        (" ${range(1, 3)}", "\n      - a\n       - b", 12, "more of the text above"),
        ("text: Done", "text: https://me:hunter2@shop.test", 15, "${secret('name')}"),
    ],
)
def test_a_likely_mistake_gets_a_warning(flows, right, wrong, line, words):
    faults, (warning,) = flows.pipelines.check(PIPELINE.replace(right, wrong))
    assert (faults, warning.line, words in warning.message) == ([], line, True), warning


def test_a_sound_pipeline_gets_no_warning(flows):
    text = PIPELINE.replace("text: Done", "text: Done  # for the log")
    text += """\
  - type: switch
    expression: "${len({a: loud})}"
    cases: [{key: 1, tasks: [{type: core/var, value: 1, output: chosen}]}]
    default: [{type: core/pass}]
  - type: parallel
    tasks: [{type: core/var, value: "${chosen}", output: both, post: [{type: io/print, text: "${both}"}]}]
outputs: [{name: both, value: "${both}"}]
"""
    assert flows.pipelines.check(text) == ([], [])
