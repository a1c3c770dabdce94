import os

from celery import Celery

from orchestrator import Orchestrator

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "desk.settings")
app = Celery("desk")
app.config_from_object("django.conf:settings", namespace="CELERY")
flows = Orchestrator(app, django="sales")
