import json
import re
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from orchestrator.pipelines import Handlers, InvalidPipeline, Scope, json_schema, parse_pipeline
from orchestrator.pipelines.expressions.functions import FUNCTIONS
from orchestrator.pipelines.language.reading import read_yaml

PAGE = (Path(__file__).parents[2] / "docs/reference/pipelines.md").read_text(encoding="utf-8")


def blocks(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.fixture(scope="module")
def application():
    handlers = Handlers()
    namespace = {"flows": SimpleNamespace(handlers=handlers, handler=handlers.register)}
    for block in blocks("python"):
        exec(block, namespace)
    return namespace


def test_every_pipeline_is_valid_and_fits_the_schema(application):
    handlers = application["flows"].handlers
    validator = jsonschema.Draft202012Validator(json_schema(handlers))
    for block in blocks("yaml"):
        if not block.startswith("# Wrong"):
            parse_pipeline(block, handlers)
            validator.validate(read_yaml(block).data)


def test_the_wrong_pipeline_gets_the_faults_that_are_shown(handlers):
    (wrong,) = [block for block in blocks("yaml") if block.startswith("# Wrong")]
    with pytest.raises(InvalidPipeline) as caught:
        parse_pipeline(wrong, handlers)
    assert f"{caught.value}\n" in blocks("text")


def test_every_function_is_listed_and_gives_what_is_shown():
    rows = re.findall(r"^\| `(\$\{.*?\})` \| `(.*?)` \|", PAGE, re.MULTILINE)
    scope = Scope({}, datetime(2030, 1, 31, 9, tzinfo=UTC))
    assert len(rows) > 10
    assert [json.dumps(scope.render(text)) for text, _ in rows] == [shown for _, shown in rows]
    assert [name for name in FUNCTIONS if f"{name}(" not in PAGE] == []
