"""State comes back as it went in, or is refused by name."""

import enum
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, computed_field, field_validator

from orchestrator import Flow, Orchestrator, step
from orchestrator.errors import StateError
from orchestrator.testing import Harness


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel):
    sku: str


class GiftLine(Line):
    note: str


def carrier(flows, kind, seen, change=None):
    @flows.register
    class Carrier(Flow):
        value: kind

        @step
        def first(self, ctx):
            if change:
                self.value = change()

        @step
        def second(self, ctx):
            seen.append(self.value)

    return Carrier


def test_rich_values_come_back_on_every_database(flows, each, calls):
    class Everything(BaseModel):
        price: Decimal = Decimal("19.990")
        huge: int = 10**30
        fraction: float = 0.1 + 0.2
        blob: bytes = b"plain"
        when: datetime = datetime(2031, 11, 2, 1, 30, 0, 1, ZoneInfo("America/New_York"), fold=1)
        day: date = date(2031, 1, 2)
        gap: timedelta = timedelta(days=-1, microseconds=1)
        id: UUID = UUID(int=5)
        colour: Colour = Colour.RED
        pair: tuple[int, str] = (1, "a")
        tags: set[str] = {"a", "b"}
        by_number: dict[int, Line] = {2: Line(sku="b"), 1: Line(sku="a")}
        text: str = "NUL \0, emoji \U0001f600, 한국어, quote ' \" \\u0000 %s :name"

    sent = Everything()
    each.speedrun(flows.start(carrier(flows, Everything, calls)(value=sent)).id)
    [back] = calls
    assert back.when.timestamp() == sent.when.timestamp()
    assert back.model_dump(exclude={"when"}) == sent.model_dump(exclude={"when"})
    assert (str(back.price), list(back.by_number)) == ("19.990", [2, 1])


def test_any_bytes_come_back(flows, h, calls):
    h.speedrun(flows.start(carrier(flows, bytes, calls)(value=bytes(range(256)))).id)
    assert calls == [bytes(range(256))]


def test_any_json_value_comes_back():
    flows, seen = Orchestrator(), []
    flow = carrier(flows, Any, seen)
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10))
    def round_trip(value):
        h.speedrun(flows.start(flow(value=value)).id)
        assert repr(seen.pop()) == repr(value)

    with Harness(flows) as h:
        round_trip()


UNFAITHFUL = {
    "a decimal in Any": (dict[str, Any], lambda: {"price": Decimal("1.5")}),
    "a decimal that would come back as text": (str | Decimal, lambda: Decimal(2)),
    "a tuple in Any": (Any, lambda: (1, 2)),
    "a datetime in Any": (Any, lambda: datetime(2031, 1, 1, tzinfo=UTC)),
    "an enum of text in Any": (Any, lambda: Colour.RED),
    "integer keys in Any": (Any, lambda: {1: "a"}),
    "a subclass's extra fields": (Line, lambda: GiftLine(sku="a", note="b")),
    "infinity": (float, lambda: float("inf")),
    "not a number": (float, lambda: float("nan")),
    "an object": (Any, object),
    "a lone surrogate": (Any, lambda: "\ud800"),
}


@pytest.mark.parametrize("case", UNFAITHFUL)
def test_start_refuses_what_would_not_come_back(flows, h, calls, case):
    kind, make = UNFAITHFUL[case]
    with pytest.raises(StateError, match="value"):
        flows.start(carrier(flows, kind, calls)(value=make()))
    assert flows.runs() == []


@pytest.mark.parametrize("case", UNFAITHFUL)
def test_a_step_that_makes_it_pauses_with_the_last_good_state(flows, h, calls, case):
    kind, make = UNFAITHFUL[case]
    run = h.speedrun(flows.start(carrier(flows, kind | None, calls, make)(value=None)).id)
    assert (run.status, run.step, run.state) == ("paused", "first", {"value": None})
    assert "value" in run.reason


def test_a_validator_that_changes_its_value_again_is_refused(flows, h):
    @flows.register
    class Prefixed(Flow):
        code: str

        @field_validator("code")
        @classmethod
        def prefix(cls, code):
            return "x-" + code

        @step
        def only(self, ctx): ...

    with pytest.raises(StateError, match=r"Prefixed\.code would not come back"):
        flows.start(Prefixed(code="1"))


def test_assignments_are_validated_when_the_step_returns(flows, h, calls):
    values = iter(["three", "3"])
    run = h.speedrun(flows.start(carrier(flows, int, calls, lambda: next(values))(value=0)).id)
    assert run.status == "paused"
    assert "valid integer" in run.reason
    flows.resume(run.id)
    h.drain()
    assert calls == [3]


def test_changes_are_discarded_when_the_step_raises(flows, h):
    @flows.register
    class Appending(Flow):
        attempts: list[int] = []

        @step
        def only(self, ctx):
            self.attempts.append(ctx.attempt)
            if ctx.attempt == 1:
                raise ConnectionError

    assert h.speedrun(flows.start(Appending()).id).result == {"attempts": [2]}


def test_aliases_and_computed_fields_do_not_get_in_the_way(flows, h):
    @flows.register
    class Aliased(Flow):
        order_id: int = Field(alias="orderId")

        @computed_field
        @property
        def double(self) -> int:
            return self.order_id * 2

        @step
        def only(self, ctx):
            self.order_id = self.double

    assert h.speedrun(flows.start(Aliased(orderId=2)).id).result == {"order_id": 4}
    assert h.speedrun(flows.start("Aliased", state={"orderId": 3}).id).result == {"order_id": 6}


def test_starting_by_name_checks_the_state(flows, h, calls):
    carrier(flows, int, calls)
    with pytest.raises(StateError, match="Did you mean 'value'"):
        flows.start("Carrier", state={"valeu": 1})
