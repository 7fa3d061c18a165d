"""How a layer is divided among ranks, and how any scheme's tensors are cut accordingly.

| Split | A rank holds | Communication |
|---|---|---|
| Column | Some outputs | None |
| Row | Some inputs, and their part of the low-rank branch | An all-reduce; rank 0 adds the bias |
| Gather | Some outputs, for modulation and models with no architecture | An all-gather |
| Packed | Its share of each section of a column or row layer | As for column or row |

Quantized weights do not depend on the number of ranks, because scales are taken over whole rows
before the cut. A dynamic FP8 activation scale in a row split sees only that rank's inputs, so
results vary a little with `--tp`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.schemes.base import Axis, Side
from .files.lazy import Index, Lazy

Ranges = tuple[range, ...]


@dataclass(frozen=True)
class Ranks:
    """One rank's place in a tensor-parallel group. A plan needs no `group`."""

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> Self:
        if group is None:
            return cls()
        return cls(dist.get_rank(group), dist.get_world_size(group), group)


@dataclass(frozen=True)
class Split:
    """How one linear is divided among ranks.

    column: each rank computes some outputs. gather: the same, then all ranks get them all.
    row: each rank is given some inputs, and the results are summed.
    """

    kind: Literal["whole", "column", "gather", "row"]
    # The relative sizes of parts that lie side by side on the divided side, such as Q, K and V.
    # Each rank takes its share of every part.
    sections: tuple[int, ...] = (1,)

    @property
    def side(self) -> Side:
        return "in" if self.kind == "row" else "out"

    def section_sizes(self, total: int) -> list[int]:
        return [total * section // sum(self.sections) for section in self.sections]

    def refusal(self, total: int, step: int, degree: int) -> str | None:
        """Why `total` features, which can be cut only at multiples of `step`, do not divide."""
        if self.kind == "whole" or degree == 1:
            return None
        for size in self.section_sizes(total):
            features = f"{size} {self.side}puts"
            share = size // degree
            if size % degree:
                return f"{features} do not divide by {degree}"
            if share % step:
                return f"{features} / {degree} = {share}, which cuts a scale block of {step}"
        return None

    def ranges(self, side: Side, total: int, ranks: Ranks) -> Ranges:
        """The runs of a layer's `total` outputs or inputs that one rank holds."""
        if self.kind == "whole" or side != self.side or ranks.size == 1:
            return (range(total),)
        ranges = []
        start = 0
        for size in self.section_sizes(total):
            share = size // ranks.size
            ranges.append(range(start + ranks.rank * share, start + (ranks.rank + 1) * share))
            start += size
        return tuple(ranges)


WHOLE = Split("whole")
COLUMN = Split("column")
GATHER = Split("gather")
ROW = Split("row")


@dataclass(frozen=True)
class Window:
    """The outputs and inputs of a layer that one rank holds."""

    outputs: Ranges
    inputs: Ranges

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> Self:
        return cls((range(outputs),), (range(inputs),))

    def widened(self, step: int, total: int) -> "Window":
        """The window with each run of inputs widened to multiples of `step`, within `total`."""
        runs = (
            range(run.start - run.start % step, min(run.stop + -run.stop % step, total))
            for run in self.inputs
        )
        return Window(self.outputs, tuple(runs))

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.outputs)), sum(map(len, self.inputs))

    def slices(self, axes: Sequence[Axis | None], shape: Sequence[int]) -> list[list[slice]]:
        """For each dimension of a tensor, the slices of it that fall in the window."""
        slices = []
        for axis, size in zip(axes, shape, strict=True):
            if axis is None:
                slices.append([slice(0, size)])
                continue
            runs = self.outputs if axis.side == "out" else self.inputs
            step = axis.step
            slices.append([slice(run.start // step, math.ceil(run.stop / step)) for run in runs])
        return slices

    def cut_shape(self, axes: Sequence[Axis | None], shape: Sequence[int]) -> list[int]:
        return [sum(part.stop - part.start for part in parts) for parts in self.slices(axes, shape)]

    def cut(
        self, tensor: Lazy, axes: Sequence[Axis | None], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A contiguous copy of this window of the tensor. Nothing outside the window is read."""
        result = torch.empty(self.cut_shape(axes, tensor.shape), dtype=dtype, device=device)
        _copy(result, tensor, self.slices(axes, tensor.shape), ())
        return result


def _copy(target: Tensor, source: Lazy, slices: list[list[slice]], chosen: Index) -> None:
    """Copy every combination of the slices. `chosen` has one for each dimension so far."""
    dim = len(chosen)
    if dim == len(slices):
        target.copy_(source.read(chosen))
        return
    targets = target.split([part.stop - part.start for part in slices[dim]], dim)
    for piece, part in zip(targets, slices[dim], strict=True):
        _copy(piece, source, slices, (*chosen, part))
