import pytest

from tests.system.deployment import Site


@pytest.fixture
def make_site(request, tmp_path):
    def make(broker, database_url, **options):
        site = Site(broker, database_url, tmp_path, **options)
        request.node.addfinalizer(site.teardown)  # before the broker and the database go
        return site

    return make


@pytest.fixture
def site(make_site, redis_server, postgres_url):
    return make_site(redis_server, postgres_url)
