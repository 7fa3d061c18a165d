"""Cuts diffusers' blocks into the three stages."""

from collections.abc import Callable
from typing import Any

from diffusers.modular_pipelines import (
    LoopSequentialPipelineBlocks,
    ModularPipelineBlocks,
    SequentialPipelineBlocks,
)

from ...api.request import STAGES


def split_stages(blocks: Any) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {stage: {} for stage in STAGES}
    for name, block in blocks.sub_blocks.items():
        prefix = name.partition(".")[0]
        groups[prefix if prefix in ("denoise", "decode") else "encode"][name] = block
    return {stage: SequentialPipelineBlocks.from_blocks_dict(group) for stage, group in groups.items()}


def needed_after(stage: str, stages: dict[str, Any]) -> set[str]:
    """The names of the values that later stages read."""
    later = STAGES[STAGES.index(stage) + 1 :]
    return {parameter.name for name in later for parameter in stages[name].inputs if parameter.name}


def watch_steps(blocks: Any, callback: Callable[[Any, int], None]) -> None:
    """Have each denoising loop call `callback(block_state, index)` after every step. diffusers has no hook for it."""
    if isinstance(blocks, LoopSequentialPipelineBlocks):
        blocks.sub_blocks["quadtone_step"] = _AfterStep(callback)
        blocks.set_progress_bar_config(disable=True)
        return
    for block in blocks.sub_blocks.values():
        watch_steps(block, callback)


class _AfterStep(ModularPipelineBlocks):
    description = "Reports the step, and stops the loop when asked."

    def __init__(self, callback: Callable[[Any, int], None]) -> None:
        super().__init__()
        # diffusers deep-copies blocks. It would copy a bound method's whole object, but leaves a function alone.
        self.callback = lambda state, index: callback(state, index)

    def __call__(self, components: Any, block_state: Any, i: int, t: Any) -> tuple[Any, Any]:
        self.callback(block_state, i)
        return components, block_state
