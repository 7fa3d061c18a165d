"""A deployment's settings, from a YAML file and from flags. Light to import: no torch, no Ray."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from .config_errors import STAGE_KEYS, Explainer
from .config_errors import ConfigError as ConfigError
from .config_file import expand, merge, read_settings
from .files import refuse_url
from .model_entry import OWN_KEYS, ModelEntry, ModelSettings, check_names
from .model_options import AnyCase, Flag, ModelOptions, Repeatable
from .options import STAGES
from .pools import Pool, plan_pools, pool_names
from .stage_config import SHORTHANDS, Count, StageConfig

Port = Annotated[int, Field(ge=1, le=65535)]
Cap = Annotated[int, Field(ge=1)] | None
Seconds = Annotated[float, Field(gt=0)]
File = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]
ServerFlag = partial(Flag, group="server")


class Limits(BaseModel):
    """An operator's caps on one request, below the built-in ones."""

    model_config = ModelOptions.model_config

    pixels: Annotated[Cap, Field(description="The most pixels in one frame.")] = None
    frames: Annotated[Cap, Field(description="The most frames in a video.")] = None
    steps: Annotated[Cap, Field(description="The most denoising steps.")] = None
    count: Annotated[Cap, Field(description="The most outputs of one request.")] = None


class CallbackConfig(BaseModel):
    """Where jobs' callbacks may go, and how they are signed."""

    model_config = ModelOptions.model_config

    allow: Annotated[
        Repeatable, Field(description="The URL prefixes that a job's callback_url may have.")
    ] = ()
    secret_file: Annotated[
        File | None, Field(description="Holds the secret that signs callbacks, in base64.")
    ] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.allow and self.secret_file is None:
            raise ValueError("allow needs a secret_file, because every callback is signed")
        return self


def _not_a_url(value: object) -> object:
    if isinstance(value, str | Path):
        refuse_url(value)
    return value


def _device(value: object) -> object:
    return "cuda" if value == "gpu" else value


def _with_good_names(models: dict[str, ModelEntry]) -> dict[str, ModelEntry]:
    check_names(models)
    return models


class Config(ModelSettings):
    """Every setting of a deployment. The flags and the chart's schema are made from its fields."""

    format_version: Annotated[
        Literal[1], Field(description="The version of the config's format.")
    ] = 1
    # As they are written. `entries` adds what they inherit.
    models: Annotated[
        dict[str, ModelEntry],
        AfterValidator(_with_good_names),
        Field(description="Several models by name. The first is the default."),
    ] = Field(default={})
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        BeforeValidator(_device),
        AnyCase,
        Flag("auto, cpu or cuda.", "KIND"),
    ] = "auto"
    ray_address: Annotated[
        str | None, Flag("Join this Ray cluster, and start none.", "HOST:PORT")
    ] = None
    wait_for_resources: Annotated[
        bool | None,
        Field(description="Wait if the cluster is too small. Default: if it can autoscale."),
    ] = None
    max_replicas: Annotated[
        Count | None, ServerFlag("Add denoiser replicas up to N while requests wait.", "N")
    ] = None
    shrink_after: Annotated[
        Seconds, Field(description="Seconds that an unneeded replica or model is kept.")
    ] = 300
    spares: Annotated[
        int,
        Field(ge=0, le=64),
        ServerFlag("Idle workers on each node, to replace a lost one sooner.", "N"),
    ] = 0
    model_cache_gib: Annotated[
        Annotated[float, Field(ge=0)] | None,
        ServerFlag("Host memory in which each rank keeps idle models. Default: a share.", "GIB"),
    ] = None
    watch_config: Annotated[
        bool, Field(description="Follow edits to the config's models and replicas.")
    ] = False

    host: Annotated[str, ServerFlag("Address to listen on. Default: 127.0.0.1.", "ADDRESS")] = (
        "127.0.0.1"
    )
    port: Annotated[
        int,
        Field(ge=0, le=65535),
        ServerFlag("The gRPC port. 0 takes a free one. Default: 50051.", "N"),
    ] = 50051
    metrics_port: Annotated[
        Port | None, ServerFlag("Serve /metrics and /ready over HTTP.", "N")
    ] = None
    http_port: Annotated[
        Port | None, ServerFlag("Serve the HTTP API, and a page to try the model.", "N")
    ] = None
    state_dir: Annotated[
        File | None,
        BeforeValidator(_not_a_url),
        ServerFlag("Holds jobs and added LoRAs. Default: the user's folder for this port.", "DIR"),
    ] = None
    keep_state: Annotated[
        bool | None, ServerFlag("Keep the state folder. Default: yes, unless the port is 0.")
    ] = None
    results: Annotated[
        str | None, ServerFlag("Also write jobs' outputs here, such as s3://bucket/prefix.", "URL")
    ] = None
    link_lifetime: Annotated[
        float,
        Field(ge=1, le=7 * 86400, description="Seconds that a signed link to a result works."),
    ] = 3600
    callbacks: CallbackConfig = CallbackConfig()
    token_file: Annotated[
        File | None, ServerFlag("Require this bearer token. QUADTONE_TOKEN also gives it.", "FILE")
    ] = None
    keys_file: Annotated[
        File | None, ServerFlag("Named API keys, read again when they change.", "FILE")
    ] = None
    tls_cert: Annotated[File | None, ServerFlag("Certificate chain, in PEM.", "FILE")] = None
    tls_key: Annotated[
        File | None, ServerFlag("The certificate's private key, in PEM.", "FILE")
    ] = None
    sign_cert: Annotated[
        File | None,
        Flag("Give every output C2PA content credentials, with this chain in PEM.", "FILE"),
    ] = None
    sign_key: Annotated[
        File | None, Flag("The signing certificate's private key, in PEM.", "FILE")
    ] = None
    tls_ca: Annotated[
        File | None, Field(description="For client commands, a certificate to trust.")
    ] = None
    tls: Annotated[bool, Field(description="For client commands, use TLS.")] = False
    tls_server_name: Annotated[
        str | None, Field(description="For client commands, the certificate's name.")
    ] = None
    allow_unauthenticated: Annotated[bool, ServerFlag("Listen beyond loopback with no token.")] = (
        False
    )
    log_prompts: Annotated[bool, ServerFlag("Put prompts in the log.")] = False

    limits: Limits = Limits()
    max_queue: Annotated[
        int, Field(ge=0, description="Requests of each priority that may wait.")
    ] = 64
    max_calls: Annotated[int, Field(ge=8, description="Calls that may be open at once.")] = 4096
    calls_per_second: Annotated[
        float, Field(gt=0, description="The pace of all calls, while several keys are active.")
    ] = 200
    max_upload_mib: Annotated[
        int, Field(ge=80, description="Memory for the files of all open requests.")
    ] = 256
    max_jobs: Annotated[int, Field(ge=0, description="Jobs that may be queued or running.")] = 1000
    job_storage_mib: Annotated[
        int, Field(ge=1, description="Disk space for all jobs and their results.")
    ] = 8192
    job_retention: Annotated[
        Seconds, Field(description="Seconds that a job is kept after it ends.")
    ] = 86400
    max_lora_mib: Annotated[int, Field(ge=1, description="The largest LoRA that may be added.")] = (
        4096
    )
    lora_storage_mib: Annotated[
        int, Field(ge=0, description="Disk space for all keys' own LoRAs.")
    ] = 16384
    max_loras: Annotated[
        int, Field(ge=0, description="The number of their own LoRAs that all keys may store.")
    ] = 4000
    lora_cache_mib: Annotated[
        int, Field(ge=0, description="The added LoRAs that a replica keeps loaded.")
    ] = 2048
    max_tries: Annotated[
        Count, Field(description="Workers that an output may lose before it fails.")
    ] = 3
    snapshot_interval: Annotated[
        Seconds, Field(description="Seconds between snapshots of a running denoise.")
    ] = 15
    warm_up: Annotated[
        bool,
        Field(description="Run a request on each new replica before it serves."),
    ] = True
    heartbeat_timeout: Annotated[
        Seconds, Field(description="Seconds before a silent process is replaced.")
    ] = 20
    load_timeout: Annotated[
        Seconds, Field(description="Seconds for a replica to download and load.")
    ] = 7200
    stall_timeout: Annotated[
        Seconds, Field(description="Seconds for one step, or one block of an encode or a decode.")
    ] = 600
    send_timeout: Annotated[
        Seconds, Field(description="Seconds before a stalled client is dropped.")
    ] = 120
    drain_timeout: Annotated[
        Seconds, Field(description="Seconds for accepted work to finish after SIGTERM.")
    ] = 600
    handover_timeout: Annotated[
        Seconds, Field(description="Seconds that drained replicas wait for room elsewhere.")
    ] = 120

    # Whether it was picked from a config that may have more entries of `models`.
    _is_picked: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_replicas and self.max_replicas < self.stages.denoise.replicas:
            raise ValueError(
                f"--max-replicas {self.max_replicas} "
                f"is below --replicas {self.stages.denoise.replicas}"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key must be given together")
        if (self.sign_cert is None) != (self.sign_key is None):
            raise ValueError("--sign-cert and --sign-key must be given together")
        if self.port == self.metrics_port:
            raise ValueError("--port and --metrics-port must differ")
        if self.http_port and self.http_port in (self.port, self.metrics_port):
            raise ValueError("--http-port must differ from --port and --metrics-port")
        if self.keep_state is False and self.state_dir is not None:
            raise ValueError("--no-keep-state cannot be used with --state-dir")
        if self.keep_state and self.port == 0 and self.state_dir is None:
            raise ValueError("--keep-state needs --state-dir, because --port 0 has no folder")
        return self

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if not self.models:
            if "models" in self.model_fields_set and "model" not in self.model_fields_set:
                raise ValueError("models is empty; give it a line such as `NAME: MODEL`")
            return self
        for key in OWN_KEYS:
            if key in self.model_fields_set and getattr(self, key):
                raise ValueError(
                    f"{key} describes one model, so it cannot be used beside models; "
                    "put it in that model's entry in the config"
                )
        self.pools()
        return self

    @property
    def replicas(self) -> dict[str, int]:
        return {name: stage.replicas for name, stage in self.stages.items()}

    @property
    def state_outlives_server(self) -> bool:
        return self.state_dir is not None and self.keep_state is not False

    @property
    def may_have_other_models(self) -> bool:
        """Whether the top level's settings may be meant for models that are not in this config."""
        return self.watch_config or self._is_picked

    def entries(self) -> dict[str, ModelEntry]:
        """Return each model's settings by its name, with those that it inherits.

        The one model of a config without `models` has the name "".
        """
        if not self.models:
            if not self.model.strip():
                raise ConfigError("model is empty; give a folder, a Hugging Face id or demo")
            alone = ModelEntry(model=self.model, aliases=self.aliases)
            return {"": alone.inheriting(self)}
        entries = {}
        for name, entry in self.models.items():
            try:
                entries[name] = entry.inheriting(self)
            except ValidationError as error:
                raise ConfigError(_explainer().explain(error, ("models", name))) from None
        return entries

    def pools(self, stages_of: Mapping[str, Collection[str]] | None = None) -> dict[str, Pool]:
        """Return the pools that the models need. One that is not in `stages_of` has every stage."""
        return plan_pools(self.stages, self.max_replicas, self.entries(), stages_of or {})

    def model_options(self) -> ModelOptions:
        """The workers' settings for the default model."""
        if self.models:
            return self.entries()[self.find(None)].model_options()
        return super().model_options()

    def find(self, name: str | None) -> str:
        """Return the name of the entry of `models` that has this name or alias, or the first."""
        for own_name, entry in self.models.items():
            if not name or name in (own_name, *entry.aliases):
                return own_name
        raise ConfigError(
            f"the config has no model named {name!r:.80}; it has {', '.join(self.models):.400}"
        )

    def keeping(self, names: Iterable[str | None]) -> Self:
        """Return a config with only these entries of `models`, in this order."""
        found = [self.find(name) for name in names]
        kept = self.model_copy(update={"models": {name: self.models[name] for name in found}})
        kept._is_picked = len(kept.models) < len(self.models)
        return kept


TOP_KEYS = [*Config.model_fields, *SHORTHANDS]
# The keys of a config file by depth: at the top, under `stages`, and under a stage.
KEYS = (TOP_KEYS, list(STAGES), STAGE_KEYS)


def flagged_settings() -> dict[str, tuple[Flag, Any]]:
    """Each setting that is also a flag, and its type."""
    settings = {}
    for key, shorthand in SHORTHANDS.items():
        settings[key] = (shorthand.flag, StageConfig.model_fields[shorthand.setting].annotation)
    for key, field in Config.model_fields.items():
        for tag in field.metadata:
            if isinstance(tag, Flag):
                settings[key] = (tag, field.annotation)
    return settings


def load_config(file: Path | None = None, encoding: str | None = None, **flags: Any) -> Config:
    """Read a config. Flags win over the file, but None and empty lists count as not given."""
    return _build(read_config_file(file, encoding), file, flags)


def load_model_config(
    file: Path | None = None, encoding: str | None = None, **flags: Any
) -> Config:
    """Read a config for a command that loads one model, and needs it at once.

    If the file has `models`, the flag `model` picks an entry, by default the first. The result has
    that entry's settings at its top level, and the other flags win over them.
    """
    settings = read_config_file(file, encoding)
    has_models = bool(settings.get("models"))
    if has_models:
        whole = _build(settings, file, {})
        settings = _settings_alone(whole, whole.find(flags.pop("model", None)))
    config = _build(settings, file, flags)
    config._is_picked = has_models
    if config.stages.denoise.replicas == 0:
        denoise = config.stages.denoise.model_copy(update={"replicas": 1})
        stages = config.stages.model_copy(update={"denoise": denoise})
        return config.model_copy(update={"stages": stages})
    return config


def _settings_alone(config: Config, name: str) -> dict[str, Any]:
    """Return the settings of a config that has only this entry, at its top level."""
    entry = config.entries()[name]
    settings = config.model_dump(exclude_unset=True, exclude={"models"})
    settings |= entry.model_dump(exclude_unset=True)
    pools = config.keeping([name]).pools()
    for stage, pool_name in pool_names(config.stages, entry).items():
        settings["stages"][stage]["replicas"] = max(pools[pool_name].least, 1)
    if entry.max_replicas:
        denoise = settings["stages"]["denoise"]
        denoise["replicas"] = min(denoise["replicas"], entry.max_replicas)
    return settings


def read_config_file(file: Path | None, encoding: str | None) -> dict[str, Any]:
    """Return the settings that a file gives, before they are checked."""
    if file is None:
        return {}
    return read_settings(file, encoding, [key for keys in KEYS for key in keys])


def _build(settings: dict[str, Any], file: Path | None, flags: dict[str, Any]) -> Config:
    given = {key: value for key, value in flags.items() if value is not None and value != []}
    try:
        return Config(**merge(expand(settings), expand(given)))
    except ValidationError as error:
        raise ConfigError(_explainer(file, given).explain(error)) from None


def _explainer(file: Path | None = None, flags: Iterable[str] = ()) -> Explainer:
    sections = {"limits": list(Limits.model_fields), "callbacks": list(CallbackConfig.model_fields)}
    return Explainer(file, set(flags), TOP_KEYS, sections)
