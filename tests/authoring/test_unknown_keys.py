"""A step of older code keeps the keys that newer code saved, at every depth."""

import copy
import dataclasses
import json
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator
from typing_extensions import TypedDict

from orchestrator import Flow, Orchestrator, step
from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.state import FlowCodec
from orchestrator.errors import StateError
from orchestrator.testing import Harness


class Ignoring(BaseModel):
    sku: str
    count: int = 1


class Forbidding(Ignoring, extra="forbid"): ...


class Allowing(Ignoring, extra="allow"): ...


class Frozen(Ignoring, frozen=True): ...


@dataclasses.dataclass
class Plain:
    sku: str
    count: int = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    sku: str
    count: int = 1


@pydantic.dataclasses.dataclass
class Checked:
    sku: str
    count: int = 1


class Typed(TypedDict):
    sku: str
    count: int


class Other(BaseModel, extra="forbid"):
    sku: str


KINDS = [Ignoring, Forbidding, Allowing, Plain, Slotted, Checked, Typed]
A, B = {"sku": "a", "count": 1, "gift": {"to": "Ada"}}, {"sku": "b", "count": 2, "gift": None}


def through(kind, saved, change=lambda flow: None, **config):
    """The saved value after old code, whose field is of this kind, has loaded, changed and saved it."""

    class Old(Flow):
        model_config = ConfigDict(**config)
        value: kind

    codec = FlowCodec(Old, 1, lambda: Bounds(10**6, 50))
    flow = codec.load(json.dumps({"value": saved, "added": 1}), 1)
    change(flow)
    text = codec.dump(flow)
    assert codec.dump(flow) == text
    assert json.loads(text)["added"] == 1
    return json.loads(text)["value"]


def set_count(line, count):
    if isinstance(line, dict):
        line["count"] = count
    else:
        line.count = count


@pytest.mark.parametrize("extra", ["forbid", "ignore"])
@pytest.mark.parametrize("kind", KINDS)
def test_they_survive_in_every_container(kind, extra):
    class Pair(NamedTuple):
        line: kind
        n: int

    class Outer(BaseModel):
        lines: list[kind]

    for annotation, saved in [
        (kind, A),
        (kind | None, A),
        (list[Other | kind], [A, {"sku": "c"}, B]),
        (dict[str, list[kind]], {"x": [A], "y": [B]}),
        (dict[int, kind], {"2": A, "1": B}),
        (tuple[kind, ...], [A, B]),
        (Pair, [A, 1]),
        (RootModel[list[kind]], [A, B]),
        (Outer, {"lines": [A, B], "note": "new"}),
    ]:
        found = through(annotation, saved, extra=extra)
        assert found == saved, annotation


@pytest.mark.parametrize("config", [{}, {"validate_assignment": True}])
@pytest.mark.parametrize("kind", KINDS)
def test_they_follow_their_object_when_a_list_is_changed(kind, config):
    def change(flow):
        first, second, _ = flow.value
        set_count(first, 9)
        flow.value = [second, kind(sku="new", count=1), first]

    gone = {"sku": "c", "count": 1, "gift": "gone"}
    assert through(list[kind], [A, B, gone], change, **config) == [B, {"sku": "new", "count": 1}, {**A, "count": 9}]


@pytest.mark.parametrize("kind", KINDS)
def test_they_survive_a_copy_and_an_assignment_that_validation_corrects(kind):
    def copied(flow):
        flow.value = copy.deepcopy(flow.value)[::-1]

    def corrected(flow):
        flow.value = (flow.value[0][::-1], "3")

    assert through(list[kind], [A, B], copied) == [B, A]
    assert through(tuple[list[kind], int], [[A, B], 1], corrected) == [[B, A], 3]


def test_they_survive_a_correction_inside_a_typed_dict():
    assert through(Typed, A, lambda flow: set_count(flow.value, "3")) == {**A, "count": 3}


def test_a_frozen_model_keeps_them_through_model_copy_and_in_a_set():
    def change(flow):
        flow.value = {line.model_copy(update={"count": 7}) for line in flow.value}

    lines = [{"sku": f"{n:02}", "count": 1, "gift": n} for n in range(20)]
    found = through(set[Frozen], lines, change)
    assert sorted(found, key=lambda line: line["sku"]) == [{**line, "count": 7} for line in lines]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not Allowing])
def test_old_code_does_not_see_them(kind):
    def look(flow):
        assert flow.value == kind(sku="a", count=1)
        assert "gift" not in repr(flow) + flow.model_dump_json()

    assert through(kind, A, look) == A


def test_a_tagged_union_keeps_its_member_even_where_a_key_is_named_like_the_tag():
    class Card(BaseModel, extra="forbid"):
        kind: Literal["card"]
        card: Forbidding

    class Cash(BaseModel, extra="forbid"):
        kind: Literal["cash"]

    saved = [{"kind": "card", "card": A, "fee": 1}, {"kind": "cash", "card": 2}]
    assert through(list[Annotated[Card | Cash, Field(discriminator="kind")]], saved) == saved


def test_a_key_that_a_step_deletes_from_a_dict_stays_deleted():
    assert through(dict[str, Any], A, lambda flow: flow.value.pop("gift")) == {"sku": "a", "count": 1}


def test_a_former_name_that_a_validator_reads_does_not_undo_the_steps_change():
    class Renamed(Ignoring):
        @model_validator(mode="before")
        @classmethod
        def rename(cls, data):
            return {**data, "count": data["quantity"]} if "quantity" in data else data

    saved = {"sku": "a", "quantity": 1, "gift": True}
    assert through(Renamed, saved, lambda flow: set_count(flow.value, 5)) == {"sku": "a", "count": 5, "gift": True}


def test_a_real_fault_beside_them_is_named():
    with pytest.raises(StateError, match=r"value\.count: Input should be a valid integer"):
        through(Forbidding, {**A, "count": "many"})


def test_a_run_of_new_code_comes_through_a_step_on_an_old_worker(sqlite_url):
    class GiftLine(Forbidding):
        gift: bool = False

    def deploy(line):
        flows = Orchestrator()

        @flows.register
        class Order(Flow):
            lines: list[line]

            @step
            def sort(self, ctx):
                self.lines.sort(key=lambda line: line.sku)

        return flows

    new, old = deploy(GiftLine), deploy(Forbidding)
    with Harness(new, sqlite_url):
        run = new.start("Order", state={"lines": [{"sku": "b", "gift": True}, {"sku": "a"}]})
    with Harness(old, sqlite_url) as h:
        lines = h.speedrun(run.id).result["lines"]
    assert [(line["sku"], line["gift"]) for line in lines] == [("a", False), ("b", True)]
