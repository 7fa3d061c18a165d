"""The definition of FP8 and INT8 attention, in plain torch.

INT8 attention is SageAttention's method (arXiv 2410.02367): centred keys, integer scores, and
probabilities and values in a floating-point format.

Both methods centre keys and values, so that an offset costs no precision. They scale each tile of
keys alone, so that a long flat tail survives one strong key.
"""

import math

import torch
from torch import Tensor

from ..numbers import E4M3, divide, to_e4m3
from .formats import RANGE_BITS, Formats

# The number of keys whose mean estimates the mean of all keys. Any centre near the true mean will
# do, and a sample needs no extra pass.
SAMPLE = 128
SMALLEST_POWER = 2.0**-40  # smaller tiles are scaled as if they were this large


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, scale: float, step: int, formats: Formats
) -> Tensor:
    """Compute quantized attention in plain torch, from (B, H, L, D) to (B, L, H, D).

    Each query has a scale, and so has each tile of `step` keys or values. Keys where `keep` (B, L)
    is false play no part, even in the scales.
    """
    kept = k.new_ones((k.shape[0], k.shape[2]), dtype=torch.bool) if keep is None else keep
    # Softmax ignores a vector added to every key, and a vector added to every value passes straight
    # through. Both are removed, or the codes would spend its precision on them.
    real = kept[:, None, :, None]
    center = center_of(v, keep)
    keys = torch.where(real, k - center_of(k, keep), 0.0)
    values = torch.where(real, v - center, 0.0)
    queries = _rounded(q.float(), (3,), formats.keys) * (scale * math.log2(math.e))

    top = queries.new_full((*q.shape[:3], 1), -1e30)
    mass = torch.zeros_like(top)
    total = torch.zeros_like(queries)
    for start in range(0, k.shape[2], step):
        tile = slice(start, start + step)
        scores = queries @ _rounded(keys[:, :, tile], (2, 3), formats.keys).mT
        scores = scores.masked_fill(~kept[:, None, None, tile], -math.inf)
        # Probabilities are rounded against the maximum of their own tile. Otherwise a long, flat
        # tail would all round to zero.
        tile_top = scores.amax(3, keepdim=True).clamp(min=-1e30)
        weights = (scores - tile_top + _range_bits(formats.values)).exp2()
        new_top = torch.maximum(top, tile_top)
        old_share = (top - new_top).exp2()
        new_share = (tile_top - new_top).exp2()
        top = new_top
        mass = mass * old_share + weights.sum(3, keepdim=True) * new_share
        rounded_values = _rounded(values[:, :, tile], (2, 3), formats.values)
        product = _nearest(weights, formats.values) @ rounded_values
        total = total * old_share + product * new_share
    return (divide(total, mass) + center).to(q.dtype).transpose(1, 2).contiguous()


def center_of(x: Tensor, keep: Tensor | None = None) -> Tensor:
    """The float32 mean of evenly spaced tokens, as (B, H, 1, D)."""
    stride = -(-x.shape[2] // SAMPLE)
    # The sample skips the first token of a long sequence, which is often unlike the rest.
    spaced = slice(stride // 2, None, stride)
    sample = x[:, :, spaced].float()
    if keep is None:
        return sample.mean(2, keepdim=True)
    counted = keep[:, None, spaced, None]
    total = torch.where(counted, sample, 0.0).sum(2, keepdim=True)
    count = counted.sum(2, keepdim=True).clamp(min=1)
    return total / count


def _rounded(x: Tensor, axes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Round values to a format, with one scale along `axes`."""
    top = x.abs().amax(axes, keepdim=True)
    if dtype == torch.int8:
        top = top.clamp(min=SMALLEST_POWER)
        inverse = top.new_tensor(127.0) / top
        return (x.double() * inverse).round().float() * (top / 127)
    # The scale is the power of two that divides `top` to just below the format's range. Keeping
    # only the exponent's bits rounds down to a power of two.
    power = (top.view(torch.int32) & 0x7F800000).view(torch.float32)
    scales = power.clamp(min=SMALLEST_POWER) * 2.0 ** (1 - _range_bits(dtype))
    return _nearest(x / scales, dtype) * scales


def _range_bits(dtype: torch.dtype) -> int:
    """Both kinds of FP8 are computed as e4m3. At its own range, e4m3fnuz gives the same numbers."""
    if dtype == torch.float16:
        return RANGE_BITS[dtype]
    return RANGE_BITS[E4M3]


def _nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float16:
        return x.half().float()
    return to_e4m3(x).float()
