"""Compiles a stock transformer's repeated blocks: once for each kind of block, for any number of tokens."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._inductor.config
from huggingface_hub import cached_assets_path
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch._inductor.virtualized import V

from ...kernels.backend import BackendError
from ...kernels.faults import describe_crash, is_device_fault
from ...loader.architectures.base import Architecture
from .fuse import ShareInputs, WholeRows, split_layers

log = logging.getLogger(__name__)

# torch's own limit is 8, but a checkpoint that mixes schemes needs a graph for each mixture that a block has.
MOST_GRAPHS = 256
DYNAMO = {"recompile_limit": MOST_GRAPHS, "accumulated_recompile_limit": MOST_GRAPHS}
INDUCTOR = {
    "post_grad_custom_pre_pass": ShareInputs(),
    # Otherwise each process times its kernels to choose an order of summation, and replicas' results differ.
    "deterministic": True,
    # A short first prompt would otherwise fix a way of summing that suits only a few tokens.
    "split_reductions": False,
}


class CompiledBlocks:
    """The compiled blocks of one filled transformer. They compile when they first run.

    Only each block's own `forward` is compiled. Hooks on a block stay outside, so add diffusers' hooks afterwards.
    If compiling fails, the blocks run eagerly and `failure` says why. With `required`, that is an error.
    """

    def __init__(self, architecture: Architecture, required: bool = False, settings: Mapping[str, Any] = {}) -> None:
        """`settings` are more arguments of `torch.compile`."""
        self.architecture, self.required, self._settings = architecture, required, settings
        self.failure: str | None = None
        self._dynamo = torch._dynamo.config.patch(DYNAMO)
        self._inductor = torch._inductor.config.patch(INDUCTOR)
        self._choices = WholeRows()
        model = architecture.model
        self.names = names = repeated_blocks(model)
        if not names:
            self._give_up(f"{type(model).__name__} declares no repeated blocks")
        keep_compiled_code()
        split_layers(architecture, names)
        architecture.steady_shapes()
        for block in map(model.get_submodule, names):
            block.forward = self._compiled(block.forward)

    def _compiled(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, fullgraph=True, **self._settings)

        @functools.wraps(eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            # A prefill runs once a request, and would need a graph for each number of references.
            if self.failure or self.architecture.is_prefill(kwargs):
                return eager(*args, **kwargs)
            args, kwargs = any_length(args), {name: any_length(value) for name, value in kwargs.items()}
            try:
                with self._dynamo, self._inductor, V.set_choices_handler(self._choices):
                    return compiled(*args, **kwargs)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                cause = getattr(error, "inner_exception", error)
                if is_device_fault(cause):
                    raise cause from None
                reason = describe_crash(cause)
            # No part of the block has run. If it fails here too, the fault was the input's and not the compiler's.
            result = eager(*args, **kwargs)
            self._give_up(reason)
            return result

        return forward

    def _give_up(self, reason: str) -> None:
        if self.required:
            raise BackendError(f"--compile or --cuda-graphs was asked for, but compiling failed: {reason}")
        log.warning("compiling failed, so the transformer runs eagerly: %s", reason)
        self.failure = reason


def repeated_blocks(model: nn.Module) -> list[str]:
    classes = getattr(model, "_repeated_blocks", None) or ()
    return [name for name, module in model.named_modules() if type(module).__name__ in classes]


def any_length(x: Any) -> Any:
    """The same values, as an input that compiled code accepts whatever its number of tokens."""
    if type(x) is tuple:
        return tuple(map(any_length, x))
    if not isinstance(x, Tensor):
        return x  # a block may write into a list or a dictionary, so those are not copied
    # A slice of a longer sequence is contiguous but keeps that sequence's stride, which would need its own graph.
    x = x.contiguous().view(-1).view(x.shape).detach()
    # Tokens follow the batch in states, come first in a table of positions, and come last in a mask or an index.
    values = x.is_floating_point() or x.is_complex()
    for dim in range(x.ndim - values):
        if x.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


def keep_compiled_code() -> None:
    """Move torch's cache from the temporary folder to beside the downloaded models, unless the user has placed it."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        with contextlib.suppress(OSError):  # the models may be on a read-only volume
            folder = cached_assets_path("quadtone", subfolder="compiled")
            if os.access(folder, os.W_OK):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
