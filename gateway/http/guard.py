"""The checks that every HTTP request passes before its body is read: origin, token and size."""

import asyncio
import ipaddress
import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api.config import Config
from ...api.errors import ClientStalled, Forbidden, ServiceError, UploadTooLarge
from ...protos.transport import MAX_REQUEST_BYTES
from ..connections import Connection
from ..credentials import Credentials
from ..service import Service
from ..uploads import SMALL_REQUEST_BYTES, UploadDeadline
from .errors import error_response
from .fields import Fields

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src blob:; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


@dataclass
class Guard:
    """ASGI middleware that authenticates a request, and turns any ServiceError into a response.

    The routes find the caller in `request.state.caller`.
    """

    app: ASGIApp
    service: Service
    credentials: Credentials
    config: Config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = _normalized(scope)
        exchange = _Exchange(receive, send, self.service, self.config.send_timeout)
        try:
            with closing(exchange):
                if _is_public(scope["path"]):
                    await self.app(scope, exchange.receive, exchange.send)
                else:
                    await self._serve_caller(scope, exchange)
        except ClientDisconnect:
            pass
        except ServiceError as error:
            if not exchange.response_started:
                response = error_response(error, Fields.model_fields)
                await response(scope, receive, exchange.send)

    async def _serve_caller(self, scope: Scope, exchange: "_Exchange") -> None:
        """Authenticate a request, and run it within its caller's shares."""
        headers = Headers(scope=scope)
        self._check_site(headers)
        caller = self.credentials.authenticate(headers.get("authorization", ""))
        scope.setdefault("state", {})["caller"] = caller
        connection: Connection = scope["connection"]
        connection.key = exchange.key = caller.name
        try:
            async with self.service.calls.open(caller.name):
                connection.has_call = True
                exchange.goes_to_disk = _is_lora_upload(scope)
                exchange.reserve(int(headers.get("content-length", 0)))
                await self.app(scope, exchange.receive, exchange.send)
        except ServiceError as error:
            if asks_for_outputs(scope):
                self.service.record_refusal(error, caller)
            raise

    def _check_site(self, headers: Headers) -> None:
        """Refuse the calls that another site's page makes through a user's browser."""
        if _is_cross_origin(headers):
            raise Forbidden(
                "another site's page may not call this server; call it from that site's own server"
            )
        if self.credentials.required or self.config.allow_unauthenticated:
            return
        host = headers.get("host", "")
        if not _is_safe_from_dns_rebinding(host):
            raise Forbidden(
                "a server with no token answers only as localhost or by its address, "
                f"not as '{host:.60}'. Give it a token, or pass --allow-unauthenticated"
            )


def asks_for_outputs(scope: Scope) -> bool:
    """Whether a call is a request or submits a job, unlike one that reads or cancels."""
    return scope["method"] == "POST" and not scope["path"].endswith("/cancel")


def _normalized(scope: Scope) -> Scope:
    """Have the routes see HEAD as GET, and no slash at the end of a path.

    uvicorn keeps its own scope, and so still sends no body after HEAD. A redirect to the path
    without its slash would name the wrong scheme and host behind a proxy.
    """
    scope = dict(scope)
    if scope["method"] == "HEAD":
        scope["method"] = "GET"
    if scope["path"].startswith("/v1/"):
        scope["path"] = scope["path"].rstrip("/")
    return scope


def _is_public(path: str) -> bool:
    """Whether the path needs no token. Those are the health check and the page's own files."""
    return path in ("/", "/health") or path.startswith("/static/")


def _is_lora_upload(scope: Scope) -> bool:
    return bool(scope["method"] == "PUT" and scope["path"].startswith("/v1/loras/"))


def _is_cross_origin(headers: Headers) -> bool:
    # Sec-Fetch-Site is right even behind a proxy that changes Host. But browsers send it only to
    # HTTPS addresses and to localhost.
    site = headers.get("sec-fetch-site")
    if site:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    if origin:
        return origin.partition("://")[2] != headers.get("host", "")
    return False


def _is_safe_from_dns_rebinding(host: str) -> bool:
    """Whether a Host header is an IP address or localhost.

    Any other name could be one that another site has pointed at this machine. That site's page
    would then count as the same origin.
    """
    if host.startswith("["):  # an IPv6 address
        name = host[1:].partition("]")[0]
    else:
        name = host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower().rpartition(".")[2] == "localhost"
    return True


class _Exchange:
    """Wraps one request's ASGI `receive` and `send`.

    It counts the body against the budget for uploads, and gives up on a client that stalls.
    """

    def __init__(self, receive: Receive, send: Send, service: Service, timeout: float) -> None:
        self.key = ""  # the caller's, once that is known
        self.response_started = False
        self.goes_to_disk = False  # such a body takes no memory, and its route limits its size
        self._receive = receive
        self._send = send
        self._service = service
        self._timeout = timeout
        self._deadline = UploadDeadline(timeout)
        self._reservations = ExitStack()
        self._reserved_bytes = 0
        self._received_bytes = 0
        self._body_is_complete = False

    def reserve(self, size: int) -> None:
        """Hold `size` bytes of the budget in all, until `close`."""
        if self.goes_to_disk:
            return
        if size > MAX_REQUEST_BYTES:
            raise UploadTooLarge(f"the body is larger than the limit of {MAX_REQUEST_BYTES} bytes")
        if size > self._reserved_bytes:
            reservation = self._service.uploads.hold(self.key, size, self._reserved_bytes)
            self._reservations.enter_context(reservation)
            self._reserved_bytes = size

    def close(self) -> None:
        self._reservations.close()

    async def receive(self) -> Message:
        started_at = time.monotonic()
        timeout: float | None = self._deadline.seconds_left
        if self._body_is_complete:  # all that can still come is a disconnect
            timeout = None
        try:
            async with asyncio.timeout(timeout):
                message = await self._receive()
        except TimeoutError:
            raise ClientStalled("the client stopped sending") from None

        self._body_is_complete = not message.get("more_body", False)
        size = len(message.get("body", b""))
        self._deadline.record(size, time.monotonic() - started_at)
        self._received_bytes += size
        # A chunked body states no size, so its reservation grows in steps as it arrives.
        if self._received_bytes > self._reserved_bytes:
            steps = math.ceil(self._received_bytes / SMALL_REQUEST_BYTES)
            self.reserve(steps * SMALL_REQUEST_BYTES)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.response_started = True
            headers = MutableHeaders(scope=message)
            headers.update(SECURITY_HEADERS)
            if self._service.draining:
                headers["connection"] = "close"
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            raise ClientStalled("the client stopped reading") from None
