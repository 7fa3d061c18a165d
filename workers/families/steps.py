"""A workflow as diffusers' blocks by name, in order, so that a family can drop, add or borrow some."""

import copy
from typing import Any

Steps = dict[str, Any]  # a name's first part, up to a dot, says which stage runs the block

# They need models that are not loaded: to rewrite the prompt, and to choose a video's length.
DROPPED = ("prompt_upsampler", "prompt_enhancer", "duration")


def stock_steps(blocks: str, workflow: str | None) -> Steps:
    """A copy, which may be changed, of one workflow of the class that diffusers has under this name."""
    import diffusers

    stock = getattr(diffusers, blocks)()
    chosen = stock.get_workflow(workflow) if workflow else stock.get_execution_blocks()
    return without(copy.deepcopy(dict(chosen.sub_blocks)), *DROPPED)


def only(steps: Steps, *groups: str) -> Steps:
    return {name: block for name, block in steps.items() if name.partition(".")[0] in groups}


def without(steps: Steps, *groups: str) -> Steps:
    return {name: block for name, block in steps.items() if name.partition(".")[0] not in groups}


def inserted(steps: Steps, before: str, added: Steps) -> Steps:
    items, at = list(steps.items()), list(steps).index(before)
    return dict(items[:at]) | added | dict(items[at:])


def sequence(steps: Steps) -> Any:
    from diffusers.modular_pipelines import SequentialPipelineBlocks

    return SequentialPipelineBlocks.from_blocks_dict(steps)
