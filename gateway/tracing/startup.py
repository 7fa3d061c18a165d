"""Turns tracing on if the environment asks for it. Only then is OpenTelemetry imported."""

from collections.abc import Callable

from ...api.config import ConfigError
from .settings import TracingSettings, read_settings
from .spans import Tracer


def check_tracing() -> None:
    """Raise ConfigError if the environment asks for tracing that a gateway could not do."""
    if read_settings() is not None:
        _import_recording_tracer()


def open_tracer(log_prompts: bool) -> Tracer:
    """Return the tracer that the environment asks for. Raises ConfigError."""
    settings = read_settings()
    if settings is None:
        return Tracer()
    tracer_class = _import_recording_tracer()
    return tracer_class(settings, log_prompts)


def _import_recording_tracer() -> Callable[[TracingSettings, bool], Tracer]:
    try:
        from .recording import RecordingTracer
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"the OTEL_ variables ask for tracing, which needs {error.name}: "
            "install quadtone[tracing], or set OTEL_TRACES_EXPORTER=none"
        ) from None
    return RecordingTracer
