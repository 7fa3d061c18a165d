"""Qwen-Image under ComfyUI's prefix and with Nunchaku's fused layers. Its authors use diffusers' names."""

from ..stored import StoredModel

FUSED = {
    "to_qkv": {"to_q": 1, "to_k": 1, "to_v": 1},
    "add_qkv_proj": {"add_q_proj": 1, "add_k_proj": 1, "add_v_proj": 1},
}


def adopt_qwen_image_names(contents: StoredModel) -> None:
    """Leaves diffusers' names as they are."""
    contents.strip_prefix()
    contents.split_fused(FUSED)
