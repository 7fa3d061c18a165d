"""FP8 attention for one stock diffusers transformer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...kernels.attention.fp8 import attention, attention_refusal, choose_attention
from ...kernels.backend import BackendError

__all__ = ["attention_refusal", "use_fp8_attention"]


def use_fp8_attention(model: nn.Module, device: torch.device) -> str:
    """Make this model's attention layers use FP8, and name the kernel. Their processors and other models are kept.

    Every processor ends in torch's `scaled_dot_product_attention`, so that call is redirected while a layer runs.
    """
    from diffusers.models.attention import AttentionModuleMixin
    from diffusers.models.attention_dispatch import AttentionBackendName
    from diffusers.models.attention_processor import Attention

    layers: list[Any] = [module for module in model.modules() if isinstance(module, (AttentionModuleMixin, Attention))]
    if not layers:
        raise BackendError(f"{type(model).__name__} has no diffusers attention layers to run in FP8")
    kernel = choose_attention(device)
    for layer in layers:
        # DIFFUSERS_ATTN_BACKEND could otherwise send the call elsewhere.
        layer.processor._attention_backend = AttentionBackendName.NATIVE
        if not isinstance(layer, _Fp8Layer):
            layer.__class__ = _with_fp8(layer.__class__)
        layer.fp8_kernel = kernel
    return kernel


class _Redirect(TorchFunctionMode):
    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return attention(*args, **(kwargs or {}), kernel=self.kernel)
        if func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch 2.11 cannot compile the method when it is called from here
        return func(*args, **(kwargs or {}))


class _Fp8Layer(nn.Module):
    fp8_kernel: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self.fp8_kernel):
            return super().forward(*args, **kwargs)


@functools.cache
def _with_fp8(layer: type) -> type:
    """One subclass for all layers of a class, so that repeated blocks still share their compiled code."""
    return type(layer.__name__, (_Fp8Layer, layer), {})
