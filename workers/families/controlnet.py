"""What the picture families that take a ControlNet share.

A ControlNet gets the denoiser's transforms, apart from the step cache. Under sequence parallelism
its residuals are never joined, because each rank's share is the one that its transformer needs.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ...api.model_info import ControlInput, ModelInfo
from ...loader.architectures import architecture_of
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..folder import PipelineFolder
from .blocks import NamedBlocks
from .components import CONTROLNET, Component, Role
from .picture import PictureFamily


class ControlNetFamily(PictureFamily):
    """Adds an optional ControlNet to the family that follows it among a class's bases.

    A request with no map takes that family's own workflows, which never call the ControlNet.
    """

    # The name of diffusers' class for the ControlNet.
    controlnet_class: ClassVar[str]
    # The workflows for a request with a map, as in `flows`.
    control_flows: ClassVar[Mapping[str, str]]

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        self.has_controlnet = folder.provides("controlnet")
        if self.has_controlnet:
            self.flows = {**self.flows, **self.control_flows}

    @abstractmethod
    def control_input(self, config: Mapping[str, Any]) -> ControlInput:
        """What a request may ask of a ControlNet with this config."""

    @abstractmethod
    def control_blocks(self, flow: str) -> NamedBlocks:
        """The blocks of one of `control_flows`."""

    def addable(self) -> Mapping[str, tuple[str, str]]:
        return {**super().addable(), "controlnet": ("diffusers", self.controlnet_class)}

    def components(self) -> Mapping[str, Component]:
        components = dict(super().components())  # type: ignore[safe-super]
        if self.has_controlnet:
            self._check_class()
            components["controlnet"] = CONTROLNET
        return components

    def picture_info(self, defaults: Mapping[str, object], **facts: Any) -> ModelInfo:
        if self.has_controlnet:
            facts["control"] = self.control_input(self._checked_config())
            hint = "its ControlNet need not be told the kind of map"
            facts["hints"] = {"control_mode": hint} | facts.get("hints", {})
        return super().picture_info(defaults, **facts)

    def workflow_blocks(self, flow: str) -> NamedBlocks:
        if flow in self.control_flows:
            return self.control_blocks(flow)
        return super().workflow_blocks(flow)

    def inputs(self, request: GenerateRequest) -> dict[str, object]:
        inputs = super().inputs(request)
        if request.HasField("control"):
            inputs["controlnet_conditioning_scale"] = request.control_strength
        return inputs

    def _check_class(self) -> None:
        class_name = self.folder.index["controlnet"][1]
        if class_name != self.controlnet_class:
            raise CheckpointError(
                f"controlnet is a {class_name!s:.60} in the index; "
                f"this {self.name} model takes one {self.controlnet_class}"
            )

    def _checked_config(self) -> Mapping[str, Any]:
        """The ControlNet's config, if it was made for a transformer of this shape."""
        controlnet = self.folder.skeleton("controlnet")
        (denoiser,) = self.named(Role.DENOISER)
        transformer = self.folder.skeleton(denoiser)
        for key in architecture_of(controlnet).shared_settings:
            own = _plain(controlnet.config[key])
            wanted = _plain(transformer.config[key])
            if own != wanted:
                raise CheckpointError(
                    f"controlnet has {key}={own} and the {denoiser} has {wanted}; "
                    "it was made for another model"
                )
        return controlnet.config


def _plain(setting: object) -> object:
    """A setting as JSON holds it."""
    if isinstance(setting, tuple):
        return list(setting)
    return setting
