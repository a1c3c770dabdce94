"""What the workers of these tests load."""

import json
import os
import time

from celery import signals

from tests.system.shop import build

flows = build(None, None, json.loads(os.environ["SHOP_CONF"]), json.loads(os.environ["SHOP_SETTINGS"]))
app = flows.app

if delay := os.environ.get("SHOP_SLOW_RECEIPT"):  # as from a distant broker, which cannot keep a wide pool full
    signals.task_received.connect(lambda **_: time.sleep(float(delay)), weak=False)
