"""Making an Orchestrator, and its settings."""

import subprocess
import sys
from datetime import timedelta

import pytest
from celery import Celery

import orchestrator
from orchestrator import Orchestrator
from orchestrator_stores.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from tests.rig import free_port


@pytest.fixture
def app():
    return Celery(set_as_current=False)


def test_an_app_without_a_database_is_an_error(app):
    with pytest.raises(ConfigurationError, match="needs a database that all of its workers share"):
        Orchestrator(app)


def test_nothing_is_opened_or_changed_until_it_is_used(app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(app.conf)
    Orchestrator(app, f"postgresql://127.0.0.1:{free_port()}/shop")
    embedded = Orchestrator()
    assert (dict(app.conf), list(tmp_path.iterdir())) == (before, [])
    assert embedded.runs() == []
    assert (tmp_path / "orchestrator.db").exists()


def test_keywords_win_over_celerys_configuration_and_that_over_the_environment(app, monkeypatch):
    for name in ("HORIZON", "LEASE", "LONG_STEP"):
        monkeypatch.setenv(f"ORCHESTRATOR_{name}", "11")
    flows = Orchestrator(app, "sqlite:///unused.db", horizon=timedelta(seconds=33))
    app.conf.update(orchestrator_horizon=22, orchestrator_lease=22)
    settings = flows.engine.settings
    assert (settings.horizon, settings.lease, settings.long_step) == (33, 22, 11)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retension": 5}, "Did you mean 'retention'"),
        ({"retention": 0}, "greater than 0"),
        ({"lease": 5}, "three times heartbeat"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        Orchestrator(**settings)


def test_a_mistyped_setting_in_celerys_configuration_is_named(app):
    app.conf.orchestrator_leese = 20
    with pytest.raises(ConfigurationError, match="Did you mean 'orchestrator_lease'"):
        Orchestrator(app, "sqlite:///unused.db").engine.settings  # noqa: B018


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_unreachable_database_is_named_without_its_password(scheme):
    flows = Orchestrator(database=f"{scheme}://shop:hunter2@127.0.0.1:{free_port()}/shop")
    with pytest.raises(DatabaseUnavailable, match=r"shop:\*\*\*@127") as raised:
        flows.runs()
    assert "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("url", ["shop:hunter2", "redis://:hunter2@localhost", "postgresql://a:hunter2@x@localhost/b"])
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigurationError) as raised:
        Orchestrator(database=url).runs()
    assert "hunter2" not in str(raised.value)


def test_a_server_database_is_never_migrated_unasked(postgres_url):
    flows = Orchestrator(database=postgres_url)
    with pytest.raises(SchemaError, match="orchestrator migrate"):
        flows.runs()
    flows.migrate()
    assert flows.runs() == []


def test_every_export_resolves_and_is_documented():
    assert [name for name in orchestrator.__all__ if not getattr(orchestrator, name).__doc__] == []


def test_the_core_loads_no_optional_package():
    optional = {"django.db", "fastapi", "ruamel", "simpleeval", "alembic", "prometheus_client", "opentelemetry"}
    script = "import sys, orchestrator; orchestrator.Orchestrator(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not optional & set(loaded.split())
