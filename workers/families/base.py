"""A family adapts one of diffusers' Modular Pipelines to the three stages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ...api.pictures import read_picture
from ...api.request import ModelInfo
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..media.output import Media

if TYPE_CHECKING:
    from ..model import Model


class Family(ABC):
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]  # class names that a folder's index may give
    picture_inputs: ClassVar[Mapping[str, str]] = {}  # the blocks' name for each picture of a request
    on_host: ClassVar[tuple[str, ...]] = ()  # tensors from an earlier stage that the blocks expect on the CPU
    # Pixels in a frame, beyond which the VAE works in tiles. Tiles change the result, so only the size decides.
    tile_above: ClassVar[int | None] = None

    def __init__(self, model: "Model") -> None:
        self.model = model

    @abstractmethod
    def components(self) -> Mapping[str, tuple[str, ...]]:
        """What each stage loads."""

    def geometry(self) -> Mapping[str, tuple[str, ...]]:
        """Models whose config a stage reads, but not their weights. Without them diffusers assumes default sizes."""
        return {"denoise": ("vae",)}

    def unread(self, stage: str, name: str, model: Any) -> list[str]:
        """Modules of a component that the stage has no use for. They are not loaded."""
        return ["decoder" if stage == "encode" else "encoder"] if name.endswith("vae") else []

    @abstractmethod
    def describe(self) -> ModelInfo: ...

    def check_schedulers(self) -> None:
        for name in self.components()["denoise"]:
            if name.endswith("scheduler") and self.model.load_helper(name).config.get("stochastic_sampling"):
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

    def configure(self, stage: str, pipeline: Any, request: GenerateRequest) -> None:
        """Set what diffusers takes as a component, not an input. Nothing may be left over from the last request."""
        if stage == "denoise":
            scheduler = self.model.load_helper("scheduler")
            shift = {"shift": request.flow_shift, "flow_shift": request.flow_shift, "use_dynamic_shifting": False}
            changes = {key: value for key, value in shift.items() if request.flow_shift and key in scheduler.config}
            pipeline.scheduler = type(scheduler).from_config(scheduler.config, **changes)
        elif self.tile_above and "vae" in self.components()[stage]:
            pipeline.vae.use_tiling = request.width * request.height > self.tile_above

    def denoiser_overrides(self) -> dict[str, Any]:
        """Arguments that replace the blocks' own in the call of a transformer that is about to be made."""
        return {}

    @abstractmethod
    def media(self, state: Any) -> Media:
        """The result, from the state that the decode stage leaves."""
