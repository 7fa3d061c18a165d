"""How a family declares the parts of its pipeline."""

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    DENOISER = auto()
    TEXT_ENCODER = auto()
    VAE = auto()
    MODEL = auto()  # any other component with weights, such as an image encoder
    TOKENIZER = auto()
    PROCESSOR = auto()
    SCHEDULER = auto()


@dataclass(frozen=True)
class Component:
    """One subfolder of a pipeline: what it is, and which stages load it."""

    role: Role
    stages: tuple[str, ...]
    # A stack of blocks of linears, which can be quantized, and offloaded a block at a time. A VAE is not: it runs its
    # blocks once for every tile, so it moves whole.
    quantized: bool = False
    # Stages that read its config but not its weights. Without it, diffusers would assume default sizes.
    config_in: tuple[str, ...] = ()
    float32: bool = False  # whatever dtype the rest of the pipeline computes in

    @property
    def has_weights(self) -> bool:
        return self.role not in (Role.TOKENIZER, Role.PROCESSOR, Role.SCHEDULER)


DENOISER = Component(Role.DENOISER, ("denoise",), quantized=True)
TEXT_ENCODER = Component(Role.TEXT_ENCODER, ("encode",), quantized=True)
IMAGE_ENCODER = Component(Role.MODEL, ("encode",))
TOKENIZER = Component(Role.TOKENIZER, ("encode",))
PROCESSOR = Component(Role.PROCESSOR, ("encode",))
SCHEDULER = Component(Role.SCHEDULER, ("denoise",))
VAE = Component(Role.VAE, ("decode",), config_in=("denoise",))
TWO_WAY_VAE = Component(Role.VAE, ("encode", "decode"), config_in=("denoise",))  # it also encodes a request's pictures
