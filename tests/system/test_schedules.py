"""Schedules and retention as the sweepers of three real workers carry them out, on a clock that the test moves."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from orchestrator_stores import schedules
from tests.rig import eventually
from tests.system.cluster import cluster

NEW_YORK = ZoneInfo("America/New_York")
QUICK = {"pool": "threads", "env": {"ORCHESTRATOR_SWEEP_INTERVAL": "0.1"}}


@pytest.fixture
def site(tmp_path):
    with cluster(tmp_path) as running:
        yield running


def set_clock(site, moment):
    (site.folder / "next").write_text(moment.astimezone(UTC).isoformat())
    (site.folder / "next").replace(site.folder / "clock")


def handled(site):
    with site.flows.engine.database.connect() as connection:
        return schedules.read_all(connection)


def fired(site):
    found = {}
    for run in sorted(site.flows.runs(limit=None), key=lambda run: run.scheduled_for):
        found.setdefault(run.schedule, []).append(f"{run.scheduled_for.astimezone(NEW_YORK):%m-%d %H:%M %Z}")
    return found


def finished(site, count):
    eventually(lambda: site.flows.count(status="finished")[0]["count"], until=lambda found: found >= count)


def cross(site, noon, due_by):
    """`due_by` maps hours after noon to the number of runs that must have finished by then."""
    for hours, count in due_by.items():
        set_clock(site, noon.astimezone(UTC) + timedelta(hours=hours))
        finished(site, count)


def test_each_due_time_fires_once_across_both_clock_changes_and_a_winter_of_downtime(site):
    autumn, spring = datetime(2030, 11, 2, 12, tzinfo=NEW_YORK), datetime(2031, 3, 8, 12, tzinfo=NEW_YORK)
    set_clock(site, autumn)
    workers = site.setup.start_workers(3, **QUICK)
    eventually(lambda: len(handled(site)) == 4)
    cross(site, autumn, {4: 1, 13.5: 2, 14.5: 2, 15.5: 3, 29: 4, 48: 6})

    for worker in workers:
        worker.kill()
    set_clock(site, spring)
    for worker in workers:
        worker.start(wait=False)
    for worker in workers:
        worker.container.wait_until_ready()
    cross(site, spring, {0: 13, 4: 14, 13.5: 15, 14: 16, 14.5: 16, 27: 17, 48: 19})

    assert fired(site) == {
        "01:30": ["11-03 01:30 EDT", "11-04 01:30 EST", "03-08 01:30 EST", "03-09 01:30 EST", "03-10 01:30 EDT"],
        "02:30": ["11-03 02:30 EST", "11-04 02:30 EST", "03-08 02:30 EST", "03-09 03:00 EDT", "03-10 02:30 EDT"],
        "16:00": ["11-02 16:00 EDT", "11-03 16:00 EST", "03-07 16:00 EST", "03-08 16:00 EST", "03-09 16:00 EDT"],
        "monthly": ["12-01 00:00 EST", "01-01 00:00 EST", "02-01 00:00 EST", "03-01 00:00 EST"],
    }


def test_a_worker_deletes_ended_runs_under_the_retention_setting(site):
    flows = site.flows
    old, live = (flows.start("Report", delay=3600) for _ in range(2))
    flows.cancel(old.id)
    site.setup.start_worker(pool="threads", env={"ORCHESTRATOR_RETENTION": "0.001"})

    eventually(lambda: [run.id for run in flows.runs()] == [live.id])
