"""Spans as the gateway uses them. These classes record nothing: `recording.py` has those that do.

Work that belongs to no request, such as a warm-up, has no current span and so is never recorded.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from ...api.errors import ServiceError

AttributeValue = str | bool | int | float | Sequence[str]
Attributes = Mapping[str, AttributeValue]

# A gateway that stops waits at most so long for the collector to take its last spans.
FLUSH_SECONDS = 3.0
# A free replica is granted sooner than this. Spans for that would be a third of tracing's cost.
SHORTEST_WAIT_SECONDS = 0.01


class Span:
    """A timed part of a request.

    In a `with` block it is the current span, also for the tasks that the block starts. It ends with
    the block, and notes the exception that ended it.
    """

    def child(self, name: str, attributes: Attributes | None = None) -> "Span":
        """Start a span for a part of this one's work."""
        return Span()

    def add_finished_child(self, name: str, seconds: float) -> None:
        """Add a span for a part that has just ended, and took so long."""

    def set(self, attributes: Attributes) -> None:
        """Add attributes."""

    def add_event(self, name: str, attributes: Attributes) -> None:
        """Note something that has just happened."""

    def fail(self, code: str, message: str = "") -> None:
        """Note that the work has not succeeded. The message is kept only with `log_prompts`."""

    def context_headers(self) -> dict[str, str]:
        """The W3C `traceparent` and `tracestate` under which other work continues the trace."""
        return {}

    def end(self) -> None:
        """Stop the span's clock."""

    def __enter__(self) -> Self:
        self._token = _current_span.set(self)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, ServiceError):
            self.fail(error.code, str(error))
        elif isinstance(error, asyncio.CancelledError):
            self.fail("CANCELLED")
        elif error is not None:
            self.fail(type(error).__name__)
        self.end()
        _current_span.reset(self._token)


class Tracer:
    """Starts the spans that have no parent in this process. `headers` may name one elsewhere."""

    is_on = False

    def request_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        """Start the span of a call that asks for outputs or submits a job."""
        return Span()

    def job_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        """Start the span of this gateway's work on a stored job."""
        return Span()

    async def close(self) -> None:
        """Send the spans that have ended, and record no more."""


_NO_SPAN = Span()
_current_span: ContextVar[Span] = ContextVar("current_span", default=_NO_SPAN)


def current_span() -> Span:
    return _current_span.get()


def child_span(name: str, attributes: Attributes | None = None) -> Span:
    """Start a child of the current span."""
    return current_span().child(name, attributes)


@contextmanager
def wait_span(name: str) -> Iterator[None]:
    """Give the current span a child for the wait in this block, unless that is very short."""
    started_at = time.monotonic()
    try:
        yield
    finally:
        seconds = time.monotonic() - started_at
        if seconds >= SHORTEST_WAIT_SECONDS:
            current_span().add_finished_child(name, seconds)
