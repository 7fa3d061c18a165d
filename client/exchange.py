"""What both clients share: building a request, reading its stream, and when to try again."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import grpc

from ..api.object_path import ObjectPath
from ..api.object_store import StoreError
from ..api.options import FILES, MAX_SEED, OPTIONS
from ..api.request import given_files
from ..api.seeds import seed_from_field, seed_to_field
from ..protos.transport import LOAD_FAILED, MAX_REQUEST_BYTES, QUEUE_FULL
from ..protos.v1 import api_pb2
from ..protos.wire import Assembler, WireError
from .result import Output, Result

FIRST_CONTACT_PATIENCE = 5.0  # a server that has never answered is probably a wrong address
PATIENCE = 120.0  # one that has is probably being replaced
PAUSE = 0.25
LONGEST_TIMEOUT = 1e8  # seconds. gRPC takes a much later deadline for one that has passed
TOO_LARGE_FOR_PROXY = "status: 413"  # in gRPC's words for a reply that is HTTP's
MOST_RESTARTS = 10  # of a stream that had begun: the request itself may be what breaks it


class RequestError(grpc.RpcError):
    """A call that failed. `code()` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)

    def code(self) -> grpc.StatusCode:
        return self.args[0]

    def details(self) -> str:
        return self.args[1]

    @property
    def is_queue_full(self) -> bool:
        """Whether waiting may cure it. Running out of memory has the same status."""
        return self.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and QUEUE_FULL in self.details()

    def __str__(self) -> str:
        return self.details()


@dataclass(frozen=True)
class Progress:
    """Where one output is.

    While "paused", a running output has made way for another request. It waits at
    `queue_position` with `step` of its `steps` done, and then goes on from there.
    """

    index: int  # of the output
    # queued, loading (its model), encode, denoise, paused or decode. A job is in "storage" while
    # its key has no room for its results, and in "upload" while they go to the server's bucket.
    stage: str
    queue_position: int  # while queued or paused; 1 is next
    step: int
    steps: int
    request_id: str = ""  # as in the server's log
    seconds_left: float | None = None  # an estimate, from the first step on

    def __str__(self) -> str:
        if self.stage == "queued":
            return f"queued at position {self.queue_position}"
        if self.stage == "loading":
            return "loading the model"
        if self.stage == "storage":
            return "waiting for room: delete some of this key's jobs, or let them expire"
        if self.stage == "upload":
            return "writing the result to the server's bucket"
        text = self.stage
        if self.steps:
            text += f" {self.step}/{self.steps}"
        if self.stage == "paused" and self.queue_position:
            text += f", waiting at position {self.queue_position}"
        return text


@dataclass(frozen=True)
class Preview:
    index: int  # of the output
    step: int
    steps: int
    data: bytes = field(repr=False)  # a small JPEG file


OnProgress = Callable[[Progress], object]
OnPreview = Callable[[Preview], object]


def build_request(prompt: str, options: Mapping[str, Any]) -> api_pb2.GenerateRequest:
    """Build a request from the client's keywords, and read the files that are paths."""
    request = api_pb2.GenerateRequest()
    for name, given in {"prompt": prompt, **options}.items():
        if name not in OPTIONS:
            raise TypeError(f"unknown option '{name}'; choose from {', '.join(OPTIONS)}")
        value = _field_value(name, given)
        try:
            request.MergeFrom(api_pb2.GenerateRequest(**{name: value}))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be {value!r:.60}: {error}") from None
    _check_size(request)
    return request


def _field_value(name: str, value: object) -> Any:
    if OPTIONS[name].repeated and isinstance(value, str | bytes | os.PathLike | ObjectPath):
        value = [value]
    if name in FILES and isinstance(value, list | tuple):
        return [_read_if_path(name, file) for file in value]
    if name in FILES:
        return _read_if_path(name, value)
    if name == "seed" and isinstance(value, Integral):
        return _seed_field(int(value))
    if name == "use_lora" and isinstance(value, Mapping):
        return [f"{adapter}:{weight}" for adapter, weight in value.items()]
    return value


def _seed_field(seed: int) -> int:
    if seed < 0:  # the server would take it for a large seed
        message = f"seed is {seed}; it must be from 0 to {MAX_SEED}"
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message)
    try:
        return seed_to_field(seed)
    except ValueError as error:
        raise ValueError(f"seed cannot be {seed}: {error}") from None


def _check_size(request: api_pb2.GenerateRequest) -> None:
    """Name the largest field of a request that is too large. gRPC's own refusal would not."""
    if request.ByteSize() <= MAX_REQUEST_BYTES:
        return
    sizes = {name: sum(map(len, files)) for name, files in given_files(request).items()}
    for descriptor, value in request.ListFields():
        if isinstance(value, str):
            sizes[descriptor.name] = len(value)
    largest = max(sizes, key=lambda name: sizes[name])
    message = f"{largest} is too large, at {sizes[largest]} bytes"
    raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message)


def _read_if_path(name: str, given: object) -> object:
    if isinstance(given, ObjectPath):
        return _read_object(name, given)
    if not isinstance(given, str | os.PathLike):
        return given
    try:
        with Path(given).open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)  # its size is not asked for: a pipe has none
    except OSError as error:
        raise ValueError(f"{name}: cannot read {given}: {error.strerror}") from None
    if len(data) > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
        message = f"{name} is too large: {given} is over a whole request's limit of {limit}"
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message)
    return data


def _read_object(name: str, path: ObjectPath) -> bytes:
    try:
        return path.read_input(MAX_REQUEST_BYTES)
    except StoreError as error:
        if error.outage:
            raise
        raise ValueError(f"{name}: {error}") from None


def is_load_failure(message: str) -> bool:
    """Whether an UNAVAILABLE is about one model's files, while the server itself is well."""
    return message.startswith("model ") and LOAD_FAILED in message


def _read_progress(event: api_pb2.Progress) -> Progress:
    return Progress(
        index=event.index,
        stage=event.stage,
        queue_position=event.queue_position,
        step=event.step,
        steps=event.steps,
        request_id=event.request_id,
        seconds_left=event.seconds_left if event.HasField("seconds_left") else None,
    )


class Collector:
    """Gathers one stream of Generate, WatchJob or FetchJob."""

    def __init__(
        self, on_progress: OnProgress | None = None, on_preview: OnPreview | None = None
    ) -> None:
        self._on_progress = on_progress
        self._on_preview = on_preview
        self._outputs: list[tuple[api_pb2.Output, Assembler]] = []

    def add(self, response: Any) -> None:
        match response.WhichOneof("event"):
            case "progress" if self._on_progress:
                self._on_progress(_read_progress(response.progress))
            case "preview" if self._on_preview:
                event = response.preview
                self._on_preview(Preview(event.index, event.step, event.steps, event.data))
            case "job" if response.job.error_code:
                raise RequestError(grpc.StatusCode[response.job.error_code], response.job.error)
            case "output":
                header = response.output
                self._outputs.append((header, Assembler(header.size, header.crc32)))
            case "chunk":
                if not self._outputs:
                    raise WireError("data arrived before its header")
                _, assembler = self._outputs[-1]
                assembler.add(response.chunk)

    def result(self) -> Result:
        outputs = []
        for header, assembler in self._outputs:
            output = Output(
                data=assembler.finish(),
                format=header.format,
                seed=seed_from_field(header.seed),
                timings=dict(header.timings),
                request_id=header.request_id,
                cached_steps=header.cached_steps,
                model=header.model,
                revised_prompt=header.revised_prompt or None,
            )
            outputs.append(output)
        return Result(tuple(outputs))


@dataclass
class Peer:
    """The server that a client talks to. All of the client's calls share it."""

    address: str
    has_answered: bool = False


class Retry:
    """One call's retries. Only UNAVAILABLE is tried again, and only within the call's deadline."""

    def __init__(self, peer: Peer, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout is not a number")
        self._peer = peer
        self._deadline: float | None = None
        if timeout is not None and timeout <= LONGEST_TIMEOUT:
            self._deadline = time.monotonic() + timeout
        self._failing_since: float | None = None
        self._restarts = 0

    @property
    def remaining(self) -> float | None:
        """Seconds until the deadline, if there is one."""
        if self._deadline is None:
            return None
        return max(0.0, self._deadline - time.monotonic())

    def record_response(self) -> None:
        self._peer.has_answered = True
        self._failing_since = None

    def pause_after(self, error: grpc.RpcError | WireError) -> float:
        """Return the seconds to wait before the next attempt, or raise RequestError."""
        if isinstance(error, WireError):
            message = f"the result was damaged on the way: {error}"
            raise RequestError(grpc.StatusCode.DATA_LOSS, message) from None
        code = error.code()
        details = error.details() or ""
        if code == grpc.StatusCode.UNKNOWN and TOO_LARGE_FOR_PROXY in details:
            message = (
                f"a proxy before {self._peer.address} refused the request as too large. "
                "Raise its limit (in nginx, client_max_body_size), or send smaller pictures"
            )
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message) from None
        if code == grpc.StatusCode.CANCELLED and details in ("", code.name):
            # The call arrived as the server began to stop.
            code = grpc.StatusCode.UNAVAILABLE
        # Each new attempt to load would report progress, and so renew our patience.
        if code != grpc.StatusCode.UNAVAILABLE or is_load_failure(details):
            raise RequestError(code, details or code.name) from None

        if self._failing_since is None:
            self._failing_since = time.monotonic()
            self._restarts += 1
        patience = PATIENCE if self._peer.has_answered else FIRST_CONTACT_PATIENCE
        is_out_of_patience = time.monotonic() - self._failing_since > patience
        is_out_of_time = self.remaining is not None and self.remaining < PAUSE
        if self._restarts > MOST_RESTARTS or is_out_of_patience or is_out_of_time:
            raise RequestError(code, f"{self._peer.address} is not available: {details}") from None
        return PAUSE
