from datetime import date
from decimal import Decimal

import pytest

from orchestrator.errors import InvalidInput


@pytest.fixture
def bind(parse):
    return lambda inputs, **given: parse(f"inputs: [{inputs}]\ntasks: [{{type: core/pass}}]").bind(given)


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        ("String", "007", "007"),
        ("text", 7, "7"),
        ("string", "", ""),
        ("INT", " 42 ", 42),
        ("long", "9007199254740993", 9007199254740993),
        ("integer", 3.0, 3),
        ("number", "3", 3),
        ("Double", "2.50", 2.5),
        ("bool", "False", False),
        ("boolean", "on", True),
        ("array", '[1, "가"]', [1, "가"]),
        ("list", (1, 2), [1, 2]),
        ("Map", '{"a": null}', {"a": None}),
    ],
)
def test_a_value_is_converted_by_its_type(bind, kind, sent, expected):
    value = bind(f"{{name: x, type: {kind}}}", x=sent)["x"]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("integer", "1.5"),
        ("integer", "1,000"),
        ("integer", True),
        ("number", "nan"),
        ("number", "1e999"),
        ("boolean", "maybe"),
        ("list", "a,b"),
        ("list", "[NaN]"),
        pytest.param("list", "[" * 100_000, id="deep"),
        ("object", "[]"),
        ("string", ["a"]),
        ("string", object()),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(bind, kind, sent):
    with pytest.raises(InvalidInput, match="Input '수량'"):
        bind(f"{{name: 수량, type: {kind}}}", 수량=sent)


def test_every_wrong_input_is_named_at_once(bind):
    with pytest.raises(InvalidInput) as caught:
        bind("{name: email, required: true}, {name: n, type: int}", emial="a", n="x")
    assert str(caught.value).splitlines() == [
        "Input 'email': it is required, and 'emial' was sent instead.",
        "Input 'n': 'x' is not a whole number, such as 1234.",
    ]


def test_defaults_fill_what_is_missing_or_blank(bind):
    inputs = "{name: a, type: int, default: '2'}, {name: b, default: '${a * 2}', required: true}, {name: c}"
    assert bind(inputs, a="") == {"a": 2, "b": 4, "c": None}
    assert bind(inputs, a=0, b=False) == {"a": 0, "b": False, "c": None}


def test_undeclared_values_pass_as_given_in_json(bind):
    bound = bind("", n="1", text="${n}", price=Decimal("1.10"), day=date(2030, 1, 31))
    assert bound == {"n": "1", "text": "${n}", "price": "1.10", "day": "2030-01-31"}
