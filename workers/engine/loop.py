"""The denoising loop of one request, taken one step at a time.

Each step gets the loop's inputs afresh, and only the family's `loop_variables` are kept from it. So
a value that a snapshot would miss also breaks the family's comparison with diffusers.

A workflow may have several loops, called passes, and steps are counted across all of them. The
blocks between two loops, such as LTX-2's latent upsampler, run at the start of the later pass's
first step. That pass has an empty step cache and its own modulation, and may have other LoRAs.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TypedDict

import torch
from diffusers import SchedulerMixin
from diffusers.modular_pipelines import BlockState, LoopSequentialPipelineBlocks, PipelineState
from torch import Tensor, nn

from ..families.components import Role
from .context import RequestContext
from .step_noise import seeded_steps
from .workflow import Workflow, run_blocks


class LoopState(TypedDict):
    """Everything that the steps change."""

    steps_done: int
    variables: dict[str, Tensor]
    schedulers: dict[str, dict[str, object]]  # the attributes of each scheduler
    generator: Tensor
    earlier_passes: list["LoopState"]  # each as its last step left it


class DenoiseLoop:
    """Takes the place of the `for` loop in diffusers' loop block. The loop's body stays stock.

    A step receives the loop's inputs afresh, and only the family's `loop_variables` are kept from
    it. So what a request holds between steps is known, and `state_dict` cannot miss a part of it.

    A workflow may have several loop blocks, which are the request's passes. `steps_done` and
    `total_steps` count across all of them. The latents and timesteps are the current pass's.
    """

    def __init__(self, workflow: Workflow, context: RequestContext) -> None:
        """Run the blocks before the loop, which draw the noise and choose the timesteps."""
        self.workflow = workflow
        self.context = context
        self.steps_done = 0
        self._family = workflow.family
        later_passes = self._family.later_passes(context.request)
        self._positions = _loop_positions(workflow, 1 + len(later_passes))
        self._earlier_passes: list[LoopState] = []
        self._begin_pass(first_block=0)
        self.total_steps = len(self.timesteps) + sum(later_passes)

    @property
    def pass_index(self) -> int:
        return len(self._earlier_passes)

    @property
    def step_in_pass(self) -> int:
        """The next step's index in `timesteps`."""
        return self.steps_done - self.pass_steps.start

    @property
    def is_between_passes(self) -> bool:
        """Whether the current pass has ended, and another is still to begin."""
        return self.steps_done == self.pass_steps.stop < self.total_steps

    @property
    def timesteps(self) -> Tensor:
        return self._inputs["timesteps"]

    @property
    def latents(self) -> Tensor:
        return self._inputs["latents"]

    @property
    def sigma(self) -> float:
        """The level of noise that the next step starts from."""
        scheduler = self.context.pipeline.scheduler
        # A request that starts from a picture runs only the end of the scheduler's steps.
        steps_left_out = len(scheduler.timesteps) - len(self.timesteps)
        return float(scheduler.sigmas[steps_left_out + self.step_in_pass])

    def next_pass(self) -> None:
        """Run the blocks between this pass's loop and the next. `step` does so if need be."""
        first_block = self._positions[self.pass_index] + 1
        self._earlier_passes.append(self.state_dict() | {"earlier_passes": []})
        self._begin_pass(first_block)

    @torch.no_grad()
    def step(self) -> None:
        if self.is_between_passes:
            self.next_pass()
        index = self.step_in_pass
        with ExitStack() as hooks:
            for denoiser in self._denoisers():
                hook = denoiser.register_forward_pre_hook(
                    self._override_arguments, prepend=True, with_kwargs=True
                )
                hooks.enter_context(hook)
            for scheduler in self._schedulers().values():
                hooks.enter_context(seeded_steps(scheduler, self.context.state.get("generator")))
            _, block_state = self._loop_block.loop_step(
                self.context.pipeline, BlockState(**self._inputs), i=index, t=self.timesteps[index]
            )
        self._set_variables({name: block_state[name] for name in self._family.loop_variables})
        self.steps_done += 1

    def finish(self, latents: Tensor | None = None) -> PipelineState:
        """Run the blocks after the last loop on a copy of the state, and return the outputs.

        A preview gives its predicted `latents` in place of the loop's own, in any pass.
        """
        state = self.context.state
        values = dict(state.values)
        if latents is not None:
            values["latents"] = latents
        groups = {name: list(members) for name, members in state.kwargs_mapping.items()}
        context = replace(self.context, state=PipelineState(values, groups))
        run_blocks(self.workflow.blocks[self._positions[-1] + 1 :], context)
        return self.workflow.outputs(context.request, context.state)

    def state_dict(self) -> LoopState:
        """The loop's state. Later steps write into none of its tensors, but do change its lists."""
        schedulers = {}
        for name, scheduler in self._schedulers().items():
            attributes = vars(scheduler).items()
            schedulers[name] = {
                key: value for key, value in attributes if value is not scheduler.config
            }
        return {
            "steps_done": self.steps_done,
            # Some loops write over their latents.
            "variables": {name: self._inputs[name].clone() for name in self._family.loop_variables},
            "schedulers": schedulers,
            "generator": self.context.state.get("generator").get_state(),
            "earlier_passes": list(self._earlier_passes),
        }

    def load_state_dict(self, saved: LoopState) -> None:
        """Put in a saved state. The blocks between its passes run again, but none of its steps."""
        for earlier_pass in saved["earlier_passes"]:
            self.load_state_dict(earlier_pass)
            self.next_pass()
        self.steps_done = saved["steps_done"]
        self._set_variables(saved["variables"])
        for name, scheduler in self._schedulers().items():
            vars(scheduler).update(saved["schedulers"][name])
        self.context.state.get("generator").set_state(saved["generator"])

    def _begin_pass(self, first_block: int) -> None:
        position = self._positions[self.pass_index]
        run_blocks(self.workflow.blocks[first_block:position], self.context)
        self._loop_block = self.workflow.blocks[position]
        self._inputs = self._loop_block.get_block_state(self.context.state).as_dict()
        self._inputs.update(self._family.loop_inputs(self.context))
        self.pass_steps = range(self.steps_done, self.steps_done + len(self.timesteps))

    def _set_variables(self, variables: Mapping[str, Tensor]) -> None:
        self._inputs.update(variables)
        self.context.state.values.update(variables)

    def _denoisers(self) -> list[nn.Module]:
        components = self.context.pipeline.components
        return [
            components[name] for name in self._family.named(Role.DENOISER) if name in components
        ]

    def _schedulers(self) -> dict[str, SchedulerMixin]:
        """A scheduler is a component of the pipeline or, like LTX-2's for sound, an input."""
        candidates = self.context.pipeline.components | self._inputs
        return {name: part for name, part in candidates.items() if isinstance(part, SchedulerMixin)}

    def _override_arguments(
        self, denoiser: nn.Module, args: tuple[object, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[object, ...], dict[str, Tensor | None]]:
        return args, {**kwargs, **self._family.denoiser_overrides(self.context, kwargs)}


def _loop_positions(workflow: Workflow, passes: int) -> list[int]:
    positions = [
        position
        for position, block in enumerate(workflow.blocks)
        if isinstance(block, LoopSequentialPipelineBlocks)
    ]
    if len(positions) != passes:
        raise TypeError(
            f"the {workflow.family.name} family's denoise stage must have one loop for each pass, "
            f"and has {len(positions)} for {passes}"
        )
    return positions
