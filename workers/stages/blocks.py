"""Cuts diffusers' blocks into the three stages."""

from typing import Any

from diffusers.modular_pipelines import (
    InputParam,
    LoopSequentialPipelineBlocks,
    ModularPipelineBlocks,
    SequentialPipelineBlocks,
)

from ...api.options import STAGES

# The name of a function of the loop's state and the step's index. diffusers deep-copies its inputs, which leaves a
# function alone but would copy a bound method's whole object.
AFTER_STEP = "quadtone_after_step"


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


def watch_steps(blocks: Any) -> None:
    """End each step of every denoising loop with a call of the input `AFTER_STEP`. diffusers has no hook for it."""
    if isinstance(blocks, LoopSequentialPipelineBlocks):
        blocks.sub_blocks[AFTER_STEP] = _AfterStep()
        blocks.set_progress_bar_config(disable=True)
        return
    for block in blocks.sub_blocks.values():
        watch_steps(block)


class _AfterStep(ModularPipelineBlocks):
    description = "Reports the step, and stops the loop when asked."

    @property
    def inputs(self) -> list[Any]:
        return [InputParam(AFTER_STEP, required=True)]

    def __call__(self, components: Any, block_state: Any, i: int, t: Any) -> tuple[Any, Any]:
        getattr(block_state, AFTER_STEP)(block_state, i)
        return components, block_state
