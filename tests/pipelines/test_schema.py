import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from orchestrator.pipelines import Handlers, InvalidPipeline, json_schema, parse_pipeline
from orchestrator.pipelines.language.reading import read_yaml


class Address(BaseModel):
    floor: int


@pytest.fixture(scope="module")
def application():
    handlers = Handlers()

    @handlers.register("shop/ship")
    def ship(to: Address): ...

    return handlers, Draft202012Validator(json_schema(handlers))


def test_it_is_a_valid_schema(application):
    Draft202012Validator.check_schema(application[1].schema)


@pytest.mark.parametrize(
    ("task", "valid"),
    [
        ("{type: shop/ship, to: {floor: 2}, name: parcel, timeout: 1H30m}", True),
        ("{type: shop/ship, to: {floor: '${n}'}}", True),
        ("{type: shop/ship, to: '${address}'}", True),
        ("{type: text/uppercase, value: 5}", True),
        ("{type: switch, expression: 1, cases: [], default: [{type: core/var, value: 1}]}", True),
        ("{type: switch, expression: 1, cases: [], default: [{tasks: [{type: core/pass}]}]}", True),
        ("{type: race, winners: 1, branches: [[{type: core/pass}]]}", True),
        ("{type: cancellable, event: stop, key: 7, then: continue, tasks: [{type: core/pass}]}", True),
        ("{type: race, winners: 0, branches: [[{type: core/pass}]]}", False),
        ("{type: race, branches: [{type: core/pass}]}", False),
        ("{type: cancellable, event: stop, then: skip, tasks: [{type: core/pass}]}", False),
        ("{type: cancellable, tasks: [{type: core/pass}]}", False),
        ("{type: shop/ship, to: {floor: top}}", False),
        ("{type: shop/ship}", False),
        ("{type: shop/shop}", False),
        ("{type: core/pass, colour: red}", False),
        ("{type: core/pass, timeout: 30}", False),
        ("{type: core/pass, retry: -1}", False),
        ("{type: core/pass, pre: [{type: time/sleep, millis: 1}]}", False),
        ("{type: time/sleep}", False),
        ("{type: parallel, tasks: []}", False),
        ("{type: map, list: [], limit: 0, iteratee: {type: core/pass}}", False),
        ("{type: celery/task, task: add}", False),
    ],
)
def test_the_schema_and_the_validation_agree(application, task, valid):
    handlers, validator = application
    text = f"tasks: [{task}]"
    try:
        accepted = bool(parse_pipeline(text, handlers))
    except InvalidPipeline:
        accepted = False
    assert (accepted, validator.is_valid(read_yaml(text).data)) == (valid, valid)
