"""What a family must declare, and the defaults that suit most."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...api.model_info import ModelInfo
from ...api.pictures import read_picture
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..context import RequestContext
from ..folder import PipelineFolder
from ..media.output import Media
from .components import Component, Role


class Family(ABC):
    """The components, blocks, inputs and defaults of one line of models. It keeps nothing of a request."""

    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]  # class names that a folder's index may give
    picture_inputs: ClassVar[Mapping[str, str]] = {}  # the blocks' name for each picture of a request
    on_host: ClassVar[tuple[str, ...]] = ()  # tensors from an earlier stage that the blocks expect on the CPU
    # Pixels in a frame, beyond which the VAE works in tiles. Tiles change the result, so only the size decides.
    tile_above: ClassVar[int | None] = None

    def __init__(self, folder: PipelineFolder) -> None:
        self.folder = folder

    @classmethod
    def claims(cls, index: Mapping[str, Any]) -> bool:
        """Whether a folder with this `model_index.json` is one of this family's."""
        return index.get("_class_name") in cls.pipelines

    @abstractmethod
    def components(self) -> Mapping[str, Component]:
        """By the name of each one's subfolder."""

    def named(self, role: Role, stage: str | None = None) -> list[str]:
        parts = self.components().items()
        return [name for name, part in parts if part.role is role and (stage is None or stage in part.stages)]

    def unread(self, stage: str, name: str, model: Any) -> list[str]:
        """Modules of a component that the stage has no use for. They are not loaded."""
        return ["decoder" if stage == "encode" else "encoder"] if name in self.named(Role.VAE) else []

    @abstractmethod
    def describe(self) -> ModelInfo: ...

    def check_schedulers(self) -> None:
        for name in self.named(Role.SCHEDULER):
            if self.folder.load_helper(name).config.get("stochastic_sampling"):
                raise CheckpointError(
                    f"{name} sets stochastic_sampling, which is not supported: its noise would not follow the seed"
                )

    @abstractmethod
    def workflows(self) -> Mapping[str, Any]:
        """diffusers' sequential blocks for each kind of request, with no conditional block left in them."""

    def workflow(self, request: GenerateRequest) -> str:
        """Which of `workflows` a request takes."""
        return "default"

    def inputs(self, request: GenerateRequest) -> dict[str, Any]:
        """The blocks' inputs, apart from the generator and the pictures. A family adds its own to these."""
        return {
            "prompt": request.prompt,
            "width": request.width,
            "height": request.height,
            "num_inference_steps": request.steps,
            "output_type": "np",
        }

    def pictures(self, request: GenerateRequest) -> dict[str, Any]:
        """Inputs of the encode stage."""
        names = self.picture_inputs
        return {names[field.name]: read_picture(data) for field, data in request.ListFields() if field.name in names}

    def prepare_encode(self, context: RequestContext) -> None:
        """These three set what diffusers takes as a component, not an input. Each sets it for every request."""
        self._set_tiling(context, "encode")

    def prepare_denoise(self, context: RequestContext) -> None:
        scheduler, shift = self.folder.load_helper("scheduler"), context.request.flow_shift
        fixed = {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False}
        changes = {key: value for key, value in fixed.items() if shift and key in scheduler.config}
        context.pipeline.scheduler = type(scheduler).from_config(scheduler.config, **changes)

    def prepare_decode(self, context: RequestContext) -> None:
        self._set_tiling(context, "decode")

    def _set_tiling(self, context: RequestContext, stage: str) -> None:
        if self.tile_above and "vae" in self.named(Role.VAE, stage):
            context.pipeline.vae.use_tiling = context.request.width * context.request.height > self.tile_above

    def denoiser_overrides(self, context: RequestContext) -> dict[str, Any]:
        """Arguments that replace the blocks' own in the call of a transformer that is about to be made."""
        return {}

    def embedded_timesteps(self, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        """The scheduler's timesteps as the transformer's embedder gets them, so that modulation can be done ahead."""
        return timesteps.to(dtype)

    def latent_grid(self, request: GenerateRequest, info: ModelInfo, latents: Tensor) -> Tensor:
        """The loop's latents as (channels, frames, height, width). Tokens are taken to be in reading order."""
        if latents.ndim >= 4:
            return latents.reshape(latents.shape[1], -1, *latents.shape[-2:])
        pixels = request.width * request.height
        side = info.size_step if request.frames else math.isqrt(pixels // latents.shape[-2])
        return latents.reshape(-1, request.height // side, request.width // side, latents.shape[-1]).movedim(-1, 0)

    @abstractmethod
    def media(self, state: Any) -> Media:
        """The result, from the state that the decode stage leaves."""
