import json
import unicodedata
import uuid
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import NonRetryable
from orchestrator.pipelines import ExpressionError, Limits, Scope

VARIABLES = {
    "n": 3,
    "typed": "5",
    "order": {"items": [{"sku": "A"}, {"sku": "B"}], "from": "web", "_id": 7, "ship-to": "Busan"},
    "sneaky": "${n}",
    "이름": "하늘",
    "नाम": "आकाश",
    "\uff49\uff44": "wide",
    "class": "first",
    "range": "mine",
}
NOW = datetime(2030, 1, 31, 15, 4, 5, 678000, UTC)


def render(value):
    return Scope(VARIABLES, NOW).render(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "${n}": 3,
        "${n}\n": 3,
        "n=${n}": "n=3",
        "${n}${n}": "33",
        "${true} ${null} ${[1, '가']}": 'true null [1, "가"]',
        "${sneaky}": "${n}",
        "is ${sneaky}": "is ${n}",
        "$${n} costs $5 {ok}": "${n} costs $5 {ok}",
        "${'$'}${n}": "$3",
        "${'}' + \"{\"}": "}{",
        "${'it\\'s\\n'}": "it's\n",
        "${이름}님 ${नाम} ${\uff49\uff44} ${class} ${range}": "하늘님 आकाश wide first mine",
        "${" + unicodedata.normalize("NFD", "이름") + "}": "하늘",
        "${order.items[-1].sku}": "B",
        "${[order.from, order._id, order['ship-to']]}": ["web", 7, "Busan"],
        "${ (n + 1) * 2 - 7 // 2 % 2 +\n 2 ** 3 }": 15,
        "${7 / 2}": 3.5,
        "${'no. ' + n + '-' * 2}": "no. 3--",
        "${n > 2 && !(n == 4) || missing}": True,
        "${'a' if 1 < n <= 3 and not false else missing}": "a",
        "${[typed == 5, true == 1, 5 in [typed], 'from' in order, 'x' not in 'abc']}": [
            *(True, False, True, True, True)
        ],
        "${typed < '10'}": True,
        "${{3, 1, 1}}": [3, 1, 1],
        "${{a: n, 'b c': [1, 2, 3][1:]}}": {"a": 3, "b c": [2, 3]},
        "${range(1, n)}": [1, 2, 3],
        "${range(1, 0)}": [],
        "${join(', ', {1, 'b'})}": "1, b",
        "${concat({1}, [2], [3])}": [1, 2, 3],
        "${concat('a', n)}": "a3",
        "${flatten({{1, 2}, {3}})}": [1, 2, 3],
        "${sort({3, 10, 2})}": [2, 3, 10],
        "${[sort(['10', '9.5']), sort(['10', '9', 'a'])]}": [["9.5", "10"], ["10", "9", "a"]],
        "${['' or 'none', 'yes' and 1, typed + 'th']}": ["none", 1, "5th"],
        "${len(order.items)}": 2,
        "${stringf('%03d|%-3s|%3S|%1$+d%%', 5, 'a', 'b')}": "005|a  |  B|+5%",
        "${stringf('%,.2f|%x', 1234.565, 255)}": "1,234.57|ff",
        "${now()}": "2030-01-31T15:04:05.678Z",
        "${timestamp()}": 1896102245678,
        "${dateFormat(now(), 'yyyy년 M월 dd일 hh:mm:ss.SSS a')}": "2030년 1월 31일 03:04:05.678 PM",
        "${dateFormat(timestamp(), \"yy-MM-dd'T'HHXXX\", 'Asia/Seoul')}": "30-02-01T00+09:00",
        "${[boolean('False'), boolean('Y'), int(typed), long(2.9), float('1.5'), double(n)]}": [
            *(False, True, 5, 2, 1.5, 3.0)
        ],
        "${long('9007199254740993')}": 9007199254740993,
    }.items(),
)
def test_an_expression_gives_its_value(text, expected):
    assert json.dumps(render(text)) == json.dumps(expected)


def test_expressions_work_inside_lists_and_maps():
    assert render({"a": [{"b": "${n}"}, 1, None]}) == {"a": [{"b": 3}, 1, None]}


def test_changing_a_result_leaves_the_variables_alone():
    render("${order}")["items"].clear()
    assert len(VARIABLES["order"]["items"]) == 2


def test_each_uuid_is_new():
    assert len({uuid.UUID(text) for text in render(["${uuid()}", "${uuid()}"])}) == 2


@pytest.mark.parametrize(
    ("source", "words"),
    {
        "ordr": "no variable 'ordr'. Did you mean 'order'?",
        "order.itms": "no key 'itms'. Did you mean 'items'?",
        "order.items[2]": "the length is 2",
        "order.items['a']": "whole number",
        "typed * 2": "give the input a type",
        "typed + 1": "give the input a type",
        "typed + '0.10'": "concat()",
        "1 if 'false' else 2": "boolean()",
        "!'False'": "boolean()",
        "not 'false'": "boolean()",
        "'false' && true": "boolean()",
        "(null || 'false') || true": "boolean()",
        "typed > 1": "give the input a type",
        "1 / 0": "division by zero",
        "(-1) ** 0.5": "JSON cannot hold",
        "1e308 * 10": "past the limit",
        "rnage(1, 2)": "Did you mean 'range'?",
        "range(1)": "range(first, last)",
        "n > 1 ? 1 : 2": "a if condition else b",
        "n +": "not a valid expression",
        "": "not a valid expression",
        "'open": "not closed",
        "sort([1, 'a'])": "only numbers or only text",
        "int('1,000')": "not a number",
        "stringf('%d', 1.5)": "not a whole number",
        "stringf('%s %s', 1)": "no value for '%s'",
        "dateFormat(now(), 'YYYY')": "not a date field",
        "dateFormat('soon', 'yyyy')": "not a date",
    }.items(),
)
def test_a_mistake_is_named_and_not_retried(source, words):
    with pytest.raises(ExpressionError) as caught:
        render("${" + source + "}")
    assert words in str(caught.value)
    assert isinstance(caught.value, NonRetryable)


@pytest.mark.parametrize(
    "source",
    [
        "n.__class__",
        "n.real",
        "order.keys",
        "order['__class__']",
        "typed.upper()",
        "uuid",
        "uuid.__globals__",
        "__import__('os')",
        "open('pipeline.yaml')",
        "PATH",
        "f'{n.real}'",
        "(lambda: 1)()",
        "[x for x in [1]]",
        "{**order}",
        "range(*[1, 2])",
        "'%s' % n",
        "...",
        "dateFormat(now(), 'yyyy', '../zoneinfo/UTC')",
    ],
)
def test_nothing_of_python_is_within_reach(source):
    with pytest.raises(ExpressionError):
        render("${" + source + "}")


def test_the_limits_are_settings_and_one_rendering_shares_them():
    scope = Scope({"text": "x" * 600}, limits=Limits(max_range=3, max_state_bytes=1000))
    assert scope.render(["${range(1, 3)}", "${text}"]) == [[1, 2, 3], "x" * 600]
    with pytest.raises(ExpressionError, match="max_range"):
        scope.render("${range(1, 4)}")
    with pytest.raises(ExpressionError, match="max_state_bytes"):
        scope.render(["${text}", "${text}"])


ATOMS = st.sampled_from(["n", "order", "typed", "'%5d'", "0", "-1.5", "1e300", "9**99", "[]", "[1]", "null", "true"])
FORMS = [f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "/", "%", "**", "<", "==", "in", "and")]
FORMS += [f"{name}({{}}, {{}})" for name in ("range", "join", "concat", "stringf", "dateFormat")]
FORMS += [f"{name}({{}})" for name in ("flatten", "sort", "int", "float", "boolean", "len")]
FORMS += ["{}[{}]", "{}[{}:]", "{{{}: {}}}", "[{}, {}]"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.recursive(ATOMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=5))
def test_any_expression_gives_json_or_an_expression_error(source):
    try:
        result = render("${" + source + "}")
    except ExpressionError as error:
        assert str(error).startswith("In ")
    else:
        assert json.loads(json.dumps(result, allow_nan=False)) == result
