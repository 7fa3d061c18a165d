from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunRequest(_message.Message):
    __slots__ = ("start", "snapshot_chunk", "pause")
    START_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_CHUNK_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    start: StartRun
    snapshot_chunk: bytes
    pause: bool
    def __init__(self, start: _Optional[_Union[StartRun, _Mapping]] = ..., snapshot_chunk: _Optional[bytes] = ..., pause: _Optional[bool] = ...) -> None: ...

class StartRun(_message.Message):
    __slots__ = ("key", "request", "source_address", "source_key", "adapters", "snapshot_size", "snapshot_interval", "model_id", "key_share")
    KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SOURCE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_KEY_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SIZE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
    key: str
    request: bytes
    source_address: str
    source_key: str
    adapters: _containers.RepeatedScalarFieldContainer[str]
    snapshot_size: int
    snapshot_interval: float
    model_id: str
    key_share: KeyShare
    def __init__(self, key: _Optional[str] = ..., request: _Optional[bytes] = ..., source_address: _Optional[str] = ..., source_key: _Optional[str] = ..., adapters: _Optional[_Iterable[str]] = ..., snapshot_size: _Optional[int] = ..., snapshot_interval: _Optional[float] = ..., model_id: _Optional[str] = ..., key_share: _Optional[_Union[KeyShare, _Mapping]] = ...) -> None: ...

class KeyShare(_message.Message):
    __slots__ = ("name", "share")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    name: str
    share: float
    def __init__(self, name: _Optional[str] = ..., share: _Optional[float] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("began", "resumed", "step", "snapshot_key", "ended", "failure", "missing")
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_KEY_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    began: RunBegan
    resumed: StepDone
    step: StepDone
    snapshot_key: str
    ended: RunEnded
    failure: Failure
    missing: MissingAdapters
    def __init__(self, began: _Optional[_Union[RunBegan, _Mapping]] = ..., resumed: _Optional[_Union[StepDone, _Mapping]] = ..., step: _Optional[_Union[StepDone, _Mapping]] = ..., snapshot_key: _Optional[str] = ..., ended: _Optional[_Union[RunEnded, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., missing: _Optional[_Union[MissingAdapters, _Mapping]] = ...) -> None: ...

class RunBegan(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StepDone(_message.Message):
    __slots__ = ("step", "steps", "cached_steps", "prediction_key")
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CACHED_STEPS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_KEY_FIELD_NUMBER: _ClassVar[int]
    step: int
    steps: int
    cached_steps: int
    prediction_key: str
    def __init__(self, step: _Optional[int] = ..., steps: _Optional[int] = ..., cached_steps: _Optional[int] = ..., prediction_key: _Optional[str] = ...) -> None: ...

class RunEnded(_message.Message):
    __slots__ = ("paused", "slowdowns", "revised_prompt")
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWNS_FIELD_NUMBER: _ClassVar[int]
    REVISED_PROMPT_FIELD_NUMBER: _ClassVar[int]
    paused: bool
    slowdowns: _containers.RepeatedScalarFieldContainer[str]
    revised_prompt: str
    def __init__(self, paused: _Optional[bool] = ..., slowdowns: _Optional[_Iterable[str]] = ..., revised_prompt: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class MissingAdapters(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class SwitchRequest(_message.Message):
    __slots__ = ("spec", "unload")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    spec: bytes
    unload: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, spec: _Optional[bytes] = ..., unload: _Optional[_Iterable[str]] = ...) -> None: ...

class SwitchResponse(_message.Message):
    __slots__ = ("share_loaded", "switched", "failure")
    SHARE_LOADED_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    share_loaded: float
    switched: Switched
    failure: Failure
    def __init__(self, share_loaded: _Optional[float] = ..., switched: _Optional[_Union[Switched, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Switched(_message.Message):
    __slots__ = ("model_id", "part", "held_parts", "source", "worker")
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    HELD_PARTS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    model_id: str
    part: str
    held_parts: _containers.RepeatedScalarFieldContainer[str]
    source: str
    worker: bytes
    def __init__(self, model_id: _Optional[str] = ..., part: _Optional[str] = ..., held_parts: _Optional[_Iterable[str]] = ..., source: _Optional[str] = ..., worker: _Optional[bytes] = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("size", "crc32", "chunk")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    size: int
    crc32: int
    chunk: bytes
    def __init__(self, size: _Optional[int] = ..., crc32: _Optional[int] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("lora", "limit", "keep", "chunk", "key_share", "largest")
    LORA_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    lora: bytes
    limit: int
    keep: _containers.RepeatedScalarFieldContainer[str]
    chunk: bytes
    key_share: KeyShare
    largest: int
    def __init__(self, lora: _Optional[bytes] = ..., limit: _Optional[int] = ..., keep: _Optional[_Iterable[str]] = ..., chunk: _Optional[bytes] = ..., key_share: _Optional[_Union[KeyShare, _Mapping]] = ..., largest: _Optional[int] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("failure_kind", "failure", "changed", "unused", "memory_bytes")
    FAILURE_KIND_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    failure_kind: str
    failure: str
    changed: _containers.RepeatedScalarFieldContainer[int]
    unused: _containers.RepeatedScalarFieldContainer[str]
    memory_bytes: int
    def __init__(self, failure_kind: _Optional[str] = ..., failure: _Optional[str] = ..., changed: _Optional[_Iterable[int]] = ..., unused: _Optional[_Iterable[str]] = ..., memory_bytes: _Optional[int] = ...) -> None: ...
