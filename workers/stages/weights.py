"""Where a stage's weights lie: on the device, in host memory, or in both.

A switch of models uses the same pinned, packed copy as offloading. It is made when a replica gets
its second part, so a server with one model has none. From then on, weights leave the GPU by being
let go, and return in one copy. The modules stay as they are, so nothing is repacked, and models of
one shape run the same compiled code.
"""

import gc
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...api.memory import Offloading
from ...loader.heap import trim_heap
from ...loader.planning.plan import Plan
from ..accelerate.offload import Bundle, Offload, block_names, copy_stream, host_size, tensors_of
from ..compat.diffusers_caches import drop_cached_frames, drop_cached_positions
from ..compat.diffusers_models import repeated_blocks
from ..compat.torch_memory import empty_pinned_cache
from ..engine.block_wrapper import BlockWrapper


class StageWeights:
    """Moves one rank's loaded weights between the host and the device.

    There is no host copy until offloading or parking needs one. It is then kept, so the weights
    leave the device by being let go, and come back by one copy.
    """

    def __init__(
        self,
        plans: Mapping[str, Plan],
        adapter_tensors: Iterable[Tensor],
        device: torch.device,
        block_wrapper: BlockWrapper,
    ) -> None:
        """`adapter_tensors` stay on the device whatever is offloaded, and leave only to park."""
        self._plans = plans
        self._device = device
        self._block_wrapper = block_wrapper
        self._adapter_tensors = list({id(tensor): tensor for tensor in adapter_tensors}.values())
        self.offloading = Offloading.NONE
        self.offloads: dict[str, Offload] = {}  # by component, for those that have a host copy
        self._adapters: Bundle | None = None

        self.host_bytes = sum(tensor.nbytes for tensor in self._adapter_tensors)
        for plan in plans.values():
            self.host_bytes += host_size(plan.model, device)
            names = [*block_names(plan.model), *repeated_blocks(plan.model)]
            block_wrapper.wrap({plan.model.get_submodule(name) for name in names})

    def place(self, offloading: Offloading) -> None:
        """Get ready for requests, with this way of offloading. It may follow `park`."""
        if offloading is not self.offloading:
            self._let_go()
        if offloading:
            self._copy_models(stay=False)
        self.offloading = offloading
        for name, offload in self.offloads.items():
            is_blockwise = self._plans[name].options.blockwise
            offload.stream = offloading is Offloading.LAYERS and is_blockwise
        try:
            if self._adapters is not None:
                self._adapters.fetch()
                self._adapters.wait()
            if not offloading:
                self._hold()
        except BaseException:
            self._let_go()  # half a model would only take room from the card's other stages
            raise

    def start_work(self) -> None:
        """Bring in the offloaded weights that must be on the device while any request runs."""
        if self.offloading:
            self._hold()

    def end_work(self) -> None:
        """Free what only a running request needs, even if the last one was cancelled."""
        for plan in self._plans.values():
            drop_cached_frames(plan.model)
        if self.offloading:
            self._let_go()

    def copy_to_host(self) -> None:
        """Make the host copy, if there is none, and leave the weights on the device."""
        if self._device.type == "cpu":
            return
        self._copy_models(stay=True)
        if self._adapters is None:
            copier = copy_stream(self._device)
            self._adapters = Bundle(self._adapter_tensors, self._device, copier, stay=True)

    def park(self) -> None:
        """Leave nothing on a GPU. On a CPU the weights are in host memory as they are."""
        self.copy_to_host()
        self._let_go()
        if self._adapters is not None:
            self._adapters.release()
        for plan in self._plans.values():
            drop_cached_positions(plan.model)

    def free(self) -> None:
        """Give all the weights' memory back, even if something still refers to the models."""
        self._let_go()
        for offload in self.offloads.values():
            offload.drop_host_copy()
        self._adapters = None
        tensors = list(self._adapter_tensors)
        for plan in self._plans.values():
            drop_cached_positions(plan.model)
            tensors += tensors_of(plan.model)
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)

    def _copy_models(self, stay: bool) -> None:
        for name, plan in self._plans.items():
            if name not in self.offloads:
                self.offloads[name] = Offload(plan.model, self._device, stream=False, stay=stay)
                self._block_wrapper.offload_with(self.offloads[name])

    def _hold(self) -> None:
        for offload in self.offloads.values():
            offload.fetch()

    def _let_go(self) -> None:
        for offload in self.offloads.values():
            offload.release()


def return_freed_memory(device: torch.device) -> None:
    """Collect the garbage, and hand what torch and the heap keep in reserve back to the system."""
    gc.collect()
    trim_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        empty_pinned_cache()
