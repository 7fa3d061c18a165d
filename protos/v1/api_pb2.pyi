from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "negative_prompt", "seed", "steps", "width", "height", "frames", "guidance", "guidance_2", "flow_shift", "max_sequence_length", "first_frame", "last_frame", "count", "use_lora", "format", "cache", "image", "mask", "strength", "scheduler", "previews", "priority", "output_width", "output_height", "long_prompt", "stg_scale", "model", "precise_steps", "control", "control_strength", "control_mode", "upsample", "enhance", "video", "audio", "embed_prompt", "aspect_ratio", "boundary_ratio", "background", "generate_sound", "output_compression")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_PROMPT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_2_FIELD_NUMBER: _ClassVar[int]
    FLOW_SHIFT_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    FIRST_FRAME_FIELD_NUMBER: _ClassVar[int]
    LAST_FRAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    USE_LORA_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    STRENGTH_FIELD_NUMBER: _ClassVar[int]
    SCHEDULER_FIELD_NUMBER: _ClassVar[int]
    PREVIEWS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_WIDTH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    LONG_PROMPT_FIELD_NUMBER: _ClassVar[int]
    STG_SCALE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PRECISE_STEPS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    CONTROL_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    CONTROL_MODE_FIELD_NUMBER: _ClassVar[int]
    UPSAMPLE_FIELD_NUMBER: _ClassVar[int]
    ENHANCE_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    EMBED_PROMPT_FIELD_NUMBER: _ClassVar[int]
    ASPECT_RATIO_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_RATIO_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    GENERATE_SOUND_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    negative_prompt: str
    seed: int
    steps: int
    width: int
    height: int
    frames: int
    guidance: float
    guidance_2: float
    flow_shift: float
    max_sequence_length: int
    first_frame: bytes
    last_frame: bytes
    count: int
    use_lora: _containers.RepeatedScalarFieldContainer[str]
    format: str
    cache: str
    image: _containers.RepeatedScalarFieldContainer[bytes]
    mask: bytes
    strength: float
    scheduler: str
    previews: int
    priority: str
    output_width: int
    output_height: int
    long_prompt: str
    stg_scale: float
    model: str
    precise_steps: str
    control: bytes
    control_strength: float
    control_mode: str
    upsample: bool
    enhance: bool
    video: _containers.RepeatedScalarFieldContainer[bytes]
    audio: _containers.RepeatedScalarFieldContainer[bytes]
    embed_prompt: bool
    aspect_ratio: str
    boundary_ratio: float
    background: str
    generate_sound: bool
    output_compression: int
    def __init__(self, prompt: _Optional[str] = ..., negative_prompt: _Optional[str] = ..., seed: _Optional[int] = ..., steps: _Optional[int] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., frames: _Optional[int] = ..., guidance: _Optional[float] = ..., guidance_2: _Optional[float] = ..., flow_shift: _Optional[float] = ..., max_sequence_length: _Optional[int] = ..., first_frame: _Optional[bytes] = ..., last_frame: _Optional[bytes] = ..., count: _Optional[int] = ..., use_lora: _Optional[_Iterable[str]] = ..., format: _Optional[str] = ..., cache: _Optional[str] = ..., image: _Optional[_Iterable[bytes]] = ..., mask: _Optional[bytes] = ..., strength: _Optional[float] = ..., scheduler: _Optional[str] = ..., previews: _Optional[int] = ..., priority: _Optional[str] = ..., output_width: _Optional[int] = ..., output_height: _Optional[int] = ..., long_prompt: _Optional[str] = ..., stg_scale: _Optional[float] = ..., model: _Optional[str] = ..., precise_steps: _Optional[str] = ..., control: _Optional[bytes] = ..., control_strength: _Optional[float] = ..., control_mode: _Optional[str] = ..., upsample: _Optional[bool] = ..., enhance: _Optional[bool] = ..., video: _Optional[_Iterable[bytes]] = ..., audio: _Optional[_Iterable[bytes]] = ..., embed_prompt: _Optional[bool] = ..., aspect_ratio: _Optional[str] = ..., boundary_ratio: _Optional[float] = ..., background: _Optional[str] = ..., generate_sound: _Optional[bool] = ..., output_compression: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("progress", "output", "chunk", "preview")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    output: Output
    chunk: bytes
    preview: Preview
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., chunk: _Optional[bytes] = ..., preview: _Optional[_Union[Preview, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("index", "stage", "queue_position", "step", "steps", "request_id", "seconds_left")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_POSITION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    index: int
    stage: str
    queue_position: int
    step: int
    steps: int
    request_id: str
    seconds_left: float
    def __init__(self, index: _Optional[int] = ..., stage: _Optional[str] = ..., queue_position: _Optional[int] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., request_id: _Optional[str] = ..., seconds_left: _Optional[float] = ...) -> None: ...

class Preview(_message.Message):
    __slots__ = ("index", "step", "steps", "data")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    index: int
    step: int
    steps: int
    data: bytes
    def __init__(self, index: _Optional[int] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("index", "seed", "format", "size", "crc32", "timings", "request_id", "cached_steps", "model", "revised_prompt", "url")
    class TimingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CACHED_STEPS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISED_PROMPT_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    index: int
    seed: int
    format: str
    size: int
    crc32: int
    timings: _containers.ScalarMap[str, float]
    request_id: str
    cached_steps: int
    model: str
    revised_prompt: str
    url: str
    def __init__(self, index: _Optional[int] = ..., seed: _Optional[int] = ..., format: _Optional[str] = ..., size: _Optional[int] = ..., crc32: _Optional[int] = ..., timings: _Optional[_Mapping[str, float]] = ..., request_id: _Optional[str] = ..., cached_steps: _Optional[int] = ..., model: _Optional[str] = ..., revised_prompt: _Optional[str] = ..., url: _Optional[str] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("ready", "model", "family", "defaults", "workers", "loras", "lora_count", "queued", "running", "restarts", "notices", "version", "options", "schedulers", "draining", "jobs", "replicas", "paused", "models", "slowdowns", "signs_outputs")
    class RestartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    READY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    LORA_COUNT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULERS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWNS_FIELD_NUMBER: _ClassVar[int]
    SIGNS_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    model: str
    family: str
    defaults: GenerateRequest
    workers: _containers.RepeatedCompositeFieldContainer[Worker]
    loras: _containers.RepeatedScalarFieldContainer[str]
    lora_count: int
    queued: int
    running: int
    restarts: _containers.ScalarMap[str, int]
    notices: _containers.RepeatedScalarFieldContainer[str]
    version: str
    options: _containers.RepeatedScalarFieldContainer[str]
    schedulers: _containers.RepeatedScalarFieldContainer[str]
    draining: bool
    jobs: int
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    paused: int
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    slowdowns: _containers.RepeatedScalarFieldContainer[str]
    signs_outputs: bool
    def __init__(self, ready: _Optional[bool] = ..., model: _Optional[str] = ..., family: _Optional[str] = ..., defaults: _Optional[_Union[GenerateRequest, _Mapping]] = ..., workers: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., loras: _Optional[_Iterable[str]] = ..., lora_count: _Optional[int] = ..., queued: _Optional[int] = ..., running: _Optional[int] = ..., restarts: _Optional[_Mapping[str, int]] = ..., notices: _Optional[_Iterable[str]] = ..., version: _Optional[str] = ..., options: _Optional[_Iterable[str]] = ..., schedulers: _Optional[_Iterable[str]] = ..., draining: _Optional[bool] = ..., jobs: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., paused: _Optional[int] = ..., models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ..., slowdowns: _Optional[_Iterable[str]] = ..., signs_outputs: _Optional[bool] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("name", "aliases", "family", "state", "error", "defaults", "options", "schedulers", "loras", "lora_count", "queued", "running", "replicas", "switches", "loads", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULERS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    LORA_COUNT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    family: str
    state: str
    error: str
    defaults: GenerateRequest
    options: _containers.RepeatedScalarFieldContainer[str]
    schedulers: _containers.RepeatedScalarFieldContainer[str]
    loras: _containers.RepeatedScalarFieldContainer[str]
    lora_count: int
    queued: int
    running: int
    replicas: int
    switches: int
    loads: int
    version: str
    def __init__(self, name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., family: _Optional[str] = ..., state: _Optional[str] = ..., error: _Optional[str] = ..., defaults: _Optional[_Union[GenerateRequest, _Mapping]] = ..., options: _Optional[_Iterable[str]] = ..., schedulers: _Optional[_Iterable[str]] = ..., loras: _Optional[_Iterable[str]] = ..., lora_count: _Optional[int] = ..., queued: _Optional[int] = ..., running: _Optional[int] = ..., replicas: _Optional[int] = ..., switches: _Optional[int] = ..., loads: _Optional[int] = ..., version: _Optional[str] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("stage", "replica", "state", "leaving", "request_id", "seconds", "step", "steps", "pool", "models")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    replica: int
    state: str
    leaving: bool
    request_id: str
    seconds: float
    step: int
    steps: int
    pool: str
    models: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stage: _Optional[str] = ..., replica: _Optional[int] = ..., state: _Optional[str] = ..., leaving: _Optional[bool] = ..., request_id: _Optional[str] = ..., seconds: _Optional[float] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., pool: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("stage", "replica", "rank", "pid", "device", "weight_bytes", "backends", "components", "host", "memory_bytes", "settings", "takes_turns", "slowdowns")
    class BackendsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ComponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STAGE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TAKES_TURNS_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWNS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    replica: int
    rank: int
    pid: int
    device: str
    weight_bytes: int
    backends: _containers.ScalarMap[str, int]
    components: _containers.ScalarMap[str, str]
    host: str
    memory_bytes: int
    settings: _containers.ScalarMap[str, str]
    takes_turns: bool
    slowdowns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stage: _Optional[str] = ..., replica: _Optional[int] = ..., rank: _Optional[int] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., weight_bytes: _Optional[int] = ..., backends: _Optional[_Mapping[str, int]] = ..., components: _Optional[_Mapping[str, str]] = ..., host: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., takes_turns: _Optional[bool] = ..., slowdowns: _Optional[_Iterable[str]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "state", "request", "model", "created_at", "ended_at", "expires_at", "progress", "outputs", "error_code", "error", "lora_versions", "model_id", "weights", "callback_url", "metadata", "callback", "key", "results", "uploaded", "traceparent", "tracestate", "caller_request_id")
    class LoraVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LORA_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_URL_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    UPLOADED_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    CALLER_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: str
    request: GenerateRequest
    model: str
    created_at: float
    ended_at: float
    expires_at: float
    progress: Progress
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    error_code: str
    error: str
    lora_versions: _containers.ScalarMap[str, str]
    model_id: str
    weights: _containers.ScalarMap[str, str]
    callback_url: str
    metadata: _containers.ScalarMap[str, str]
    callback: CallbackStatus
    key: str
    results: str
    uploaded: int
    traceparent: str
    tracestate: str
    caller_request_id: str
    def __init__(self, id: _Optional[str] = ..., state: _Optional[str] = ..., request: _Optional[_Union[GenerateRequest, _Mapping]] = ..., model: _Optional[str] = ..., created_at: _Optional[float] = ..., ended_at: _Optional[float] = ..., expires_at: _Optional[float] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., error_code: _Optional[str] = ..., error: _Optional[str] = ..., lora_versions: _Optional[_Mapping[str, str]] = ..., model_id: _Optional[str] = ..., weights: _Optional[_Mapping[str, str]] = ..., callback_url: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ..., callback: _Optional[_Union[CallbackStatus, _Mapping]] = ..., key: _Optional[str] = ..., results: _Optional[str] = ..., uploaded: _Optional[int] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., caller_request_id: _Optional[str] = ...) -> None: ...

class CallbackStatus(_message.Message):
    __slots__ = ("state", "tries", "error", "next_try_at")
    STATE_FIELD_NUMBER: _ClassVar[int]
    TRIES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NEXT_TRY_AT_FIELD_NUMBER: _ClassVar[int]
    state: str
    tries: int
    error: str
    next_try_at: float
    def __init__(self, state: _Optional[str] = ..., tries: _Optional[int] = ..., error: _Optional[str] = ..., next_try_at: _Optional[float] = ...) -> None: ...

class SubmitJobRequest(_message.Message):
    __slots__ = ("request", "idempotency_key", "callback_url", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_URL_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    request: GenerateRequest
    idempotency_key: str
    callback_url: str
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, request: _Optional[_Union[GenerateRequest, _Mapping]] = ..., idempotency_key: _Optional[str] = ..., callback_url: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SubmitJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class WatchJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class WatchJobResponse(_message.Message):
    __slots__ = ("job", "progress", "preview", "finished")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    job: Job
    progress: Progress
    preview: Preview
    finished: Output
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., preview: _Optional[_Union[Preview, _Mapping]] = ..., finished: _Optional[_Union[Output, _Mapping]] = ...) -> None: ...

class FetchJobRequest(_message.Message):
    __slots__ = ("id", "index")
    ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    id: str
    index: int
    def __init__(self, id: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class FetchJobResponse(_message.Message):
    __slots__ = ("output", "chunk")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    output: Output
    chunk: bytes
    def __init__(self, output: _Optional[_Union[Output, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class DeleteJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("limit", "after", "state")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    limit: int
    after: str
    state: str
    def __init__(self, limit: _Optional[int] = ..., after: _Optional[str] = ..., state: _Optional[str] = ...) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs", "has_more")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    has_more: bool
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., has_more: _Optional[bool] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("replicas",)
    class ReplicasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.ScalarMap[str, int]
    def __init__(self, replicas: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ScaleResponse(_message.Message):
    __slots__ = ("replicas",)
    class ReplicasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.ScalarMap[str, int]
    def __init__(self, replicas: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Lora(_message.Message):
    __slots__ = ("name", "files", "version", "model", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedCompositeFieldContainer[LoraFile]
    version: str
    model: str
    owner: str
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[_Union[LoraFile, _Mapping]]] = ..., version: _Optional[str] = ..., model: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class LoraFile(_message.Message):
    __slots__ = ("name", "size", "weight", "expert", "config", "config_is_shared", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    CONFIG_IS_SHARED_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    weight: float
    expert: str
    config: bytes
    config_is_shared: bool
    sha256: str
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., weight: _Optional[float] = ..., expert: _Optional[str] = ..., config: _Optional[bytes] = ..., config_is_shared: _Optional[bool] = ..., sha256: _Optional[str] = ...) -> None: ...

class AddLoraRequest(_message.Message):
    __slots__ = ("lora", "chunk")
    LORA_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    lora: Lora
    chunk: bytes
    def __init__(self, lora: _Optional[_Union[Lora, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class AddLoraResponse(_message.Message):
    __slots__ = ("lora", "unused", "notice")
    LORA_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    lora: Lora
    unused: _containers.RepeatedScalarFieldContainer[str]
    notice: str
    def __init__(self, lora: _Optional[_Union[Lora, _Mapping]] = ..., unused: _Optional[_Iterable[str]] = ..., notice: _Optional[str] = ...) -> None: ...

class RemoveLoraRequest(_message.Message):
    __slots__ = ("name", "model", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    owner: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class RemoveLoraResponse(_message.Message):
    __slots__ = ("notice",)
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    notice: str
    def __init__(self, notice: _Optional[str] = ...) -> None: ...

class ListLorasRequest(_message.Message):
    __slots__ = ("model", "owner", "limit", "after")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    model: str
    owner: str
    limit: int
    after: str
    def __init__(self, model: _Optional[str] = ..., owner: _Optional[str] = ..., limit: _Optional[int] = ..., after: _Optional[str] = ...) -> None: ...

class ListLorasResponse(_message.Message):
    __slots__ = ("loras", "total", "next")
    LORAS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    loras: _containers.RepeatedCompositeFieldContainer[Lora]
    total: int
    next: str
    def __init__(self, loras: _Optional[_Iterable[_Union[Lora, _Mapping]]] = ..., total: _Optional[int] = ..., next: _Optional[str] = ...) -> None: ...

class GetLoraRequest(_message.Message):
    __slots__ = ("name", "model", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    owner: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class GetLoraResponse(_message.Message):
    __slots__ = ("lora",)
    LORA_FIELD_NUMBER: _ClassVar[int]
    lora: Lora
    def __init__(self, lora: _Optional[_Union[Lora, _Mapping]] = ...) -> None: ...

class FetchLoraRequest(_message.Message):
    __slots__ = ("name", "model", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    owner: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class FetchLoraResponse(_message.Message):
    __slots__ = ("lora", "chunk")
    LORA_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    lora: Lora
    chunk: bytes
    def __init__(self, lora: _Optional[_Union[Lora, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...
