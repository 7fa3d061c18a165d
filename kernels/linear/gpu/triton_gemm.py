"""Products of 8-bit and 4-bit codes, with their epilogue: scales, low-rank branch and bias.

Hopper and Ada sum FP8 products in about 14 bits, so the sum moves into float32 at least every
128 terms.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...backend import Problem
from ...numbers import E4M3
from ...schemes.base import Tensors
from .hardware import capability, prefers_block_scales
from .layouts import BLOCK
from .tiles import Tile, tile_for
from .triton_branch import add_branch
from .triton_quantize4 import Fp4Input

# This many tiles of rows are processed together, so that their operands stay in the cache.
_BAND = tl.constexpr(8)
_E8M0_ONE = tl.constexpr(127)


def gemm8(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    tensors: Tensors,
    problem: Problem,
    group: int | None = None,
    low: Tensor | None = None,
) -> Tensor:
    """Apply a layer with an 8-bit weight to the 8-bit codes and scales of x.

    `low` is the first product of a low-rank branch that is not already in the weight.
    """
    target = problem.target
    is_fp8 = codes.dtype.is_floating_point
    promote = is_fp8 and capability(target) == 89
    tile = tile_for("gemm8 with two sums" if group or promote else "gemm8", target)
    span = 1
    if group and tensors["output_scales"].shape[1] < problem.out_features:
        span = BLOCK
    out = codes.new_empty((len(codes), problem.out_features), dtype=problem.dtype)
    _gemm8[grid_for(out, tile)](
        codes,
        weight,
        scales,
        **epilogue_arguments(out, low, tensors, tile),
        k=problem.in_features,
        GROUP=group,
        SPAN=span,
        PROMOTE=promote,
        UNIT_SCALES=is_fp8 and prefers_block_scales(target),
        DEPTH=min(group or tile.depth, tile.depth),
    )
    return out


def gemm4(x: Fp4Input, tensors: Tensors, problem: Problem) -> Tensor:
    """Apply a layer with an FP4 weight to its quantized input."""
    tile = tile_for("gemm4", problem.target)
    # The type of the scales selects the instruction.
    scale_type = E4M3 if problem.scheme.name == "nvfp4" else torch.uint8
    out = x.codes.new_empty((len(x.codes), problem.out_features), dtype=problem.dtype)
    _gemm4[grid_for(out, tile)](
        x.codes,
        tensors["codes"],
        x.scales.view(scale_type),
        tensors["scales"].view(scale_type),
        **epilogue_arguments(out, x.low, tensors, tile),
        row_bytes=x.codes.shape[1],
        GROUP=problem.scheme.input_step,
        DEPTH=tile.depth,
    )
    return out


def finish(
    product: Tensor,
    tensors: Tensors,
    problem: Problem,
    scales: Tensor | None = None,
    low: Tensor | None = None,
) -> Tensor:
    """Apply only the epilogue, to a product that a library made. `scales` has one entry per token.

    Where the types allow, it overwrites the product, much of which is still in the cache.
    """
    product = product.contiguous()
    out = product
    if product.dtype != problem.dtype:
        out = product.new_empty(product.shape, dtype=problem.dtype)
    elif scales is None and low is None and not tensors.keys() & {"output_scales", "bias"}:
        return product
    tile = Tile(128, 128, 16 if low is None else 8, 1)
    _finish[grid_for(out, tile)](product, scales, **epilogue_arguments(out, low, tensors, tile))
    return out


def grid_for(out: Tensor, tile: Tile) -> tuple[int]:
    m, n = out.shape
    return (triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns),)


def epilogue_arguments(
    out: Tensor, low: Tensor | None, tensors: Tensors, tile: Tile
) -> dict[str, object]:
    arguments: dict[str, object] = {
        "output_scales": tensors.get("output_scales"),
        "low": low,
        "up": None,
        "bias": tensors.get("bias"),
        "out": out,
        "m": out.shape[0],
        "n": out.shape[1],
        "RANK": 0,
        "LOW_PARTS": 0,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    if low is not None:
        arguments |= {"up": tensors["up"], "RANK": low.shape[2], "LOW_PARTS": low.shape[0]}
    return arguments


@triton.jit
def place_tile(
    m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row and column.

    They are int64, because a long video's activations exceed 2^31 elements.
    """
    band_size = _BAND * tl.cdiv(n, COLUMNS)
    first, index = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(m, ROWS) - first, _BAND)
    return (first + index % height).to(tl.int64) * ROWS, (index // height).to(tl.int64) * COLUMNS


@triton.jit
def _offsets(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    return tl.arange(0, HEIGHT)[:, None] * stride + tl.arange(0, WIDTH)[None, :]


@triton.jit
def epilogue(
    total: tl.tensor,
    output_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    RANK: tl.constexpr,
    LOW_PARTS: tl.constexpr,
) -> None:
    """Scale the tile that starts at (row, column), add the branch and the bias, and store it."""
    # Offsets within the tile have 32 bits, which saves registers.
    rows = tl.arange(0, total.shape[0])
    columns = tl.arange(0, total.shape[1])
    has_row = rows < (m - row).to(tl.int32)
    has_column = columns < (n - column).to(tl.int32)
    if output_scales is not None:
        total *= tl.load(output_scales + column + columns, has_column, 0.0)[None, :]
    if RANK > 0:
        total = add_branch(total, low, up, row, column, m, n, RANK, LOW_PARTS)
    if bias is not None:
        total += tl.load(bias + column + columns, has_column, 0.0).to(tl.float32)[None, :]
    corner = out + row * n + column
    tl.store(
        corner + _offsets(total.shape[0], total.shape[1], n),
        total.to(out.dtype.element_ty),
        has_row[:, None] & has_column[None, :],
    )


@triton.jit
def _dot_with_unit_scales(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Multiply FP8 tiles with the block-scaled instruction. Scales of 1 change no result."""
    left_scales = tl.full((left.shape[0], left.shape[1] // 32), _E8M0_ONE, tl.uint8)
    right_scales = tl.full((right.shape[1], right.shape[0] // 32), _E8M0_ONE, tl.uint8)
    return tl.dot_scaled(left, left_scales, "e4m3", right, right_scales, "e4m3", total)


@triton.jit
def _partial_sum(left: tl.tensor, right: tl.tensor, UNIT_SCALES: tl.constexpr) -> tl.tensor:
    if UNIT_SCALES:
        zeros = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
        sums = _dot_with_unit_scales(left, right, zeros)
    else:
        sums = tl.dot(left, right)
    return sums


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
    LOW_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PROMOTE: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of a product of 8-bit codes.

    With a GROUP, each run of that many inputs has its own scales, and SPAN outputs share each scale
    of the weight.
    """
    row, column = place_tile(m, n, ROWS, COLUMNS)
    rows = row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)
    depths = tl.arange(0, DEPTH)
    codes += row * k
    weight += column * k
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if codes.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, k, DEPTH):
        remaining = (start + depths < k)[None, :]
        left = tl.load(
            codes + start + _offsets(ROWS, DEPTH, k), (rows < m)[:, None] & remaining, 0.0
        )
        right = tl.trans(
            tl.load(
                weight + start + _offsets(COLUMNS, DEPTH, k),
                (columns < n)[:, None] & remaining,
                0.0,
            )
        )
        if GROUP is not None:
            # The scales are asked for first, so that they arrive while the product runs.
            by_row = tl.load(scales + start // GROUP * m + rows, rows < m, 0.0)[:, None]
            own = output_scales + start // GROUP * tl.cdiv(n, SPAN)
            if COLUMNS <= SPAN:
                by_tile = tl.load(own + column // SPAN)
                total += _partial_sum(left, right, UNIT_SCALES) * (by_row * by_tile)
            else:
                by_column = tl.load(own + columns // SPAN, columns < n, 0.0)[None, :]
                total += _partial_sum(left, right, UNIT_SCALES) * by_row * by_column
        elif UNIT_SCALES:
            total = _dot_with_unit_scales(left, right, total)
        elif PROMOTE:
            # Ada's FP8 accumulator is as narrow as Hopper's, but on Ada the argument only keeps
            # this addition separate from the product.
            total += tl.dot(left, right, max_num_imprecise_acc=DEPTH)
        else:
            # Hopper's FP8 accumulator keeps about 14 bits. This moves each step's sum into a true
            # float32.
            total = tl.dot(left, right, total, max_num_imprecise_acc=DEPTH, out_dtype=total.dtype)
    if GROUP is not None:
        epilogue(total, None, low, up, bias, out, row, column, m, n, RANK, LOW_PARTS)
    else:
        scaled = total.to(tl.float32) * tl.load(scales + rows, rows < m, 0.0)[:, None]
        epilogue(scaled, output_scales, low, up, bias, out, row, column, m, n, RANK, LOW_PARTS)


@triton.jit
def _unswizzled(
    scales: tl.tensor, rows: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Load the next COUNT of the `width` scales in each of HEIGHT rows.

    The scales of 128 rows lie together in memory.
    """
    exists = (tl.arange(0, HEIGHT // 128) * 128 < rows)[:, None]
    stored = tl.load(scales + _offsets(HEIGHT // 128, 128 * COUNT, 128 * width), exists, 0.0)
    stored = tl.reshape(stored, (HEIGHT // 128, COUNT // 4, 32, 4, 4))
    return tl.reshape(tl.permute(stored, (0, 3, 2, 1, 4)), (HEIGHT, COUNT))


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
    LOW_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of a product of 4-bit codes.

    The inputs are padded to a multiple of DEPTH and the scales to whole tiles, so only the rows
    need masks.
    """
    row, column = place_tile(m, n, ROWS, COLUMNS)
    rows = row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)
    width = row_bytes // (GROUP // 2)
    codes += row * row_bytes
    weight += column * row_bytes
    scales += row * width
    weight_scales += column * width
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(row_bytes // (DEPTH // 2)):
        left = tl.load(
            codes + step * (DEPTH // 2) + _offsets(ROWS, DEPTH // 2, row_bytes),
            (rows < m)[:, None],
            0,
        )
        right = tl.load(
            weight + step * (DEPTH // 2) + _offsets(COLUMNS, DEPTH // 2, row_bytes),
            (columns < n)[:, None],
            0,
        )
        left_scales = _unswizzled(
            scales + step * (128 * DEPTH // GROUP), m - row, width, ROWS, DEPTH // GROUP
        )
        right_scales = _unswizzled(
            weight_scales + step * (128 * DEPTH // GROUP),
            n - column,
            width,
            COLUMNS,
            DEPTH // GROUP,
        )
        total = tl.dot_scaled(
            left, left_scales, "e2m1", tl.trans(right), right_scales, "e2m1", total
        )
    epilogue(total, output_scales, low, up, bias, out, row, column, m, n, RANK, LOW_PARTS)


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
    LOW_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = place_tile(m, n, ROWS, COLUMNS)
    rows = row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    total = tl.load(product + rows[:, None] * n + columns[None, :], inside, 0.0).to(tl.float32)
    if scales is not None:
        total *= tl.load(scales + rows, rows < m, 0.0)[:, None]
    epilogue(total, output_scales, low, up, bias, out, row, column, m, n, RANK, LOW_PARTS)
