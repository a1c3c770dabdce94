import pytest

from orchestrator_stores.db.database import Database
from tests import rig


@pytest.fixture(params=["postgres", "mysql"])
def server_url(request):
    with rig.DATABASES[request.param]() as url:
        yield url


@pytest.fixture
def open_database(request):
    """Make a `Database` that is closed after the test."""

    def make(target, **options):
        database = Database(target, **options)
        request.node.addfinalizer(database.close)
        return database

    return make
