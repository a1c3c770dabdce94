"""What the workers load."""

import json
import logging
import os

from tests.chaos.bank import build

# A line for each task would make a long storm's logs hundreds of megabytes.
for name in ("celery.app.trace", "celery.worker.strategy", "orchestrator"):
    logging.getLogger(name).setLevel(logging.WARNING)

app = build(None, None, json.loads(os.environ["BANK_SETTINGS"])).app
