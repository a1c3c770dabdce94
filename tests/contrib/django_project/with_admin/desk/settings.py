"""Users are in the default database. Orders and flows are in another, and every request is atomic in both."""

import runpy
from pathlib import Path

# Importing `store` would make its Celery application the current one.
_given = runpy.run_path(str(Path(__file__).parents[2] / "store" / "settings.py"))["DATABASES"]["default"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:", "ATOMIC_REQUESTS": True},
    "sales": {**_given, "ATOMIC_REQUESTS": True},
}


class Router:
    def db_for_write(self, model, **_):
        return "sales" if model._meta.app_label == "desk" else "default"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **_):
        return (db == "sales") == (app_label == "desk")


DATABASE_ROUTERS = [Router()]
_CONTRIB = ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
INSTALLED_APPS = [*(f"django.contrib.{name}" for name in _CONTRIB), "orchestrator.contrib.django", "desk"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
SECRET_KEY = "only for these tests"
ROOT_URLCONF = "desk.urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = False
CELERY_BROKER_URL = "memory://"
