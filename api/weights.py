"""Compares the weights that a job was accepted for with a model's. Light to import: no torch.

Both are digests by name. A name is a component's, or one of those for LoRAs below.
"""

from collections.abc import Collection, Mapping

from ..protos.v1.api_pb2 import GenerateRequest
from .request import lora_weights

FIXED_LORAS = "fixed LoRAs"  # all those that apply to every request, even if there are none
SECOND_PASS_LORA = "second pass's LoRA"
_NAMED_LORA = "LoRA "


def named_lora(name: str) -> str:
    return _NAMED_LORA + name


def weights_used_by(
    request: GenerateRequest,
    has_control: bool,
    weights: Mapping[str, str],
    added_loras: Collection[str] = (),
) -> dict[str, str]:
    """A model's weights, without the optional ones that a resolved request does not run.

    A name in `added_loras` means an added adapter, even if the model has one of that name.
    """
    used_loras = {named_lora(name) for name in lora_weights(request) if name not in added_loras}
    used = {}
    for name, digest in weights.items():
        if name.startswith(_NAMED_LORA) and name not in used_loras:
            continue
        if name.startswith("prompt_enhancer") and not request.enhance:
            continue
        if name == "controlnet" and not has_control:
            continue
        if name in ("latent_upsampler", SECOND_PASS_LORA) and not request.upsample:
            continue
        used[name] = digest
    return used


def component_weights(weights: Mapping[str, str]) -> dict[str, str]:
    """A model's weights, without those of `--lora`."""
    return {
        name: digest
        for name, digest in weights.items()
        if name != FIXED_LORAS and not name.startswith(_NAMED_LORA)
    }


def changed_weights(needed: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    """The names of the needed weights that a model lacks, or has others of."""
    return sorted(name for name, digest in needed.items() if present.get(name) != digest)
