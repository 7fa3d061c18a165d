"""Every way to lay a model out on some GPUs, each with its memory, traffic and time for one request."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ..api.config import Config, Stages
from ..api.mesh import Mesh
from ..api.step_cache import read_cache
from ..cluster.placement import lay_out
from ..loader.planning.plan import Plan, make_plan
from ..loader.shard import Ranks
from ..protos.v1.api_pb2 import GenerateRequest
from ..workers.families.components import Role
from ..workers.memory import device_bytes
from ..workers.model import Model
from ..workers.parallel.sequence import sequence_degrees
from ..workers.preflight import StagePlans
from .cards import COLLECTIVE_SECONDS, Card
from .work import Denoiser

PROCESS_BYTES = 0.7e9  # that CUDA and NCCL keep for each process on a card
LATENT_WIDTH = 64  # values in a token of a prediction, in most models
# A VAE peaks at full size, with about eight tensors of 128 channels for each of the frames that it decodes together.
VAE_VALUES, VAE_FRAMES, VAE_TILE = 8 * 128, 4, 256 * 256
CACHED_STATES = {"sea": 2, "first-block": 3}  # for each branch


@dataclass(frozen=True)
class Layout:
    """Memory is that of the fullest GPU, with the stages that share it. Bytes and seconds are a request's denoising."""

    mesh: Mesh
    replicas: int
    encoder_tp: int
    offload: bool
    weight_bytes: int
    activation_bytes: int
    fits: bool
    sent_bytes: int  # by each rank
    seconds: float

    @property
    def per_hour(self) -> float:
        return 3600 * self.replicas / self.seconds

    @property
    def flags(self) -> str:
        counts = {"tp": self.mesh.tp, "sp": self.mesh.sp, "replicas": self.replicas, "encoder-tp": self.encoder_tp}
        flags = [f"--{name} {count}" for name, count in counts.items() if count > 1]
        return " ".join(flags + ["--cfg-parallel"] * (self.mesh.cfg > 1) + ["--offload layers"] * self.offload)


def fastest(layouts: list[Layout]) -> Layout | None:
    return min((one for one in layouts if one.fits), key=lambda one: (one.seconds, one.offload), default=None)


def busiest(layouts: list[Layout]) -> Layout | None:
    """Of those within 1% of the most throughput, the one that answers soonest."""
    most = max((one.per_hour for one in layouts if one.fits), default=0)
    return fastest([one for one in layouts if one.per_hour >= 0.99 * most])


class Planner:
    """Estimates layouts for one resolved request. `plans` are those of one rank for each stage."""

    def __init__(self, model: Model, plans: StagePlans, config: Config, request: GenerateRequest, card: Card) -> None:
        self._model, self._plans, self._config, self._request, self._card = model, plans, config, request, card
        self.tokens = model.family.token_counts(request, model.info)
        self.branches = 2 if model.info.classifier_free and max(request.guidance, request.guidance_2) > 1 else 1
        self._plan = plans["denoise"][model.family.named(Role.DENOISER)[0]]  # experts take turns, and are alike
        self._denoiser = Denoiser(self._plan, self.tokens, config.attention == "fp8")
        self._divided = functools.cache(self._divide)

    def layouts(self, gpus: int) -> list[Layout]:
        """A layout that does not fit is followed by the least change that makes it fit, if there is one."""
        found: list[Layout] = []
        for mesh in self._meshes(gpus):
            widest = max(degree for degree in self._degrees("encode") if degree <= mesh.size)
            offloads = (True,) if self._config.offload else (False, True)
            tries = [self.estimate(mesh, gpus, tp, offload) for offload in offloads for tp in sorted({1, widest})]
            found += dict.fromkeys([tries[0], next((one for one in tries if one.fits), tries[0])])
        return found

    def estimate(self, mesh: Mesh, gpus: int, encoder_tp: int = 1, offload: bool = False) -> Layout:
        replicas, work, card = gpus // mesh.size, self._denoiser.work(mesh), self._card
        calls = self._request.steps * self.branches // mesh.cfg
        sent = work.sent_bytes + (mesh.cfg > 1) * self.tokens.picture * LATENT_WIDTH * self._model.dtype.itemsize
        seconds = card.seconds(work.bfloat16_flops) + sent / (card.link * 1e9) + work.collectives * COLLECTIVE_SECONDS
        if offload:  # a block's weights arrive while the one before it runs
            seconds = max(seconds, self._divided("denoise", mesh.tp).largest / (card.host_link * 1e9))
        cached = CACHED_STATES[read_cache(self._request.cache).method] if self._request.cache else 0
        activations = {
            "encode": 0.0,
            "denoise": work.activation_bytes + cached * work.state_bytes * self.branches / mesh.cfg,
            "decode": self._decode_bytes(),
        }
        denoise = {"tp": mesh.tp, "sp": mesh.sp, "cfg_parallel": mesh.cfg > 1, "replicas": replicas}
        stages = Stages.model_validate({"encode": {"tp": encoder_tp}, "denoise": denoise})
        degrees = {"encode": encoder_tp, "denoise": mesh.tp, "decode": 1}
        loads = [
            (
                sum(self._divided(stage, degrees[stage]).resident[offload] for stage in sharing),
                sum(activations[stage] + PROCESS_BYTES for stage in sharing),
            )
            for sharing in lay_out(stages, gpus).sharing()
        ]
        weights, working = max(loads, key=sum)
        fits = weights + working <= card.memory * 1e9
        return Layout(
            mesh, replicas, encoder_tp, offload, weights, round(working), fits, round(calls * sent), calls * seconds
        )

    def _meshes(self, gpus: int) -> Iterator[Mesh]:
        """Those that leave no GPU idle, and the widest, which may."""
        meshes = [
            Mesh(tp, sp, cfg)
            for tp in self._degrees("denoise")
            for sp in sequence_degrees(self._plan.architecture, tp)
            for cfg in range(1, self.branches + 1)
            if tp * sp * cfg <= gpus
        ]
        widest = max(mesh.size for mesh in meshes)
        return (m for m in sorted(meshes, key=lambda m: m.size) if gpus % m.size == 0 or m.size == widest)

    def _degrees(self, stage: str) -> list[int]:
        return sorted(set.intersection(*(set(plan.degrees) for plan in self._plans[stage].values())))

    def _divide(self, stage: str, degree: int) -> "_Weights":
        plans = {name: _for_ranks(plan, degree) for name, plan in self._plans[stage].items()}
        resident = {offload: device_bytes({stage: plans}, offload) for offload in (False, True)}
        return _Weights(resident, max(plan.report().weight_bytes for plan in plans.values()))

    def _decode_bytes(self) -> float:
        request, limit = self._request, self._model.family.tile_above
        pixels, frames = request.width * request.height, max(request.frames, 1)
        tiled = self._plans["decode"]["vae"].model.use_tiling or (limit and pixels > limit)
        values = VAE_VALUES * (min(VAE_TILE, pixels) if tiled else pixels) * min(frames, VAE_FRAMES)
        return (values + 3 * 3 * pixels * frames) * self._model.dtype.itemsize  # and the result, three times over


@dataclass(frozen=True)
class _Weights:
    """The bytes that one rank of a stage holds."""

    resident: dict[bool, int]  # on the GPU, without offload and with it
    largest: int  # of one model


def _for_ranks(plan: Plan, degree: int) -> Plan:
    if degree == 1 or not plan.layers:
        return plan
    target = next(iter(plan.layers.values())).choice.problem.target
    return make_plan(plan.model, plan.checkpoint, plan.options, Ranks(0, degree), target, plan.architecture)
