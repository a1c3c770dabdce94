"""Turns `name=value`, JSON and `@file` arguments into a state, a payload or a pipeline's inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import click
from pydantic import BaseModel, ValidationError

from orchestrator.authoring.definition import Definition
from orchestrator.authoring.descriptions import DescribedCodec
from orchestrator.authoring.options import Event, Signal
from orchestrator.authoring.schemas import description_in
from orchestrator.cli.failures import Failure
from orchestrator.client import exact_json

_PAIR = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_FORMS = """Write name=value, JSON such as '{"ok": true}', @FILE, or - for standard input."""


class Values:
    """Later arguments replace earlier ones. Errors quote no value, since it may be a redacted one."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._texts: dict[str, str] = {}
        self._document: Any = {} if arguments else None
        for number, argument in enumerate(arguments, 1):
            if pair := _PAIR.fullmatch(argument):
                self._texts[pair[1]] = pair[2]
                continue
            document = _document(argument, number)
            if isinstance(document, dict):
                self._document = self._named() | document
                self._texts = {name: text for name, text in self._texts.items() if name not in document}
            elif len(arguments) == 1:
                self._document = document
            else:
                raise Failure(f"Value {number} has no name. {_FORMS}")

    def as_inputs(self) -> dict[str, Any]:
        """Pairs stay text, as from a form: a pipeline declares the types of its inputs."""
        inputs: dict[str, Any] = exact_json.settle({**self._named(), **self._texts})
        return inputs

    def as_pipeline_inputs(self) -> dict[str, Any]:
        """As `as_inputs`, but a number keeps its spelling, so that a `string` input given 3.10 gets "3.10"."""
        from orchestrator.pipelines.language.inputs import WrittenNumber

        inputs = self.as_inputs()
        for name, value in inputs.items():
            if isinstance(value, float):
                inputs[name] = WrittenNumber(self._named()[name].text)
        return inputs

    def as_state(self, cls: type[BaseModel] | None = None) -> dict[str, Any]:
        state: dict[str, Any] = self._typed(self._named(), cls and partial(cls.model_validate, by_name=True))
        return state

    def as_fields(self, definition: Definition, saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Fields of a flow, with its code or without. `saved` has the others, for the model to see a whole state."""
        validate: Callable[[Any], Any]
        if isinstance(definition.codec, DescribedCodec):
            validate = definition.codec.model.typed
        else:
            validate = partial(definition.source.model_validate, by_name=True)
        fields: dict[str, Any] = self._typed(self._named(), lambda given: validate({**(saved or {}), **given}))
        return fields

    def as_payload(self, awaited: Signal | Event | None) -> Any:
        document = self._named() if self._texts else self._document
        if awaited is None or awaited.adapter is None:
            return self._typed(document, None)
        if described := description_in(awaited.model):
            return self._typed(document, described.typed)
        return self._typed(document, partial(awaited.adapter.validate_python, by_name=True))

    def _named(self) -> dict[str, Any]:
        if not isinstance(self._document, dict | None):
            raise Failure(f"The value has no name. {_FORMS}")
        return self._document or {}

    def _typed(self, document: Any, validate: Callable[[Any], Any] | None) -> Any:
        """JSON first, so that `ok=false` is false even in a field without a type; text where the model wants it."""
        if self._texts:
            document = document | {name: _json_or_text(text) for name, text in self._texts.items()}
        if validate is None:
            return exact_json.settle(document)
        for _ in range(2):
            try:
                return exact_json.settle(document, validate(document))
            except ValidationError as error:
                # A fault deep inside a list or an object is the user's to see.
                shallow = {item["loc"][0] for item in error.errors() if len(item["loc"]) == 1}
                for name, text in self._texts.items():
                    if name in shallow:
                        document[name] = text
        return exact_json.settle(document)


def _json_or_text(text: str) -> Any:
    try:
        return exact_json.parse(text)
    except (ValueError, RecursionError):
        return text


def _document(argument: str, number: int) -> Any:
    source, remedy = f"Value {number}", _FORMS
    content: str | bytes = argument
    try:
        if argument == "-" or argument.startswith("@"):
            path = argument.removeprefix("@")
            source = "Standard input" if path == "-" else path
            remedy = "It must hold one JSON value and nothing else: no comments, code fences or trailing commas."
            with click.open_file(path, "rb") as file:
                content = file.read()
            if not content.strip():
                raise Failure(f"{source} is empty.")
        document = exact_json.parse(content)
    except OSError as error:
        raise Failure(f"Cannot read {source}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Failure(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{source} is not JSON ({error}). {remedy}") from None
    exact_json.refuse_doubled_key(document, source)
    return document
