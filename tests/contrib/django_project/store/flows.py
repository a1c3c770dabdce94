import time
from pathlib import Path

from django.db.models import F, Value
from django.db.models.functions import Concat

from orchestrator import Flow, step
from store.celery import flows
from store.models import Line, Order


@flows.register
class Checkout(Flow):
    @step(wait_for="paid")
    def pay(self, ctx):
        pass


@flows.register
class Book(Flow):
    """Its first attempt writes, says so in a file, and then hangs."""

    marker: str

    @step(atomic=True)
    def book(self, ctx):
        Line.objects.create(text=f"attempt {ctx.attempt}")
        Order.objects.filter(pk=ctx.hero.pk).update(status=Concat(F("status"), Value("+")))
        if ctx.attempt == 1:
            Path(self.marker).touch()
            time.sleep(600)
