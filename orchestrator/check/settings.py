"""The `[tool.orchestrator.check]` table of `pyproject.toml`."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import click
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.errors import nearest

Level = Literal["error", "warning", "note", "off"]
SEVERITY = {"note": 1, "warning": 2, "error": 3}

DottedNames = list[Annotated[str, Field(pattern=r"^[\w*]+(\(\))?(\.[\w*]+(\(\))?)*$")]]

_SDKS = (
    "anthropic cohere google.genai google.generativeai groq langchain_anthropic langchain_openai "
    "litellm mistralai ollama openai together vertexai"
)


class WrongUsage(click.ClickException):
    """The settings or the baseline cannot be used. Nothing was checked."""

    exit_code = 2


class Settings(BaseModel):
    """What a project says about its check. Paths are relative to `root`, the folder of its settings."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("_", "-"))

    root: Path
    levels: dict[str, Level] = {}
    fail_on: Literal["error", "warning", "note"] = "error"
    exclude: list[str] = []
    baseline: str | None = None
    sdks: DottedNames = _SDKS.split()
    extend_sdks: DottedNames = []
    context_keys: list[str] = []
    writes: DottedNames = []
    gates: DottedNames = []
    audit: DottedNames = []
    needs_approval: DottedNames = []


def load_settings(config: Path | None, paths: Sequence[Path], rules: Collection[str]) -> Settings:
    """Reads `config`, or else the nearest table above the working folder, or else above the paths."""
    starts = (Path.cwd(), Path(os.path.commonpath([path.resolve() for path in paths])))
    nearby = [folder / "pyproject.toml" for start in starts for folder in (start, *start.parents)]
    files = [config.resolve()] if config else [file for file in nearby if os.path.isfile(file)]
    for file in files:
        table = _table(file)
        if table is not None:
            return _validate(table, file, rules)
    if config:
        raise WrongUsage(f"{config} has no [tool.orchestrator.check] table. Add one, or leave out --config.")
    around = [file.parent for file in files if starts[1].is_relative_to(file.parent)]
    return Settings(root=around[0] if around else starts[0])


def _table(file: Path) -> dict[str, Any] | None:
    try:
        table: Any = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise WrongUsage(f"{file} cannot be read as TOML in UTF-8: {error}") from None
    for key in ("tool", "orchestrator", "check"):
        if key not in table:
            return None
        table = table[key]
        if not isinstance(table, dict):
            raise WrongUsage(f"{file}: {key} must be a table, as in [tool.orchestrator.check].")
    return dict(table)


def _validate(table: dict[str, Any], file: Path, rules: Collection[str]) -> Settings:
    options = {str(field.alias) for field in Settings.model_fields.values()} - {"root", "levels"}
    where = f"{file}, [tool.orchestrator.check]"
    for key in table:
        if key not in options and key not in rules:
            hint = nearest(key, [*options, *rules]) or ' A level is set as in ORC004 = "off".'
            raise WrongUsage(f"{where}: {key!r} is neither a setting nor a rule.{hint}")
    levels = {key: table[key] for key in table if key in rules}
    try:
        return Settings.model_validate({**table, "root": file.parent, "levels": levels})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][1 if first["loc"][0] == "levels" else 0])
        is_name = first["type"] == "string_pattern_mismatch"
        remedy = 'Give a dotted name, such as "shop.payments.charge"' if is_name else first["msg"]
        raise WrongUsage(f"{where}: {key} cannot take {first['input']!r}. {remedy}.") from None
