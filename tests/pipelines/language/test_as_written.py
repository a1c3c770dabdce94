"""A pipeline sends what its author wrote, and a job gets what its caller sent."""

from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel

from orchestrator.errors import InvalidInput
from orchestrator.pipelines import ExpressionError, Scope


class Contact(BaseModel):
    phones: list[str]
    age: int = 0


@pytest.fixture
def echo(flows):
    @flows.handler("echo")
    def echo(
        text: str = "", number: float = 0, amount: Decimal = Decimal(), contact: Contact | None = None, free: Any = None
    ):
        return {"text": text, "number": number, "amount": amount, "contact": contact, "free": free}

    def giving(parameters):
        return f"tasks: [{{type: echo, output: got, {parameters}}}]\noutputs: [{{name: got, value: '${{got}}'}}]"

    return giving


@pytest.mark.parametrize("written", ["+4930123456", "1.10", "0x1F", "0o17", "1e3", "-0", "5.", "True"])
def test_a_text_parameter_and_a_default_keep_their_spelling(echo, run, written):
    inputs = f"inputs: [{{name: typed, type: string, default: {written}}}]\n"
    job = run(inputs + echo(f"text: {written}, contact: {{phones: [{written}], age: 0x10}}"))
    assert job.state["inputs"] == {"typed": written}
    assert (job.result["got"]["text"], job.result["got"]["contact"]) == (written, {"phones": [written], "age": 16})


def test_one_anchor_is_text_in_one_place_and_a_number_in_another(echo, run):
    shared = "x-a: &a 1.10\nx-b: &b {amount: 19.90}\n"
    got = run(shared + echo("text: *a, number: *a, <<: *b")).result["got"]
    assert (got["text"], got["number"], got["amount"]) == ("1.10", 1.1, "19.90")


def test_without_a_type_a_phone_number_and_a_long_fraction_stay_text(flows, echo, run):
    text = "inputs: [{name: a, default: 1.10}, {name: b, default: 2}]\n"
    text += echo("free: [+4930123456, 12345678901234567.89, 19.90, 2.5]")
    job = run(text)
    assert job.state["inputs"] == {"a": "1.10", "b": 2}
    assert job.result["got"]["free"] == ["+4930123456", "12345678901234567.89", 19.9, 2.5]
    (warning,) = flows.pipelines.check(text).warnings
    assert (warning.line, warning.message[:33]) == (2, "19.90 is read as the number 19.9.")


@pytest.mark.parametrize(("written", "number"), [("1.10", 1.1), ("0x1F", 31)])
def test_a_variable_is_a_number_with_a_warning_unless_it_is_quoted(flows, run, written, number):
    text = f"tasks: [{{type: core/var, value: [{written}, '{written}'], output: v}}]"
    assert run(text).state["variables"] == {"v": [number, written]}
    (warning,) = flows.pipelines.check(text).warnings
    assert f"{written} is read as the number {number}." in warning.message


def test_a_subflow_gets_the_text_and_converts_it_by_its_own_types(flows, run):
    inner = "inputs: [{name: a, type: string}, {name: b, type: number}]\ntasks: [{type: core/pass}]\n"
    flows.pipelines.save("inner", inner + "outputs: [{name: both, value: '${[a, b]}'}]")
    outer = "tasks: [{type: subflow, pipelineId: inner, inputs: {a: 1.10, b: 1.10}, output: got}]\n"
    assert run(outer + "outputs: [{name: got, value: '${got.both}'}]").result == {"got": ["1.10", 1.1]}


@pytest.mark.parametrize(
    ("sent", "taken"), [("3.10", 1), ("3.1", 0), (3.1, 0), ("3.100", None), ("2", 2), (2.0, 2), ("no", 3), ("+49", 4)]
)
def test_a_switch_compares_text_with_its_keys_as_written(parse, sent, taken):
    cases = ", ".join(f"{{key: {key}, value: x}}" for key in ("3.1", "3.10", "2", "false", "+49"))
    (switch,) = parse(f"tasks: [{{type: switch, expression: '${{v}}', cases: [{cases}]}}]").tasks
    assert switch.choose(Scope({"v": sent})) == taken


@pytest.mark.parametrize("word", ["no", "No", "n", "off", "false"])
def test_a_word_for_no_never_passes_for_true(word):
    scope = Scope({"approved": word})
    assert scope.render(["${approved == false}", "${approved != false}", "${approved == true}"]) == [True, False, False]
    with pytest.raises(ExpressionError, match="Give the input a type"):
        scope.render("${'pay' if approved else 'hold'}")


@pytest.mark.parametrize("zero", ["0", "0.00", "-0"])
def test_text_that_spells_zero_is_no_condition(zero):
    with pytest.raises(ExpressionError, match="Give the input a type"):
        Scope({"approved": zero}).render("${not approved}")


@pytest.mark.parametrize("sent", ["dryrun", "dry_run", "DRY-RUN", "dryRn", "dry", "dryRun "])
def test_an_input_that_is_nearly_a_declared_one_is_refused(parse, sent):
    pipeline = parse("inputs: [{name: dryRun, type: boolean, default: false}]\ntasks: [{type: core/pass}]")
    with pytest.raises(InvalidInput, match=f"Input 'dryRun': '{sent}' was sent"):
        pipeline.bind({sent: "true"})


def test_an_undeclared_input_that_is_used_or_unlike_any_other_is_taken(parse):
    pipeline = parse("inputs: [{name: order}]\ntasks: [{type: io/print, text: '${orders}'}]")
    assert pipeline.bind({"orders": 1, "trace": 2}) == {"orders": 1, "trace": 2, "order": None}


@pytest.mark.parametrize("kind", ["", ", type: string"])
@pytest.mark.parametrize("blank", ["", "  "])
def test_a_required_input_refuses_blank_text(parse, kind, blank):
    with pytest.raises(InvalidInput, match="'to': it is required"):
        parse(f"inputs: [{{name: to, required: true{kind}}}]\ntasks: [{{type: core/pass}}]").bind({"to": blank})


def test_an_input_is_never_rounded_or_dropped(parse):
    pipeline = parse("inputs: [{name: n, type: number}, {name: o, type: object}]\ntasks: [{type: core/pass}]")
    assert pipeline.bind({"o": '{"a": 12345678901234567.89}'})["o"] == {"a": "12345678901234567.89"}
    with pytest.raises(InvalidInput, match=r"(?s)more digits.*'a' is there twice"):
        pipeline.bind({"n": "12345678901234567.89", "o": '{"a": 1, "a": 2}'})


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("int(19.99 * 100)", 1999),
        ("0.1 + 0.2 == 0.3", True),
        ("1.1 - 1", 0.1),
        ("0.3 / 0.1", 3.0),
        ("0.3 // 0.1", 3.0),
        ("0.3 % 0.1", 0.0),
        ("1.1 ** 2", 1.21),
        ("int(1 / 3 * 3)", 1),
        ("round(2.675, 2)", 2.68),
        ("round(2.5)", 3),
    ],
)
def test_arithmetic_is_that_of_the_decimals_as_written(expression, value):
    result = Scope({}).render("${" + expression + "}")
    assert (result, type(result)) == (value, type(value))


def test_every_price_becomes_its_cents():
    prices = [float(Decimal(cents) / 100) for cents in range(2000)]
    assert [Scope({"price": price}).render("${int(price * 100)}") for price in prices] == list(range(2000))
