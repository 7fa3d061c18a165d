"""Compiles a denoiser's repeated blocks, which then share their code."""

from typing import Any

import torch


def compile_blocks(transformer: Any, offloaded: bool) -> None:
    if not offloaded:
        transformer.compile_repeated_blocks(fullgraph=True)
        return
    # diffusers' method compiles a block's hooks with it, and those that fetch its weights must stay outside.
    for block in transformer.modules():
        if type(block).__name__ in transformer._repeated_blocks:
            block.forward = torch.compile(block.forward, fullgraph=True)
