"""Turns the errors that a user can mend into one line and an exit code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from orchestrator import errors
from orchestrator.display.text import line, safe


class Exit(IntEnum):
    REFUSED = 1
    USAGE = 2
    UNAVAILABLE = 3
    RUN_FAILED = 4
    RUN_CANCELLED = 5
    RUN_PAUSED = 6
    NOT_ENDED = 7
    INTERRUPTED = 130


_CODES: dict[type[Exception], Exit] = {
    errors.InvalidInput: Exit.USAGE,
    errors.DefinitionError: Exit.USAGE,
    errors.UnknownFlow: Exit.USAGE,
    errors.ConfigurationError: Exit.UNAVAILABLE,
    errors.DatabaseUnavailable: Exit.UNAVAILABLE,
    errors.SchemaError: Exit.UNAVAILABLE,
    errors.RunFailed: Exit.RUN_FAILED,
    errors.RunCancelled: Exit.RUN_CANCELLED,
    errors.RunPaused: Exit.RUN_PAUSED,
}
_EXTRAS = {
    "postgres": ("psycopg",),
    "mysql": ("pymysql",),
    "oracle": ("oracledb",),
    "redis": ("redis",),
    "django": ("django",),
    "pipelines": ("ruamel", "simpleeval", "httpx"),
    "server": ("fastapi", "starlette", "jinja2", "python_multipart", "sse_starlette", "uvicorn"),
    "metrics": ("prometheus_client",),
    "tracing": ("opentelemetry",),
}


class Failure(click.ClickException):
    """Ends a command with `Error: message` on stderr."""

    def __init__(self, message: object, code: Exit = Exit.USAGE) -> None:
        super().__init__(line(message))
        self.exit_code = int(code)  # type: ignore[misc]


def missing_extra(error: BaseException) -> Failure | None:
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    for extra, packages in _EXTRAS.items():
        if package in packages:
            remedy = f'Install celery-orchestrator with its `{extra}` extra; from a clone, pip install ".[{extra}]".'
            return Failure(f"This needs {package}, which is not installed. {remedy}", Exit.UNAVAILABLE)
    return None


@contextmanager
def in_one_line() -> Iterator[None]:
    try:
        yield
    except errors.OrchestratorError as error:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.REFUSED)
        raise Failure(error, code) from error
    except ModuleNotFoundError as error:
        if failure := missing_extra(error):
            raise failure from error
        raise
    except KeyboardInterrupt:
        raise Failure("Interrupted.", Exit.INTERRUPTED) from None
    except click.UsageError as error:
        # Click quotes the arguments that it cannot place, and one may be a URL.
        error.message = safe(error.message)  # type: ignore[misc]
        raise
    except Exception as error:
        from sqlalchemy.exc import DBAPIError  # here, since `check` needs no SQLAlchemy

        if isinstance(error, DBAPIError):
            raise Failure(f"The database refused: {error.orig}", Exit.UNAVAILABLE) from error
        raise
