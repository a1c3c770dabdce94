"""Pipelines' ids, and the flow names that their runs have."""

from __future__ import annotations

import unicodedata
from pathlib import PurePath

from orchestrator.errors import InvalidInput
from orchestrator.pipelines.values import shown
from orchestrator_stores.reports.jobs import BRANCH, PREFIX

_LONGEST = 200


def _fits(char: str) -> bool:
    return char in "_.-" or unicodedata.category(char)[0] in "LMN"


def checked_id(given: object) -> str:
    """An id in the one encoding that is stored: macOS spells a Korean or accented file name in another."""
    text = unicodedata.normalize("NFC", given[: 5 * _LONGEST]) if isinstance(given, str) else ""
    if not (text.strip(".") and len(text) <= _LONGEST and all(map(_fits, text))):
        raise InvalidInput(
            f"{shown(given)} cannot be a pipeline's id. Use 1 to {_LONGEST} letters, digits, '_', '.' and '-'."
        )
    return text


def id_for(path: PurePath | str) -> str:
    """A valid id from a file's name.

    >>> id_for("flows/Month end.yaml")
    'Month-end'
    """
    stem = unicodedata.normalize("NFC", PurePath(path).stem)
    return "".join(char if _fits(char) else "-" for char in stem)[:_LONGEST].strip(".") or "pipeline"


def flow_name(pipeline_id: str, branch: int | None = None) -> str:
    """The flow of a pipeline's jobs, or of its branches that begin with the task of this number."""
    return f"{PREFIX}{pipeline_id}" if branch is None else f"{PREFIX}{pipeline_id}{BRANCH}{branch}"


def id_in(flow: str) -> str:
    return flow.removeprefix(PREFIX).partition(BRANCH)[0]


def is_job(flow: str) -> bool:
    return flow.startswith(PREFIX) and BRANCH not in flow


def is_branch(flow: str) -> bool:
    return flow.startswith(PREFIX) and BRANCH in flow
