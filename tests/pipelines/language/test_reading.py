import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.pipelines import InvalidPipeline, Limits
from orchestrator.pipelines.language.reading import read_yaml

CLEAN = "label: 주문 처리\ntasks:\n  - text: |\n      하나\n      둘\n"


def refusal(source, **limits):
    with pytest.raises(InvalidPipeline) as caught:
        read_yaml(source, Limits(**limits))
    (fault,) = caught.value.faults
    return fault


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-8-sig"),
        f"---\n{CLEAN}---\n",
        f"%YAML 1.2\n---\n{CLEAN}...\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert read_yaml(saved).data == {"label": "주문 처리", "tasks": [{"text": "하나\n둘\n"}]}


@pytest.mark.parametrize(
    "text",
    ["no", "on", "Y", "1:30", "2030-01-31", "2030-01-31 09:00:00", "01234", "1_000", ".inf", "1e999", "="],
)
@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_what_older_yaml_would_convert_stays_text(text, directive):
    assert read_yaml(f"{directive}key: {text}").data == {"key": text}


def test_numbers_booleans_and_null_keep_their_types_and_keys_are_text():
    data = read_yaml("{1: [1, -2.5, 0x10, 1e3, True, ~, '1', !!str 1, !!float 1], true: }").data
    assert json.dumps(data) == '{"1": [1, -2.5, 16, 1000.0, true, null, "1", "1", 1.0], "true": null}'


def test_json_with_an_escaped_emoji_is_read():
    assert read_yaml(json.dumps({"text": "🙂"})).data == {"text": "🙂"}


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    document = read_yaml("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  x: 3\n  <<: [*a, *b]\n")
    merged = document.data["c"]
    assert merged == {"x": 3, "y": 1, "z": 2}
    assert [document.mark(merged, key).line for key in "xyz"] == [4, 1, 2]
    assert document.faults == []


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("tasks:\n\t- type: core/pass\n", 2, "tab"),
        ("tasks:\n  - type: core/pass\n\tlabel: x\n", 3, "tab"),
        ("tasks:\n  - type: core/pass\n  \tlabel: x\n", 3, "tab"),
        ("a:\u00a01\nb: 2\n", 1, "U+00A0"),
        ("a: 1\nb: [${x}]\n", 2, "quotes around"),
        ("a: 1\nb: 'open\nc: 2\n", 2, "is not closed"),
        ("a: 1\n---\nb: 2\n", 3, "second YAML document"),
        ("a: &base 1\nb: *bsae\n", 2, "Did you mean 'base'?"),
        ("a: &loop [*loop]\n", 1, "anchor"),
        ("a: 1\nb: \x00\n", 2, "U+0000"),
        ('a: "\\ud800"\n', 1, "half a character"),
        ('a: "\\UFFFFFFFF"\n', 1, "not valid YAML"),
        ("%YAML 1.9\n---\na: 1\n", 1, "not valid YAML"),
        ("a: 1\nb: 한글\n".encode("cp949"), 2, "UTF-8"),
    ],
)
def test_unreadable_text_is_refused_with_its_line(source, line, words):
    fault = refusal(source)
    assert (fault.line, words in fault.message) == (line, True), fault


def test_duplicate_keys_and_foreign_tags_are_faults_that_do_not_stop_the_reading():
    first, second = read_yaml("a: 1\nb: !!python/name:int x\na: 2\n").faults
    assert (first.line, "tag" in first.message) == (2, True)
    assert second == (3, "Duplicate key 'a': it is already on line 1.")


def test_the_size_limit_counts_bytes_and_what_aliases_add():
    text = "a: &a 가나다라마\nb: [*a, *a]\n"
    size = len(text.encode())
    assert "larger than the limit" in refusal(text, max_pipeline_bytes=size - 1).message
    assert refusal(text, max_pipeline_bytes=size + 30).line == 2
    assert read_yaml(text, Limits(max_pipeline_bytes=size + 40)).data["b"] == ["가나다라마"] * 2


def test_the_depth_limit_counts_what_aliases_add():
    text = "a: &a [[1]]\nb: [[*a]]\n"
    assert read_yaml(text, Limits(max_depth=5)).data["b"] == [[[[1]]]]
    assert refusal(text, max_depth=4).line == 2


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"[]{}:,-?|>'\"#\t\n %!", "a", ": ", "- ", "&a ", "*a", "<<: ", "---\n"])))
def test_any_text_is_read_as_json_values_or_refused(pieces):
    try:
        data = read_yaml("".join(pieces)).data
    except InvalidPipeline as error:
        assert error.faults[0].line >= 1
    else:
        assert json.loads(json.dumps(data)) == data
