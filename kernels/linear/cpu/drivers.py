"""The loops around the routines. Every thread runs one, and takes tasks from a shared counter until none is left.

An output is summed in the same order whichever task it falls in, so the number of threads cannot change the result.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .jit import call
from .vector import I8, I64, LINE, Value


class Plan(NamedTuple):
    """What is the same for each call of a layer. Sizes are in bytes."""

    gather: int  # this and the next five are routines
    down_tile: int
    round: int
    expand: int  # zero if the tile is one row, which reads the stored weights itself
    tile: int
    finish: int
    integer: int
    n: int
    rank: int
    rows: int  # of a tile
    width: int
    down_width: int
    float_steps: int
    rounding_steps: int  # float steps that share an activation scale
    steps: int  # of the main product: groups if it is on integers
    block_steps: int  # those whose expanded weights fit the first-level cache
    step_size: int  # of a tile's activations
    hidden_size: int  # of a tile's x · down
    codes_size: int  # of a panel
    scales_size: int
    low_rank_item: int
    y_item: int
    buffer_size: int


class Split(NamedTuple):
    """How a call on `m` rows is divided."""

    m: int
    threads: int
    block_tiles: int  # a task's share of the output
    block_panels: int
    scratch_size: int  # for each thread, at the start of the call's memory
    hidden: int  # this and the next are offsets into that memory
    activations: int
    memory_size: int


class Job(NamedTuple):
    """One call's addresses. In memory the counters come first, then this, the split and the plan."""

    x: int
    x_stride: int
    y: int
    memory: int
    codes: int
    scales: int
    outer: int
    bias: int
    smooth: int
    input_scale: int
    down: int
    up: int


COUNTERS = 4  # each driver numbers its threads with one, and its tasks with another


def prepare(address: int) -> None:
    """For each tile of rows, x · down and the rounded activations."""
    job, split, plan = _read(address)
    scratch = job.memory + _take(address) * split.scratch_size
    while True:
        tile = _take(address + 8)
        row = tile * plan.rows
        if row >= split.m:
            return
        out = job.memory + split.activations + tile * plan.steps * plan.step_size
        raw = scratch if plan.integer else out
        call(plan.gather, (job.x + row * job.x_stride, job.x_stride, split.m - row, plan.float_steps, raw))
        for first in range(0, plan.rank, plan.down_width):
            hidden = job.memory + split.hidden + tile * plan.hidden_size + 4 * first * plan.rows
            down = job.down + first * plan.low_rank_item
            call(plan.down_tile, (raw, down, plan.rank * plan.low_rank_item, plan.float_steps, hidden))
        if plan.integer:
            call(plan.round, (raw, plan.steps, job.smooth, job.input_scale, out))
        else:
            call(plan.round, (raw, plan.steps, plan.rounding_steps, job.smooth, job.input_scale))


def multiply(address: int) -> None:
    """Each task is a block of the output."""
    job, split, plan = _read(address)
    buffer = job.memory + _take(address + 16) * split.scratch_size
    all_tiles, all_panels = -(-split.m // plan.rows), -(-plan.n // plan.width)
    across = -(-all_panels // split.block_panels)
    while True:
        task = _take(address + 24)
        tile, panel = task // across * split.block_tiles, task % across * split.block_panels
        if tile >= all_tiles:
            return
        tiles = range(tile, min(tile + split.block_tiles, all_tiles))
        panels = range(panel, min(panel + split.block_panels, all_panels))
        _sum_block(job, split, plan, tiles, panels, buffer)
        _finish_block(job, split, plan, tiles, panels, buffer + plan.buffer_size)


@register_jitable(error_model="numpy")
def _sum_block(job: Job, split: Split, plan: Plan, tiles: range, panels: range, buffer: int) -> None:
    """Expand a piece of a panel at a time, and run all the rows over it. The [panel][tile] sums follow the buffer."""
    tile_size = plan.steps * plan.step_size
    for step in range(0, plan.steps, plan.block_steps):
        count, sums = min(plan.block_steps, plan.steps - step), buffer + plan.buffer_size
        for panel in panels:
            codes, scales = job.codes + panel * plan.codes_size, job.scales + panel * plan.scales_size
            if plan.expand:
                call(plan.expand, (codes, scales, plan.codes_size, step, count, buffer))
            for tile in tiles:
                activations = job.memory + split.activations + tile * tile_size + step * plan.step_size
                if plan.expand:
                    call(plan.tile, (activations, tile_size, buffer, count, sums, step))
                else:
                    call(plan.tile, (activations, codes, scales, count, sums))
                sums += 4 * plan.rows * plan.width


@register_jitable(error_model="numpy")
def _finish_block(job: Job, split: Split, plan: Plan, tiles: range, panels: range, block: int) -> None:
    """Along the rows, so that y is written in long runs."""
    stride = plan.n * plan.y_item
    for tile in tiles:
        hidden, rows = job.memory + split.hidden + tile * plan.hidden_size, min(plan.rows, split.m - tile * plan.rows)
        for panel in panels:
            sums = block + ((panel - panels.start) * len(tiles) + tile - tiles.start) * 4 * plan.rows * plan.width
            column, width = panel * plan.width, min(plan.width, plan.n - panel * plan.width)
            outer, bias = job.outer + 4 * column, job.bias + 4 * column
            up = job.up + column * plan.rank * plan.low_rank_item
            y = job.y + tile * plan.rows * stride + column * plan.y_item
            for row in range(plan.rows, 2 * plan.rows):  # the next tile's
                for offset in range(0, width * plan.y_item, LINE):
                    _prefetch(y + row * stride + offset)
            if rows == plan.rows and width == plan.width:
                call(plan.finish, (sums, outer, bias, hidden, up, plan.rank, y, stride))
            else:  # an edge: finish in place, and copy the part that exists
                call(plan.finish, (sums, outer, bias, hidden, up, plan.rank, sums, 4 * plan.width))
                for row in range(rows):
                    _copy(y + row * stride, sums + 4 * row * plan.width, width * plan.y_item)


@intrinsic
def _read(typing_context: Any, address: Any) -> Any:
    result = types.Tuple([types.NamedUniTuple(types.int64, len(kind._fields), kind) for kind in (Job, Split, Plan)])

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        start = builder.add(values[0], ir.Constant(I64, 8 * COUNTERS))
        return builder.load(builder.inttoptr(start, context.get_value_type(result).as_pointer()))

    return result(types.int64), generate


@intrinsic
def _take(typing_context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw(
            "add", builder.inttoptr(values[0], I64.as_pointer()), ir.Constant(I64, 1), "monotonic"
        )

    return types.int64(types.int64), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        Value(builder, values[0]).prefetch(level=2)

    return types.void(types.int64), generate


@intrinsic
def _copy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        target, source = (builder.inttoptr(value, I8.as_pointer()) for value in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate
