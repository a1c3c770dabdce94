"""The drivers under test. TEST_OTHER_DRIVERS=1 puts psycopg2 and mysqlclient in place of psycopg and PyMySQL."""

import os

import sqlalchemy as sa

OTHERS = os.environ.get("TEST_OTHER_DRIVERS") == "1"
_DRIVERS = {"postgresql": "postgresql+psycopg2", "mysql": "mysql+mysqldb"} if OTHERS else {}


def with_driver(url):
    url = sa.make_url(url)
    return url.set(drivername=_DRIVERS.get(url.get_backend_name(), url.drivername))
