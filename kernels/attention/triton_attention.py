"""Attention on FP8 tensor cores: our kernel, and FlashInfer's behind our quantizer. `kernels.attention` defines it."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Target
from ..linear.gpu.hardware import FNUZ, byte_type, stages, two_sum_step
from . import PROBABILITY_BITS
from .triton_attention_inputs import quantize_heads

_QUERIES = tl.constexpr(128)
_NOTHING = tl.constexpr(-1e30)  # the top score when no key counts. Finite, so that two of them can be subtracted


def triton_attention(q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, scale: float, target: Target) -> Tensor:
    """(B, H, L, D) in, (B, L, H, D) out."""
    (batch, heads, queries, width), keys, byte = q.shape, k.shape[2], byte_type(target)
    step = two_sum_step(target)
    # Padded with zeros to whole tiles, so that the loop's loads need no masks.
    tiles, padded_keys = triton.cdiv(queries, _QUERIES.value), triton.cdiv(keys, step) * step
    padded_width = max(32, triton.next_power_of_2(width))
    q8 = q.new_empty((batch, heads, tiles * _QUERIES.value, padded_width), dtype=byte)
    k8 = q.new_empty((batch, heads, padded_keys, padded_width), dtype=byte)
    # FP8 tensor cores want both operands contiguous along the sum, which for V is over keys.
    v8 = q.new_empty((batch, heads, padded_width, padded_keys), dtype=byte)
    scales = quantize_heads(q, None, q8), quantize_heads(k, keep, k8, center=True), quantize_heads(v, keep, v8.mT)
    out = q.new_empty(batch, queries, heads, width)
    _attend[tiles, heads, batch](
        q8,
        k8,
        v8,
        *scales,
        keep,
        out,
        scale * math.log2(math.e),
        queries,
        keys,
        padded_keys,
        step,
        PROBABILITY_BITS - (byte == FNUZ),
        width,
        padded_width,
        num_warps=8,
        num_stages=stages(target),
    )
    return out


def flashinfer_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, target: Target) -> Tensor:
    """FP8 attention by FlashInfer's Hopper kernel, which takes no mask, and heads of 64 or 128."""
    from flashinfer import single_prefill_with_kv_cache

    q8, k8, v8 = (x.new_empty(x.transpose(1, 2).shape, dtype=byte_type(target)) for x in (q, k, v))
    q_scales = quantize_heads(q, None, q8.transpose(1, 2))
    k_scales = quantize_heads(k, None, k8.transpose(1, 2), center=True)
    v_scales = quantize_heads(v, None, v8.transpose(1, 2))
    out = q.new_empty(q8.shape)
    for i in range(len(q)):
        out[i] = single_prefill_with_kv_cache(
            q8[i], k8[i], v8[i], q_scales[i], k_scales[i], v_scales[i], o_dtype=q.dtype, sm_scale=scale, backend="fa3"
        )
    return out


@triton.jit(do_not_specialize=["queries", "keys"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    keep: tl.tensor,
    out: tl.tensor,
    log2_scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    padded_keys: tl.tensor,
    KEYS: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    head, batch, heads = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(1)
    index = batch * heads + head
    rows = tl.program_id(0) * _QUERIES + tl.arange(0, _QUERIES)
    within, channels = tl.arange(0, KEYS), tl.arange(0, PADDED)
    # Offsets within one head fit in int32. Those between heads need not.
    query = tl.load(q + index * tl.num_programs(0) * _QUERIES * PADDED + (rows[:, None] * PADDED + channels[None, :]))
    k += index * padded_keys * PADDED
    v += index * padded_keys * PADDED
    scale = tl.load(q_scales + index) * tl.load(k_scales + index) * log2_scale
    scale = tl.maximum(scale, 1e-37, propagate_nan=tl.PropagateNan.ALL)  # zero times a masked score would be NaN

    top = tl.full((_QUERIES,), _NOTHING, tl.float32)
    mass = tl.zeros((_QUERIES,), tl.float32)
    total = tl.zeros((_QUERIES, PADDED), tl.float32)
    for start in range(0, padded_keys, KEYS):
        columns = start + within
        key = tl.load(k + (columns[:, None] * PADDED + channels[None, :]))
        scores = tl.dot(query, tl.trans(key))
        if keep is not None:
            kept = tl.load(keep + batch * keys + columns, columns < keys, 0) != 0
            scores += tl.where(kept, 0.0, float("-inf"))[None, :]
        elif start + KEYS > keys:
            scores += tl.where(columns < keys, 0.0, float("-inf"))[None, :]

        # Probabilities are rounded against their own tile's top, or a long, flat tail would all round to zero.
        tile_top = tl.maximum(tl.max(scores, 1) * scale, _NOTHING)
        weights = tl.exp2(scores * scale - (tile_top - BITS)[:, None])
        new_top = tl.maximum(top, tile_top)
        old_share, new_share = tl.exp2(top - new_top), tl.exp2(tile_top - new_top)
        top = new_top
        mass = mass * old_share + tl.sum(weights, 1) * new_share
        # Each tile's product starts from zero, because Hopper's FP8 accumulator keeps only about 14 bits.
        value = tl.load(v + (channels[:, None] * padded_keys + columns[None, :]))
        total = (
            total * old_share[:, None] + tl.dot(weights.to(v.dtype.element_ty), tl.trans(value)) * new_share[:, None]
        )

    total *= (tl.load(v_scales + index) / tl.where(mass == 0, 1.0, mass))[:, None]
    places = ((batch * queries + rows) * heads + head)[:, None] * WIDTH + channels[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < queries)[:, None] & (channels < WIDTH)[None, :])
