"""What the workers of these tests load."""

from celery import Celery

from orchestrator import Orchestrator
from tests.display import reacting
from tests.web.console.shop import register

app = Celery("shop")
flows = reacting.register(register(Orchestrator(app)))
