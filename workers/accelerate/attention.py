"""Changes how one stock diffusers transformer computes attention. Its processors, and other models, are kept."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...kernels.attention.fp8 import attention, attention_refusal, choose_attention
from ...kernels.backend import BackendError

__all__ = ["attention_refusal", "redirect_attention", "use_fp8_attention"]


def use_fp8_attention(model: nn.Module, device: torch.device) -> str:
    """Make this model's attention layers use FP8, and name the kernel."""
    from diffusers.models.attention import AttentionModuleMixin
    from diffusers.models.attention_processor import Attention

    layers = [module for module in model.modules() if isinstance(module, (AttentionModuleMixin, Attention))]
    if not layers:
        raise BackendError(f"{type(model).__name__} has no diffusers attention layers to run in FP8")
    kernel = choose_attention(device)
    for layer in layers:
        redirect_attention(layer, functools.partial(attention, kernel=kernel))
    return kernel


def redirect_attention(layer: Any, attend: Callable[..., torch.Tensor]) -> None:
    """Every processor ends in torch's `scaled_dot_product_attention`. While this layer runs, that calls `attend`."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    # DIFFUSERS_ATTN_BACKEND could otherwise send the call elsewhere.
    layer.processor._attention_backend = AttentionBackendName.NATIVE
    if not isinstance(layer, _RedirectedLayer):
        layer.__class__ = _redirected(layer.__class__)
    layer.attend = attend


class _Redirect(TorchFunctionMode):
    def __init__(self, attend: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self.attend(*args, **(kwargs or {}))
        if func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch 2.11 cannot compile the method when it is called from here
        return func(*args, **(kwargs or {}))


class _RedirectedLayer(nn.Module):
    attend: Callable[..., torch.Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self.attend):
            return super().forward(*args, **kwargs)


@functools.cache
def _redirected(layer: type) -> type:
    """One subclass for all layers of a class, so that repeated blocks still share their compiled code."""
    return type(layer.__name__, (_RedirectedLayer, layer), {})
