"""Turns tracing on if the environment asks for it. Only then is OpenTelemetry imported."""

import logging

from .settings import read_settings
from .spans import Tracer

log = logging.getLogger(__name__)


def check_tracing() -> None:
    """Raise ConfigError if the environment's tracing settings are malformed."""
    read_settings()


def open_tracer(log_prompts: bool) -> Tracer:
    """Return the tracer that the environment asks for. Raises ConfigError."""
    settings = read_settings()
    if settings is None:
        return Tracer()
    try:
        from .recording import RecordingTracer
    except ModuleNotFoundError as error:
        # A platform may set these variables for every program, so this stops no server.
        log.warning(
            "nothing is traced, because %s is missing: "
            "install quadtone[tracing], or set OTEL_TRACES_EXPORTER=none",
            error.name,
        )
        return Tracer()
    return RecordingTracer(settings, log_prompts)
