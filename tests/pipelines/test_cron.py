from datetime import UTC, datetime, timedelta

import pytest
from celery.schedules import crontab

from orchestrator.errors import InvalidInput
from orchestrator.testing import Harness

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
PASS = "tasks: [{type: core/pass}]"


@pytest.mark.parametrize(
    "cron",
    [
        "0 9 * * SAT-SUN",
        "0 9 * * monday-saturday",
        "0 9 * * Tues,thursday,6-0",
        "0 22-2 * * *",
        "50-10/7 23-04/2 * * fri-mon",
        "0 9 28-2 november-FEB *",
    ],
)
def test_a_cron_expression_is_due_when_celerys_crontab_is(flows, cron):
    minute, hour, day, month, weekday = cron.split()
    theirs = crontab(minute, hour, day_of_week=weekday, day_of_month=day, month_of_year=month)
    days = [NOON.date() + timedelta(days=number) for number in range(1, 70)]
    expected = [
        datetime(date.year, date.month, date.day, hour, minute, tzinfo=UTC)
        for date in days
        if date.isoweekday() % 7 in theirs.day_of_week
        and date.day in theirs.day_of_month
        and date.month in theirs.month_of_year
        for hour in sorted(theirs.hour)
        for minute in sorted(theirs.minute)
    ]
    with Harness(flows, now=NOON):
        flows.pipelines.save("job", PASS, cron=cron, timezone="UTC")
        (schedule,) = flows._pipeline_schedules()
    times = [datetime(2030, 1, 1, 23, 59, 59, tzinfo=UTC)]
    for _ in expected:
        times.append(schedule.times.after(times[-1]))
    assert times[1:] == expected != []


def test_a_wrong_cron_expression_is_told_what_the_fields_take(flows, h):
    with pytest.raises(InvalidInput, match=r"hour \(0-23\)"):
        flows.pipelines.save("job", PASS, cron="0 25 * * *")
