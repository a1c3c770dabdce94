"""The HTTP API and the console, as one ASGI application. Needs the `server` extra."""

try:
    from orchestrator.web.access import Loopback
    from orchestrator.web.app import create_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The console needs {error.name}. Install the `server` extra.", name=error.name
    ) from error

__all__ = ["Loopback", "create_app"]
