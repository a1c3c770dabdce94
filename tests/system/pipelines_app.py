"""An application whose handler notes each call, and hangs until it is released."""

import os
import time
from pathlib import Path

from celery import Celery

from orchestrator import Orchestrator

app = Celery("crashing")
flows = Orchestrator(app, lease=3, heartbeat=0.5, sweep_interval=0.2, resend_after=1)


@flows.handler("note")
def note(text: str, ctx, hang: bool = False) -> str:
    folder = Path(os.environ["NOTES"])
    with (folder / "calls").open("a") as calls:
        calls.write(f"{text} {ctx.idempotency_key}\n")
    while hang and not (folder / "released").exists():
        time.sleep(0.05)
    return text
