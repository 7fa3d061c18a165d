"""Products of 8-bit and of 4-bit codes, and their epilogue: scales, the low-rank branch and the bias."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...backend import Problem
from ...numbers import E4M3
from ...schemes.base import Tensors
from .hardware import stages, two_sum_step
from .layouts import FP4_STEP, RANK_STEP

_TILE = tl.constexpr(128)  # rows and columns of output for each program; also the height of a tile of swizzled scales
_BAND = tl.constexpr(8)  # tiles of rows that are worked across together, so that their operands stay in the cache
_RANK_STEP = tl.constexpr(RANK_STEP)


def gemm8(
    x: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, tensors: Tensors, problem: Problem, group: int | None
) -> Tensor:
    """The layer from x's 8-bit codes and scales and an 8-bit weight. Only the low-rank branch reads x itself."""
    out, grid, epilogue = _begin(x, tensors, problem)
    _gemm8[grid](
        codes,
        weight,
        scales,
        **epilogue,
        k=problem.in_features,
        GROUP=group,
        DEPTH=min(group, two_sum_step(problem.target)) if group else 128,
        num_warps=8,
        num_stages=stages(problem.target),
    )
    return out


def gemm4(x: Tensor, codes: Tensor, scales: Tensor, tensors: Tensors, problem: Problem) -> Tensor:
    """The layer from x's FP4 codes and swizzled scales."""
    out, grid, epilogue = _begin(x, tensors, problem)
    scale_type = E4M3 if problem.scheme.name == "nvfp4" else torch.uint8  # the type selects the instruction
    _gemm4[grid](
        codes,
        tensors["codes"],
        scales.view(scale_type),
        tensors["scales"].view(scale_type),
        **epilogue,
        row_bytes=codes.shape[1],
        GROUP=problem.scheme.input_step,
        DEPTH=FP4_STEP,
        num_warps=8,
        num_stages=stages(problem.target),
    )
    return out


def finish(x: Tensor, product: Tensor, tensors: Tensors, problem: Problem, scales: Tensor | None = None) -> Tensor:
    """The epilogue alone, for a product of codes that a library made. `scales` has one entry for each token."""
    out, grid, epilogue = _begin(x, tensors, problem)
    _finish[grid](product.contiguous(), scales, **epilogue, num_warps=8 if "up" in tensors else 16, num_stages=1)
    return out


def _begin(x: Tensor, tensors: Tensors, problem: Problem) -> tuple[Tensor, tuple[int], dict[str, object]]:
    m, n = len(x), problem.out_features
    out = x.new_empty(m, n)
    low = x @ tensors["down"] if "down" in tensors else None
    arguments: dict[str, object] = {name: tensors.get(name) for name in ("output_scales", "up", "bias")}
    arguments |= {"low": low, "out": out, "m": m, "n": n, "RANK": 0 if low is None else low.shape[1]}
    return out, (triton.cdiv(m, _TILE.value) * triton.cdiv(n, _TILE.value),), arguments


@triton.jit
def _place(m: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and column. In int64: a long video's activations pass 2^31 elements."""
    band_size = _BAND * tl.cdiv(n, _TILE)
    first, index = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(m, _TILE) - first, _BAND)
    return (first + index % height).to(tl.int64) * _TILE, (index // height).to(tl.int64) * _TILE


@triton.jit
def _epilogue(
    total: tl.tensor,
    output_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    RANK: tl.constexpr,
) -> None:
    if output_scales is not None:
        total *= tl.load(output_scales + columns, columns < n, 0.0)[None, :]
    if RANK > 0:
        for start in range(0, RANK, _RANK_STEP):
            ranks = start + tl.arange(0, _RANK_STEP)
            left = tl.load(low + rows[:, None] * RANK + ranks[None, :], (rows < m)[:, None], 0.0)
            right = tl.load(up + columns[:, None] * RANK + ranks[None, :], (columns < n)[:, None], 0.0)
            total = tl.dot(left, tl.trans(right), total)
    if bias is not None:
        total += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["m"])
def _gemm8(
    codes: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    RANK: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, column = _place(m, n)
    within, depths = tl.arange(0, _TILE), tl.arange(0, DEPTH)
    rows, columns = row + within, column + within
    offsets = within[:, None] * k + depths[None, :]
    codes, weight = codes + row * k, weight + column * k
    total = tl.zeros((_TILE, _TILE), tl.int32 if codes.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, k, DEPTH):
        remaining = (start + depths < k)[None, :]
        left = tl.load(codes + start + offsets, (rows < m)[:, None] & remaining, 0.0)
        right = tl.trans(tl.load(weight + start + offsets, (columns < n)[:, None] & remaining, 0.0))
        if GROUP is not None:
            part = tl.dot(left, right) * tl.load(scales + start // GROUP * m + rows, rows < m, 0.0)[:, None]
            total += part * tl.load(output_scales + start // GROUP * n + columns, columns < n, 0.0)[None, :]
        else:
            # Hopper's FP8 accumulator keeps about 14 bits. This moves each step's sum into a true float32.
            total = tl.dot(left, right, total, max_num_imprecise_acc=DEPTH, out_dtype=total.dtype)
    if GROUP is not None:
        _epilogue(total, None, low, up, bias, out, rows, columns, m, n, RANK)
    else:
        scaled = total.to(tl.float32) * tl.load(scales + rows, rows < m, 0.0)[:, None]
        _epilogue(scaled, output_scales, low, up, bias, out, rows, columns, m, n, RANK)


@triton.jit
def _unswizzled(scales: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The next COUNT scales of 128 rows, which lie together in memory."""
    stored = tl.reshape(tl.load(scales + tl.arange(0, _TILE * COUNT)), (COUNT // 4, 32, 4, 4))
    return tl.reshape(tl.permute(stored, (2, 1, 0, 3)), (_TILE, COUNT))


@triton.jit(do_not_specialize=["m"])
def _gemm4(
    codes: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    weight_scales: tl.tensor,
    output_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    row_bytes: tl.tensor,
    RANK: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The inputs are padded to a multiple of DEPTH and the scales to whole tiles, so only rows need masks."""
    row, column = _place(m, n)
    within = tl.arange(0, _TILE)
    rows, columns = row + within, column + within
    offsets = within[:, None] * row_bytes + tl.arange(0, DEPTH // 2)[None, :]
    codes, weight = codes + row * row_bytes, weight + column * row_bytes
    scales += row * (row_bytes // (GROUP // 2))
    weight_scales += column * (row_bytes // (GROUP // 2))
    total = tl.zeros((_TILE, _TILE), tl.float32)
    for step in range(row_bytes // (DEPTH // 2)):
        left = tl.load(codes + step * (DEPTH // 2) + offsets, (rows < m)[:, None], 0)
        right = tl.load(weight + step * (DEPTH // 2) + offsets, (columns < n)[:, None], 0)
        left_scales = _unswizzled(scales + step * (_TILE * DEPTH // GROUP), DEPTH // GROUP)
        right_scales = _unswizzled(weight_scales + step * (_TILE * DEPTH // GROUP), DEPTH // GROUP)
        total = tl.dot_scaled(left, left_scales, "e2m1", tl.trans(right), right_scales, "e2m1", total)
    _epilogue(total, output_scales, low, up, bias, out, rows, columns, m, n, RANK)


@triton.jit(do_not_specialize=["m"])
def _finish(
    product: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    RANK: tl.constexpr,
) -> None:
    row, column = _place(m, n)
    rows, columns = row + tl.arange(0, _TILE), column + tl.arange(0, _TILE)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    total = tl.load(product + rows[:, None] * n + columns[None, :], inside, 0.0).to(tl.float32)
    if scales is not None:
        total *= tl.load(scales + rows, rows < m, 0.0)[:, None]
    _epilogue(total, output_scales, low, up, bias, out, rows, columns, m, n, RANK)
