"""Reads one rank's share of an adapter that has been matched to a model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from ...kernels.linear.reference import activations
from ...kernels.schemes.base import FULL, Weight
from ..errors import AdapterTooLarge, CheckpointError
from ..planning.plan import LayerPlan, Plan
from ..shard import Ranges, Window
from .branches import Branch, Factors, MatrixTerm, Product, Term, combine
from .changes import Change
from .match import Matched
from .targets import Place

HOST = torch.device("cpu")
SLAB = 2048  # outputs that are dequantized at a time

SomeTerm = TypeVar("SomeTerm", bound=Term)


@dataclass(frozen=True)
class Adapter:
    """All that one adapter holds on one rank of one model. It shares nothing with other ones."""

    branches: dict[str, Branch]  # by layer, on the device
    differences: dict[str, Tensor]  # by the name of any other tensor, on the host
    in_full: frozenset[str] = frozenset()  # the differences that no weight but 0 scales

    def difference(self, name: str, weight: float) -> Tensor:
        """What the adapter adds to a tensor at this weight."""
        if weight and name in self.in_full:
            return self.differences[name]
        return self.differences[name] * weight

    @property
    def nbytes(self) -> int:
        total = sum(tensor.nbytes for tensor in self.differences.values())
        for branch in self.branches.values():
            total += sum(tensor.nbytes for tensor in branch.tensors())
        return total


@torch.no_grad()
def load_adapter(
    matched: Matched, plan: Plan, device: torch.device, max_bytes: float = math.inf
) -> Adapter:
    """Read what the plan's rank needs of an adapter, in the dtypes that the plan computes in.

    A small file can expand to the size of the model, so this stops once it passes `max_bytes`.
    """
    loaded_bytes = 0
    branches = defaultdict(list)
    differences = {}
    in_full = set()
    for change, places in matched.changes:
        gains = _dora_gains(change, places, plan, device)
        for place in places:
            if place.inputs is None:
                difference = _difference(change, place, plan)
                _check_finite(change, [difference.to(plan.tensors[place.name].dtype)])
                differences[place.name] = difference
                loaded_bytes += difference.nbytes
                if change.in_full:
                    in_full.add(place.name)
                continue
            layer = plan.layers[place.name]
            if place.is_bias:
                branch = _bias_branch(change, place, layer, device)
            else:
                branch = _weight_branch(change, place, layer, gains, device)
            _check_finite(change, branch.tensors())
            branches[place.name].append(branch)
            loaded_bytes += sum(tensor.nbytes for tensor in branch.tensors())
        if loaded_bytes > max_bytes:
            raise AdapterTooLarge
    combined = {name: combine(parts) for name, parts in branches.items()}
    return Adapter(combined, differences, frozenset(in_full))


def _weight_branch(
    change: Change, place: Place, layer: LayerPlan, gains: Tensor | None, device: torch.device
) -> Branch:
    """Build the branch for a change to a layer's weight. `gains` are from `_dora_gains`."""
    dtype = layer.choice.problem.dtype
    all_rows, all_columns = place.indices(change)
    rows = all_rows[_index(layer.window.outputs)]
    columns = all_columns[_index(layer.window.inputs)]
    term = change.update.read(rows, columns, device)
    if change.replaces:
        # Whole rows are read, because a rotation may span shards.
        whole_rows = Window(layer.window.outputs, (range(layer.stored.in_features),))
        base = _read_stored(layer, whole_rows, device).effective()
        term = MatrixTerm(term.matrix() - base[:, _index(layer.window.inputs)])

    before = torch.ones(len(columns), device=device)
    after = torch.ones(len(rows), device=device)
    branch = Branch()
    if change.magnitude and gains is not None:
        if change.magnitude.side == "in":
            before = gains[columns]
            branch = Branch(input_gain=(before - 1).to(dtype))
        else:
            after = gains[rows]
            # The gain stretches the layer's bias too, so that part is taken off again.
            correction = (1 - after) * _output_at_zero(layer, device)
            branch = Branch(output_gain=(after - 1).to(dtype), bias=correction.to(dtype))
    after = after * change.scale

    if isinstance(term, Factors):
        scaled = Factors(term.down * before[:, None], term.up * after[:, None])
        return replace(branch, factors=_copy_as(scaled, dtype))
    product = Product(_copy_as(term, dtype), before.to(dtype), after.to(dtype))
    return replace(branch, products=(product,))


def _bias_branch(change: Change, place: Place, layer: LayerPlan, device: torch.device) -> Branch:
    """Build the branch for a change to a layer's bias."""
    bias = change.entries(place.positions)[_index(layer.window.outputs)].to(device) * change.scale
    # Of the shards and summands whose results are added up, only the first adds the bias.
    is_first_shard = 0 in layer.window.inputs[0]
    is_first_summand = place.inputs is None or place.inputs.start == 0
    if not (is_first_shard and is_first_summand):
        bias = torch.zeros_like(bias)
    if change.replaces:
        bias = bias - _output_at_zero(layer, device)
    return Branch(bias=bias.to(layer.choice.problem.dtype))


def _difference(change: Change, place: Place, plan: Plan) -> Tensor:
    """Compute what a change adds to this rank's part of a tensor outside the linear layers."""
    tensor = plan.tensors[place.name]
    values = change.entries(place.positions).view(tensor.stored.shape) * change.scale
    if change.replaces:
        values -= tensor.stored.whole().to(tensor.dtype)
    in_memory = replace(tensor.stored, read=values.__getitem__)
    return tensor.window.cut(in_memory, tensor.axes, torch.float32, HOST)


def _dora_gains(
    change: Change, places: list[Place], plan: Plan, device: torch.device
) -> Tensor | None:
    """Compute what DoRA multiplies each row or column by: its magnitude over its updated length.

    Every rank measures the whole layer, so no collective is needed and the TP degree changes
    nothing. A change with no magnitude gives None.
    """
    if change.magnitude is None:
        return None
    lengths = change.magnitude.lengths.whole().flatten().to(device).float()
    squares = torch.zeros_like(lengths)
    for place in places:
        layer = plan.layers[place.name]
        whole = Window.whole(layer.stored.out_features, layer.stored.in_features)
        slabs = _read_stored(layer, whole, device).slabs(SLAB)
        all_rows, columns = place.indices(change)
        for rows, slab in zip(all_rows.split(SLAB), slabs, strict=True):
            update = change.update.read(rows, columns, device).matrix()
            updated = slab.effective() + change.scale * update
            if change.magnitude.side == "out":
                squares.index_add_(0, rows.to(device), updated.square().sum(dim=1))
            else:
                squares.index_add_(0, columns.to(device), updated.square().sum(dim=0))
    return torch.where(squares == 0, 1, lengths * squares.rsqrt())


def _output_at_zero(layer: LayerPlan, device: torch.device) -> Tensor:
    """Compute what this rank's layer gives for an input of zeros.

    That is its bias, less the part of it that cancels a scheme's shift of the inputs.
    """
    weight = _read_stored(layer, layer.held, device)
    bias = weight.tensors.get("bias", torch.zeros(weight.out_features, device=device)).float()
    if not weight.scheme.shift:
        return bias
    zeros = torch.zeros(1, weight.in_features, device=device)
    shifted = activations(zeros, weight.scheme, weight.tensors, FULL)[0]
    outputs = [weight.scheme.dequantize(slab.tensors) @ shifted for slab in weight.slabs(SLAB)]
    return bias + torch.cat(outputs)


def _read_stored(layer: LayerPlan, window: Window, device: torch.device) -> Weight:
    """Read a layer from its file again, because back ends keep weights in layouts of their own."""
    return layer.stored.read(window, layer.choice.problem.dtype, device)


def _index(ranges: Ranges) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in ranges])


def _copy_as(term: SomeTerm, dtype: torch.dtype) -> SomeTerm:
    """Copy a term's tensors into contiguous ones, with its floats in this dtype.

    Compiled code is tied to strides, and a view would keep its file open.
    """
    copies = {}
    for name, tensor in term._asdict().items():
        if tensor is not None:
            new_dtype = dtype if tensor.is_floating_point() else tensor.dtype
            copies[name] = tensor.new_empty(tensor.shape, dtype=new_dtype).copy_(tensor)
    return cast(SomeTerm, term._replace(**copies))


def _check_finite(change: Change, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.isfinite().all():
            raise CheckpointError(
                f"{change.key}, a partner of it or its alpha holds NaN or infinity "
                f"in {tensor.dtype}"
            )
