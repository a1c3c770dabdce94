"""When a cron expression is due, above all when the clocks change."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from orchestrator.authoring.timetables import timetable

SPRING, AUTUMN = "2030-03-10", "2030-11-03"


def on_day(cron, day, zone="America/New_York"):
    times, zone = timetable(cron, None, None, zone), ZoneInfo(zone)
    moment = datetime.fromisoformat(day).replace(tzinfo=zone).astimezone(UTC) - timedelta(seconds=1)
    found = []
    while (moment := times.after(moment)).astimezone(zone).date().isoformat() == day:
        found.append(moment.astimezone(zone).strftime("%H:%M %Z"))
    return found


@pytest.mark.parametrize(
    ("cron", "spring", "autumn"),
    [
        ("30 1 * * *", ["01:30 EST"], ["01:30 EDT"]),
        ("30 2 * * *", ["03:00 EDT"], ["02:30 EST"]),
        ("0 16 * * *", ["16:00 EDT"], ["16:00 EST"]),
        ("0 2,3 * * *", ["03:00 EDT"], ["02:00 EST", "03:00 EST"]),
        (
            "*/30 1-2 * * *",
            ["01:00 EST", "01:30 EST", "03:00 EDT"],
            ["01:00 EDT", "01:30 EDT", "02:00 EST", "02:30 EST"],
        ),
        ("15 30 2 * * *", ["03:00 EDT"], ["02:30 EST"]),
    ],
)
def test_a_skipped_time_runs_right_after_the_change_and_a_repeated_one_once(cron, spring, autumn):
    assert (on_day(cron, SPRING), on_day(cron, AUTUMN)) == (spring, autumn)


@pytest.mark.parametrize("cron", ["30 * * * *", "30 0-23 * * *", "@hourly"])
def test_an_expression_for_every_hour_keeps_its_pace(cron):
    assert (len(on_day(cron, SPRING)), len(on_day(cron, AUTUMN))) == (23, 25)


def test_a_skipped_midnight_and_a_change_of_half_an_hour():
    assert on_day("@daily", "2030-03-10", "America/Havana") == ["01:00 CDT"]
    assert on_day("15 2 * * *", "2030-10-06", "Australia/Lord_Howe") == ["02:30 +11"]


def test_a_time_is_not_due_again_when_asked_during_the_repeated_hour():
    second_ten_past_one = datetime(2030, 11, 3, 6, 10, tzinfo=UTC)

    following = timetable("30 1 * * *", None, None, "America/New_York").after(second_ten_past_one)

    assert following == datetime(2030, 11, 4, 6, 30, tzinfo=UTC)


@pytest.mark.parametrize("cron", ["*/20 * * * *", "30 1,2 * * *", "0 9 * * MON-FRI", "0 0 L * *"])
def test_the_latest_missed_time_is_the_last_of_them_all(cron):
    times, chance = timetable(cron, None, None, "America/New_York"), random.Random(1)
    due = [times.after(datetime(2030, 10, 31, tzinfo=UTC))]
    while len(due) < 400:
        due.append(times.after(due[-1]))

    for now in [*due[:3], *(due[0] + (due[-1] - due[0]) * chance.random() for _ in range(20))]:
        assert times.latest(due[0], now) == max(time for time in due if time <= now)
