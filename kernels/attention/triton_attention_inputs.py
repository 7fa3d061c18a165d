"""Quantizing queries, keys and values to FP8 with one scale for each head: one pass measures, one writes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..linear.gpu.hardware import LIMITS
from ..linear.gpu.triton_numbers import scale_for, to_byte

_PARTS = tl.constexpr(32)  # programs that share a head. Their results are combined in a fixed order, with no atomics
_ROWS = tl.constexpr(32)


def quantize_heads(x: Tensor, keep: Tensor | None, codes: Tensor, center: bool = False) -> Tensor:
    """Fill `codes`, which may be longer and wider than x (B, H, L, D) and have any strides. Returns scales (B, H).

    Tokens where `keep` (B, L) is false count for nothing and become zero. `center` subtracts the mean token.
    """
    batch, heads, length, width = x.shape
    padded_length, padded_width = codes.shape[2:]
    x = x if x.stride(3) == 1 else x.contiguous()
    # For each part and channel: the sum, the minimum, the maximum and the count.
    parts = x.new_empty((batch, heads, _PARTS.value, 4, padded_width), dtype=torch.float32)
    scales = x.new_empty((batch, heads), dtype=torch.float32)
    grid, source = (_PARTS.value, heads, batch), (x, keep, parts, length, *x.stride()[:3])
    _measure[grid](*source, width, padded_width, num_warps=8)
    _write[grid](
        *source, codes, scales, padded_length, *codes.stride(), center, LIMITS[codes.dtype], width, padded_width
    )
    return scales


@triton.jit
def _tokens(
    x: tl.tensor,
    keep: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    row_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some tokens of one head, and which of their entries are real."""
    kept, channels = rows < length, tl.arange(0, PADDED)
    if keep is not None:
        kept = tl.load(keep + tl.program_id(2) * length + rows, kept, 0) != 0
    real = kept[:, None] & (channels < WIDTH)[None, :]
    return tl.load(x + rows[:, None].to(tl.int64) * row_stride + channels[None, :], real, 0.0).to(tl.float32), real


@triton.jit(do_not_specialize=["length"])
def _measure(
    x: tl.tensor,
    keep: tl.tensor,
    parts: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    part, head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    x += batch * batch_stride + head * head_stride
    total, count = tl.zeros((_ROWS, PADDED), tl.float32), tl.zeros((_ROWS, PADDED), tl.float32)
    low, high = total + float("inf"), total - float("inf")
    for start in range(part * _ROWS, length, _PARTS * _ROWS):
        values, real = _tokens(x, keep, start + tl.arange(0, _ROWS), length, row_stride, WIDTH, PADDED)
        total += values
        count += real.to(tl.float32)
        low = tl.where(real, tl.minimum(low, values), low)
        high = tl.where(real, tl.maximum(high, values), high)
    places = parts + ((batch * tl.num_programs(1) + head) * _PARTS + part) * 4 * PADDED + tl.arange(0, PADDED)
    tl.store(places, tl.sum(total, 0))
    tl.store(places + PADDED, tl.min(low, 0))
    tl.store(places + 2 * PADDED, tl.max(high, 0))
    tl.store(places + 3 * PADDED, tl.sum(count, 0))


@triton.jit(do_not_specialize=["length"])
def _write(
    x: tl.tensor,
    keep: tl.tensor,
    parts: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded_length: tl.tensor,
    out_batch_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_channel_stride: tl.tensor,
    CENTER: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    part, head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    index, channels = batch * tl.num_programs(1) + head, tl.arange(0, PADDED)
    places = parts + (index * _PARTS + tl.arange(0, _PARTS))[:, None] * 4 * PADDED + channels[None, :]
    if CENTER:
        mean = tl.sum(tl.load(places), 0) / tl.maximum(tl.sum(tl.load(places + 3 * PADDED), 0), 1.0)
    else:
        mean = tl.zeros((PADDED,), tl.float32)
    low, high = tl.min(tl.load(places + PADDED), 0), tl.max(tl.load(places + 2 * PADDED), 0)
    scale = scale_for(tl.max(tl.maximum(high - mean, mean - low), 0), LIMIT)
    tl.store(scales + index, scale, part == 0)

    x += batch * batch_stride + head * head_stride
    codes += batch * out_batch_stride + head * out_head_stride
    for start in range(part * _ROWS, padded_length, _PARTS * _ROWS):
        rows = start + tl.arange(0, _ROWS)
        values, real = _tokens(x, keep, rows, length, row_stride, WIDTH, PADDED)
        rounded = to_byte(tl.where(real, (values - mean[None, :]) / scale, 0.0), codes.dtype.element_ty, LIMIT)
        offsets = rows[:, None].to(tl.int64) * out_row_stride + channels[None, :].to(tl.int64) * out_channel_stride
        tl.store(codes + offsets, rounded, (rows < padded_length)[:, None])
