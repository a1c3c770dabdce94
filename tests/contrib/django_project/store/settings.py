import os

import pymysql
from sqlalchemy import make_url

pymysql.install_as_MySQLdb()

_url = make_url(os.environ["STORE_DATABASE"])
_backend = _url.get_backend_name()
DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{'sqlite3' if _backend == 'sqlite' else _backend}",
        "NAME": _url.database,
        "USER": _url.username or "",
        "PASSWORD": _url.password or "",
        "HOST": _url.host or "",
        "PORT": _url.port or "",
        "CONN_MAX_AGE": None,
        # Not the default, because it is the harder case.
        "OPTIONS": {"isolation_level": 3} if _backend == "postgresql" else {},
        "TEST": {"NAME": _url.database},
    }
}
INSTALLED_APPS = ["orchestrator.contrib.django", "store"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# Django's connection then speaks local time, which must not shift a run's.
USE_TZ = False
TIME_ZONE = "Asia/Tokyo"
CELERY_BROKER_URL = "memory://"
