"""Keeps an HTTP request's `x-request-id`, and continues its caller's trace."""

from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api.request_ids import REQUEST_ID_HEADER, id_headers, using_caller_id
from ..credentials import Credentials
from ..tracing.incoming import Origin
from ..tracing.spans import Span, Tracer
from .guard import asks_for_outputs

LONGEST_PATH = 200  # characters, in a span


@dataclass
class KeepOrigin:
    """ASGI middleware round the whole application, so that it also sees every error's response."""

    app: ASGIApp
    tracer: Tracer
    credentials: Credentials

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = Origin.from_headers(headers.items())
        span = Span()
        if self._is_traced(scope, headers):
            attributes = {
                "http.request.method": scope["method"],
                "url.path": scope["path"][:LONGEST_PATH],
            }
            span = origin.request_span(self.tracer, attributes)

        async def send_with_ids(message: Message) -> None:
            if message["type"] == "http.response.start":
                response_headers = MutableHeaders(scope=message)
                server_id = response_headers.get(REQUEST_ID_HEADER)
                response_headers.update(id_headers(server_id, origin.caller_id))
                span.set({"http.response.status_code": message["status"]})
            await send(message)

        with using_caller_id(origin.caller_id), span:
            await self.app(scope, receive, send_with_ids)

    def _is_traced(self, scope: Scope, headers: Headers) -> bool:
        """Whoever has no key cannot fill the collector."""
        if not self.tracer.is_on or not asks_for_outputs(scope):
            return False
        return self.credentials.identify(headers.get("authorization", "")) is not None
