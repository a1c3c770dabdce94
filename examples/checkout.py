"""An order's way from payment to parcel, with a provider that drops a connection and a short wait before shipping.

python examples/checkout.py                        embedded, on a temporary database
celery -A examples.checkout worker                 on real workers, with CELERY_BROKER_URL and
orchestrator -A examples.checkout start Checkout order_id=1042         ORCHESTRATOR_DATABASE set
"""

import tempfile
import time
from decimal import Decimal

from orchestrator import Flow, NonRetryable, Orchestrator, Retry, StepContext, StepResult, step
from orchestrator.app import app, flows

__all__ = ["Checkout", "app", "flows"]

CARD_LIMIT = Decimal(1000)


@flows.register
class Checkout(Flow):
    order_id: int
    total: Decimal = Decimal("59.90")
    packing_seconds: float = 0.5
    reservation: str | None = None
    charge_id: str | None = None
    tracking: str | None = None

    @step
    def reserve_stock(self, ctx: StepContext) -> None:
        self.reservation = f"stock-{self.order_id}"

    @reserve_stock.compensate
    def release_stock(self, ctx: StepContext) -> None:
        self.reservation = None

    @step(retry=Retry(max_retries=3, delay=1, backoff=2, then="fail"), timeout=30)
    def charge(self, ctx: StepContext) -> None:
        self.charge_id = charge_card(self.total, key=ctx.idempotency_key, flaky=ctx.attempt == 1)

    @step
    def pack(self, ctx: StepContext) -> None:
        time.sleep(self.packing_seconds)  # orchestrator: ignore[ORC001] stands in for real work

    # The customer's time to change their mind. No worker is held meanwhile, so it could as well be a day.
    @step(delay=2)
    def ship(self, ctx: StepContext) -> StepResult:
        self.tracking = f"parcel-{self.order_id}"
        return ctx.finish({"charge_id": self.charge_id, "tracking": self.tracking})


def charge_card(total: Decimal, *, key: str, flaky: bool) -> str:
    """Stands in for a payment provider, which answers a repeated key with the same charge."""
    if flaky:
        raise ConnectionError("the payment provider closed the connection")
    if total > CARD_LIMIT:
        raise NonRetryable("the card was declined")
    return f"ch_{key.replace('-', '')[:12]}"


def demo() -> None:
    with tempfile.TemporaryDirectory() as folder:
        embedded = Orchestrator(database=f"sqlite:///{folder}/shop.db")
        embedded.register(Checkout)
        with embedded.worker():
            run = embedded.start(Checkout(order_id=1042))
            print(f"Checkout of order 1042, on an embedded Celery worker and SQLite\nRun {run.id}\n")
            follow(embedded, run.id)
            print(f"\nResult: {embedded.result(run.id)}")
    print("\nNext: docs/quickstart.md runs a flow on real workers, and kills one.")


def follow(flows: Orchestrator, run_id: str) -> None:
    """Print the run's history as it is written."""
    run, after, going = flows.get(run_id), None, True
    while going:
        time.sleep(0.05)
        going = flows.get(run_id).status in ("ready", "running")
        for entry in flows.history(run_id, after=after):
            if entry.ended_at:
                seconds, after = (entry.ended_at - run.created_at).total_seconds(), entry.id
                note = entry.error or ""
                print(f"{seconds:5.1f}s  {entry.step:<13}  try {entry.attempt}  {entry.outcome:<8}  {note}".rstrip())


if __name__ == "__main__":
    demo()
