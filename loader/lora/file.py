"""Reads a LoRA's file: which pairs of factors it holds, for which component, and at what scale."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..errors import CheckpointError, listing
from ..files.checkpoint import Checkpoint
from ..files.lazy import Lazy

# The component that each prefix of a key stands for. The first that fits wins; with none, it is the transformer.
COMPONENTS = {
    "transformer.": "transformer",
    "transformer_2.": "transformer_2",
    "text_encoder.": "text_encoder",
    "text_encoder_2.": "text_encoder_2",
    # kohya, which also turns every dot of the name into an underscore
    "lora_unet_": "transformer",
    "lora_transformer_": "transformer",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_2",  # T5, numbered as in Stable Diffusion 3
    # ComfyUI
    "diffusion_model.": "transformer",
    "model.diffusion_model.": "transformer",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
}
PEFT_PREFIX = "base_model.model."
KEY = re.compile(
    r"(?P<module>.+?)\.(?:(?P<down>lora_A(?:\.default)?|lora[._]down)\.weight"
    r"|(?P<up>lora_B(?:\.default)?|lora[._]up)\.weight|(?P<alpha>alpha))"
)


@dataclass(frozen=True)
class Pair:
    """Adds scale · up · down to a weight."""

    component: str
    module: str  # in whichever naming the file has
    down: Lazy  # (rank, inputs)
    up: Lazy  # (outputs, rank)
    scale: float


def read_pairs(checkpoint: Checkpoint) -> list[Pair]:
    """Every tensor of the file is accounted for."""
    if len(checkpoint.files) > 1:
        raise CheckpointError(f"it holds several files; name one of {listing(checkpoint.files)}")
    modules: dict[str, dict[str, Lazy]] = defaultdict(dict)
    unknown = []
    for key, tensor in checkpoint.tensors.items():
        found = KEY.fullmatch(key)
        if not found or modules[found["module"]].setdefault(str(found.lastgroup), tensor) is not tensor:
            unknown.append(key)
    if unknown or not modules:
        raise CheckpointError(
            f"only plain LoRA factors and their alphas can be applied (no DoRA, LoKr, LoHa or full differences), "
            f"and it holds {listing(unknown) or 'no tensors'}"
        )
    carried, beside = checkpoint.header_json("lora_adapter_metadata"), checkpoint.side_file("adapter_config.json")
    config = carried or beside
    # Writers that give layers their own alphas have folded the header's into them.
    if not config and "alpha" in checkpoint.metadata and not any("alpha" in parts for parts in modules.values()):
        config = {"lora_alpha": _header_alpha(checkpoint.metadata["alpha"])}
    return [_pair(name, parts, config) for name, parts in modules.items()]


def _header_alpha(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise CheckpointError(f"the alpha in its header is {text[:40]!r}; expected a number") from None


def _pair(name: str, parts: dict[str, Lazy], config: dict[str, Any]) -> Pair:
    if missing := {"down", "up"} - parts.keys():
        raise CheckpointError(f"{next(iter(parts.values())).key} comes without its {min(missing)} factor")
    down, up = parts["down"], parts["up"]
    rank = down.expect(down.matrix()).shape[0]
    up.expect((up.matrix()[0], rank))
    if not rank:
        raise CheckpointError(f"{down.key} has rank 0")
    name = name.removeprefix(PEFT_PREFIX)
    prefix = next((prefix for prefix in COMPONENTS if name.startswith(prefix)), "")
    component, module = COMPONENTS.get(prefix, "transformer"), name.removeprefix(prefix)
    if alpha := parts.get("alpha"):
        if math.prod(alpha.shape) != 1:
            raise CheckpointError(f"{alpha.key} has shape {alpha.shape}; expected one number")
        return Pair(component, module, down, up, float(alpha.whole()) / rank)
    return Pair(component, module, down, up, _configured_scale(config, component, module, rank))


def _configured_scale(config: dict[str, Any], component: str, module: str, rank: int) -> float:
    """From PEFT's config. diffusers stores it in the header, with the component's name before each key."""

    def setting(key: str) -> Any:
        return config.get(f"{component}.{key}", config.get(key))

    try:
        patterns = (setting("alpha_pattern") or {}).items()
        alpha = next(
            (alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", module)), setting("lora_alpha")
        )
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
    except (AttributeError, TypeError, re.error) as error:
        raise CheckpointError(f"its lora_alpha or alpha_pattern is not valid: {error}") from error
