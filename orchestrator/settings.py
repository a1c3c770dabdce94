"""Settings: keywords of `Orchestrator`, or `orchestrator_<name>` in Celery's configuration."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from orchestrator.errors import nearest
from orchestrator.validation import explain
from orchestrator_stores.errors import ConfigurationError

PREFIX = "orchestrator_"


def _as_seconds(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


Seconds = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0, lt=3e10)]


class Settings(BaseModel):
    """Durations are in seconds. docs/reference/settings.md explains each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    express: bool = True
    horizon: Seconds = 30
    lease: Seconds = 15
    heartbeat: Seconds = 3
    sweep_interval: Seconds = 1
    resend_after: Seconds = 5
    max_connections: int | None = Field(None, ge=3)
    max_recoveries: int = Field(3, ge=0)
    unknown_code_patience: Seconds = 600
    long_step: Seconds = 3600
    keep_events: Seconds = 86400
    retention: Seconds | None = None
    max_state_bytes: int = Field(8 * 2**20, gt=0)
    max_depth: int = Field(100, gt=0, le=190)  # pydantic's parser stops at 200
    max_children: int = Field(10_000, gt=0)
    max_stream_items: int = Field(100_000, gt=0)
    max_emit_bytes: int = Field(64 * 2**10, gt=0)
    max_pipeline_bytes: int = Field(2**20, gt=0)
    flower_url: str | None = Field(None, pattern=r"^(https?://|/)\S*$")

    @model_validator(mode="after")
    def _lease_outlasts_heartbeats(self) -> Self:
        if self.lease < 3 * self.heartbeat:
            raise ValueError("lease must be at least three times heartbeat, or healthy steps would be started twice")
        return self

    @property
    def settling(self) -> float:
        """How long living workers may need to renew their leases once the database is back."""
        return 2 * self.heartbeat + self.sweep_interval


def read_settings(given: Mapping[str, Any], conf: Any = None) -> Settings:
    """Keywords win over Celery's configuration, and that over `ORCHESTRATOR_<NAME>` in the environment."""
    values: dict[str, Any] = {}
    if conf is not None:
        known = [PREFIX + name for name in (*Settings.model_fields, "database")]
        for key in map(str.lower, conf.keys()):
            if key.removeprefix("celery_").startswith(PREFIX) and key.removeprefix("celery_") not in known:
                raise ConfigurationError(f"Celery's configuration has an unknown {key!r}.{nearest(key, known)}")
        values = {name: text for name in Settings.model_fields if (text := os.environ.get((PREFIX + name).upper()))}
        values |= {name: value for name in Settings.model_fields if (value := conf.get(PREFIX + name)) is not None}
    try:
        return Settings.model_validate({**values, **given})
    except ValidationError as error:
        raise ConfigurationError(f"A setting is wrong. {explain(error, Settings.model_fields)}") from None
