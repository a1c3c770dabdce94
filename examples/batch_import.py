"""A nightly import of suppliers' price lists, which fans out to a plain Celery task.

Each supplier drops a CSV file of `sku,cents` into IMPORT_FOLDER/<day>/. With CELERY_BROKER_URL and
ORCHESTRATOR_DATABASE set:

    orchestrator -A examples.batch_import migrate
    celery -A examples.batch_import worker
    orchestrator -A examples.batch_import start NightlyImport day=2030-01-08     # or wait for 02:30
"""

import csv
import os
import sqlite3
from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from celery import Celery

from orchestrator import Flow, Orchestrator, StepContext, StepResult, step

app = Celery("batch_import")
flows = Orchestrator(app, os.environ.get("ORCHESTRATOR_DATABASE", "sqlite:///orchestrator.db"))

FOLDER = Path(os.environ.get("IMPORT_FOLDER", "imports"))
NEW_YORK = ZoneInfo("America/New_York")


@app.task(autoretry_for=(sqlite3.OperationalError,), retry_backoff=True, max_retries=5, time_limit=600)
def import_file(name: str) -> int:
    """Load one price list and return its number of rows. Running it twice leaves the same prices."""
    path = FOLDER / name
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [(path.stem, row["sku"], int(row["cents"])) for row in csv.DictReader(file)]
    with closing(sqlite3.connect(FOLDER / "catalog.db")) as catalog, catalog:
        catalog.execute("CREATE TABLE IF NOT EXISTS prices (supplier, sku, cents, PRIMARY KEY (supplier, sku))")
        catalog.executemany("INSERT OR REPLACE INTO prices VALUES (?, ?, ?)", rows)
    return len(rows)


@flows.register
class NightlyImport(Flow):
    day: date
    files: list[str] = []

    @step(deadline=timedelta(hours=3))
    def find_files(self, ctx: StepContext) -> StepResult:
        self.files = sorted(f"{self.day}/{path.name}" for path in FOLDER.glob(f"{self.day}/*.csv"))
        if not self.files:
            return ctx.stay(timedelta(minutes=10))
        return ctx.done()

    @step
    def load(self, ctx: StepContext) -> StepResult:
        return ctx.spawn([import_file.s(name) for name in self.files], limit=4, on_error="collect")

    @step
    def report(self, ctx: StepContext) -> StepResult:
        rejected = {name: result.error for name, result in zip(self.files, ctx.results, strict=True) if not result.ok}
        if len(rejected) == len(self.files):
            return ctx.fail(f"No file could be loaded: {rejected}")
        return ctx.finish({"rows": sum(result.value for result in ctx.results if result.ok), "rejected": rejected})


def tonight(due: datetime) -> NightlyImport:
    return NightlyImport(day=due.astimezone(NEW_YORK).date())


flows.schedule(tonight, name="nightly-import", cron="30 2 * * *", timezone=NEW_YORK, catch_up=True)
