import contextlib

import pytest
from desk.celery import flows
from django.test import Client

from orchestrator.contrib.django import databases
from orchestrator.testing import Harness
from orchestrator_stores.db.database import Database


@pytest.fixture
def h(db, monkeypatch):
    """The library has its own connections, as in production."""

    @contextlib.contextmanager
    def own(target, scratch, **options):
        with contextlib.closing(Database(databases.target_of("sales"), **options)) as database:
            yield database

    monkeypatch.setattr(flows.engine.integration, "testing", own)
    with Harness(flows) as harness:
        yield harness


@pytest.fixture
def staff(db, django_user_model):
    """Makes the browser of a member of staff who has these permissions."""
    from django.contrib.auth.models import Permission

    def staff(*permissions, name=None, superuser=False, **options):
        name = name or "-".join(["staff", *permissions])
        user = django_user_model.objects.create(username=name, is_staff=True, is_superuser=superuser)
        codenames = [each if "_" in each else f"{each}_run" for each in permissions]
        user.user_permissions.set([Permission.objects.get(codename=codename) for codename in codenames])
        client = Client(**options)
        client.force_login(user)
        return client

    return staff


@pytest.fixture
def support(staff):
    return staff("view", "operate", "patch", "erase", "change_order", "delete_order", name="support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.django_db(transaction="h" in item.fixturenames, databases="__all__"))
