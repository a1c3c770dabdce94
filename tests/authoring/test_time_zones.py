"""A datetime comes back in its zone, so that adding a day to it is right across a clock change."""

import dataclasses
import json
from collections import deque
from datetime import UTC, datetime, time, timedelta, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from pydantic import BaseModel
from typing_extensions import TypedDict

from orchestrator import Event, Flow, Signal, step
from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.state import FlowCodec
from orchestrator.errors import StateError

BERLIN, PARIS = ZoneInfo("Europe/Berlin"), ZoneInfo("Europe/Paris")
EVE = datetime(2031, 3, 29, 9, tzinfo=BERLIN)  # the clocks go forward that night
REPEATED = datetime(2031, 10, 26, 2, 30, tzinfo=BERLIN, fold=1)
SKIPPED = datetime(2031, 3, 30, 2, 30, tzinfo=BERLIN)


class Visit(BaseModel, extra="forbid", frozen=True):
    at: datetime


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    at: datetime


class Span(TypedDict):
    start: datetime
    end: datetime


class Stamp(NamedTuple):
    at: datetime


def codec_for(kind):
    class Holder(Flow):
        value: kind

    return Holder, FlowCodec(Holder, 1, lambda: Bounds(10**6, 50))


@pytest.mark.parametrize("moment", [EVE, REPEATED, SKIPPED], ids=["plain", "repeated hour", "skipped hour"])
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (datetime | None, lambda at: at),
        (list[Visit], lambda at: [Visit(at=at)]),
        (set[Visit], lambda at: {Visit(at=at)}),
        (dict[str, Slot], lambda at: {"b": Slot(at), "a": Slot(at)}),
        (dict[datetime, int], lambda at: {at: 1}),
        (Span, lambda at: {"start": at, "end": at.replace(tzinfo=PARIS)}),
        (tuple[Stamp, frozenset[datetime], deque[datetime]], lambda at: (Stamp(at), frozenset([at]), deque([at]))),
    ],
    ids=["field", "list", "set", "dataclass", "key", "typed dict", "tuple"],
)
def test_the_zone_is_kept_at_any_depth(kind, make, moment):
    cls, codec = codec_for(kind)
    assert repr(codec.load(codec.dump(cls(value=make(moment))), 1).value) == repr(make(moment))


def test_equal_instants_keep_their_own_zones():
    cls, codec = codec_for(list[datetime])
    zones = [PARIS, timezone(timedelta(hours=1)), BERLIN, tz.gettz("Europe/Rome")]
    back = codec.load(codec.dump(cls(value=[EVE.replace(tzinfo=zone) for zone in zones])), 1).value
    assert [getattr(at.tzinfo, "key", None) for at in back] == ["Europe/Paris", None, "Europe/Berlin", "Europe/Rome"]


def test_a_time_of_day_keeps_its_zone():
    cls, codec = codec_for(time)
    assert codec.load(codec.dump(cls(value=time(9, tzinfo=BERLIN))), 1).value.tzinfo is BERLIN


def test_the_fields_are_stored_as_plain_json_and_code_that_ignores_zones_may_change_them():
    cls, codec = codec_for(list[datetime])
    assert codec.dump(cls(value=[EVE.astimezone(UTC)])) == '{"value":["2031-03-29T08:00:00Z"]}'

    stored = json.loads(codec.dump(cls(value=[EVE])))
    assert stored["value"] == ["2031-03-29T09:00:00+01:00"]
    stored["value"].insert(0, "2031-01-01T09:00:00+01:00")
    assert [getattr(at.tzinfo, "key", None) for at in codec.load(json.dumps(stored), 1).value] == [None, BERLIN.key]


def test_an_upgrade_sees_plain_state_and_a_renamed_field_keeps_its_zone():
    class New(Flow):
        due: datetime

        @classmethod
        def upgrade(cls, version, state):
            (value,) = state.values()
            return {"due": value}

    cls, codec = codec_for(datetime)
    assert FlowCodec(New, 2, lambda: Bounds(10**6, 50)).load(codec.dump(cls(value=EVE)), 1).due.tzinfo is BERLIN


def test_a_zone_that_this_machine_lacks_is_named():
    cls, codec = codec_for(datetime)
    with pytest.raises(StateError, match=r"'Europe/Atlantis' is unknown here.*tzdata"):
        codec.load(codec.dump(cls(value=EVE)).replace("Berlin", "Atlantis"), 1)


def test_a_day_later_is_the_same_hour_and_state_and_results_stay_plain(flows, h):
    @flows.register
    class Renewal(Flow):
        due: datetime

        @step
        def postpone(self, ctx):
            self.due += timedelta(days=1)

    @flows.register
    class Parent(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Renewal(due=EVE)])

        @step
        def join(self, ctx):
            return ctx.finish(ctx.results)

    parent = h.speedrun(flows.start(Parent()).id)
    (child,) = flows.runs(parent=parent.id)
    assert child.state == child.result == parent.result[0] == {"due": "2031-03-30T09:00:00+02:00"}


@pytest.mark.parametrize(("model", "payload"), [(Visit, Visit(at=EVE)), (Visit, {"at": EVE}), (datetime, EVE)])
def test_a_typed_signal_or_event_keeps_the_zone(flows, each, calls, model, payload):
    @flows.register
    class Booking(Flow):
        @step(wait_for=Signal("asked", model))
        def ask(self, ctx):
            calls.append(ctx.signal.payload)

        @step(wait_for=Event("moved", model=model, key=lambda flow: "k"))
        def move(self, ctx):
            calls.append(ctx.signal.payload)

    run = flows.start(Booking())
    flows.signal(run.id, "asked", payload)
    flows.publish("moved", payload, key="k")
    each.speedrun(run.id)
    assert [repr(getattr(seen, "at", seen)) for seen in calls] == [repr(EVE)] * 2
