"""CUDA graphs: each compiled block's kernels are recorded once for each size, and then launched in one call."""

from typing import Any

import torch
from torch import nn

from ...kernels.backend import BackendError


def record_blocks(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Inductor's settings for it. Inductor hands one block's output to the next with no copy."""
    if device.type != "cuda":
        raise BackendError("--cuda-graphs needs a GPU")
    # Otherwise each block's call would count as a new run, which may overwrite the outputs of the one before.
    model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    return {"triton.cudagraphs": True}
