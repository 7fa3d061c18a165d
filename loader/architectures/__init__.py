"""What the loader knows of each supported model class, and the lookup by a class's name."""

from torch import nn

from .base import Architecture
from .clip import ClipText, ClipVision
from .flux import Flux
from .minimax_h3 import MiniMaxH3
from .qwen3_5 import Qwen35
from .qwen_image import QwenImage
from .qwen_vl import QwenVL
from .t5 import T5Encoder
from .wan import Wan

ARCHITECTURES: dict[str, type[Architecture]] = {
    "CLIPTextModel": ClipText,
    "CLIPVisionModel": ClipVision,
    "CLIPVisionModelWithProjection": ClipVision,
    "FluxTransformer2DModel": Flux,
    "MiniMaxH3Transformer3DModel": MiniMaxH3,
    "Qwen2_5_VLForConditionalGeneration": QwenVL,
    "Qwen3VLForConditionalGeneration": QwenVL,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "QwenImageTransformer2DModel": QwenImage,
    "T5EncoderModel": T5Encoder,
    "UMT5EncoderModel": T5Encoder,
    "WanTransformer3DModel": Wan,
}
# Classes that configs name, and the part of each that a pipeline uses.
STAND_INS = {
    "MiniMaxH3DiTModel": "MiniMaxH3Transformer3DModel",
    "T5ForConditionalGeneration": "T5EncoderModel",
    "T5Model": "T5EncoderModel",
    "UMT5ForConditionalGeneration": "UMT5EncoderModel",
    "UMT5Model": "UMT5EncoderModel",
}


def architecture_of(model: nn.Module) -> Architecture:
    names = (cls.__name__ for cls in type(model).__mro__)
    return next((ARCHITECTURES[name] for name in names if name in ARCHITECTURES), Architecture)(model)
