"""The routes by which a server describes itself: its state and its metrics."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse

from ...api.messages import plain
from ...api.model_info import ModelInfo
from ...api.options import BACKGROUNDS, LONG_PROMPT_CHOICES, OPTIONS, PRIORITIES, Kind
from ...api.request import STRENGTH
from ..keys import Caller
from ..service import Service
from .models import find_model


def info_routes(service: Service, grpc_port: int) -> APIRouter:
    routes = APIRouter(tags=["server"])

    @routes.get("/v1/info")
    async def info(http: Request, model: str = "") -> dict[str, object]:
        """gRPC's Info, with one model's stages and the options that it takes."""
        found = find_model(service, http, model)
        response = service.info(http.state.caller, found.name)
        return plain(response) | {
            "grpc_port": grpc_port,
            "stages": found.info.stages,
            "fields": _describe_options(found.info, list(response.loras)),
        }

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics(http: Request) -> PlainTextResponse:
        text = generate_latest(_VisibleMetrics(service.metrics.registry, http.state.caller))
        return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)

    return routes


@dataclass(frozen=True)
class _VisibleMetrics(Collector):
    """The metrics, without the series of other keys, or of models that a caller may not use."""

    registry: CollectorRegistry
    caller: Caller

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            visible = copy.copy(metric)
            visible.samples = [sample for sample in metric.samples if self._shows(sample.labels)]
            yield visible

    def _shows(self, labels: dict[str, str]) -> bool:
        if labels.get("key", self.caller.name) != self.caller.name and not self.caller.admin:
            return False
        return not labels.get("model") or self.caller.may_use(labels["model"])


def _describe_options(model: ModelInfo, loras: list[str]) -> dict[str, dict[str, object]]:
    """Describe each option that the model takes, so that the page can build its form."""
    limits = _model_limits(model, loras)
    descriptions = {}
    for name, option in OPTIONS.items():
        if name not in model.fields:
            continue
        description: dict[str, object] = {
            "kind": option.kind.name.lower(),
            "help": option.help,
            "repeated": option.repeated,
            "required": name in model.required,
        }
        if option.bounds:
            description["min"] = option.bounds[0]
            description["max"] = option.bounds[1]
        if _gives_size(name, model):
            description["gives_size"] = True
        description.update(limits.get(name, {}))
        descriptions[name] = description
    return descriptions


def _gives_size(name: str, model: ModelInfo) -> bool:
    """Whether a request with this option's file, and with no size, takes its shape from a file."""
    if OPTIONS[name].kind not in (Kind.PICTURE, Kind.VIDEO):
        return False
    return name in ("image", "control") or model.canvas is not None


def _model_limits(model: ModelInfo, loras: list[str]) -> dict[str, dict[str, object]]:
    """The ranges and choices that this model allows, and the defaults that come with a file."""
    side: dict[str, object] = {
        "min": model.size_step,
        "max": model.max_side,
        "step": model.size_step,
    }
    limits: dict[str, dict[str, object]] = {
        "width": side,
        "height": side,
        "frames": {"min": model.frames[0], "max": model.frames[-1], "step": model.frames.step},
        "format": {"choices": model.all_formats},
        "scheduler": {"choices": model.schedulers},
        "long_prompt": {"choices": LONG_PROMPT_CHOICES},
        "background": {"choices": BACKGROUNDS},
        "generate_sound": {"default": True},
        "use_lora": {"choices": loras},
        "priority": {"choices": PRIORITIES},
        "image": {"repeated": model.image is not None and model.image.most > 1},
        "strength": {"default": model.defaults.get("strength", STRENGTH)},
    }
    if model.control:
        default_strength = model.defaults.get("control_strength", model.control.strength)
        limits["control_strength"] = {"default": default_strength}
        limits["control_mode"] = {"choices": model.control.modes}
    if model.clips:
        limits["video"] = {"repeated": model.clips.videos > 1}
        limits["audio"] = {"repeated": model.clips.sounds > 1}
        limits["image"]["required"] = False  # a video will do
        for name in model.clips.may_be_video:
            limits[name] = {"may_be_video": True}
    return limits
