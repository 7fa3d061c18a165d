"""Passes OpenTelemetry's warnings on to our log, at a rate that a dead collector cannot raise."""

import logging
import math
import time

from ...api.logs import one_line

log = logging.getLogger(__name__)

QUIET_SECONDS = 300.0
LONGEST_MESSAGE = 500  # bytes
# These loggers warn of a caller's malformed `traceparent` or `tracestate`, which is just ignored.
CALLERS_FAULTS = "opentelemetry.trace."


class SdkLogHandler(logging.Handler):
    """Logs a warning, and then drops that logger's further ones for `QUIET_SECONDS`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until: dict[str, float] = {}  # by the logger's name

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(CALLERS_FAULTS):
            return
        now = time.monotonic()
        if now < self._quiet_until.get(record.name, -math.inf):
            return
        self._quiet_until[record.name] = now + QUIET_SECONDS
        log.warning("tracing: %s", one_line(record.getMessage(), LONGEST_MESSAGE))


def capture_sdk_log() -> None:
    logger = logging.getLogger("opentelemetry")
    logger.handlers = [SdkLogHandler()]
    logger.propagate = False
