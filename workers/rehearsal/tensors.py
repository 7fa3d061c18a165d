"""Tensors with no values, and a count of the bytes that they would take.

torch's meta tensors alone will not do. Models read their masks, positions and timesteps, and make
them on the device of their weights. So a `Blank` claims to be on the CPU, where those small tensors
are real. Whatever is computed from a `Blank` is also a `Blank`.
"""

import math
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_dispatch import (
    NO_TORCH_FUNCTION,
    TorchDispatchMode,
    is_in_place,
    tree_map_only,
    wrapper_tensor,
)

CPU = torch.device("cpu")
META = torch.device("meta")
# A new floating-point tensor with more values is noise or padding, which nothing reads back.
LARGEST_REAL = 1 << 20
FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn"}
# The shape of these operations' results follows from a real mask, or from real counts.
SHAPED_BY_VALUES = {"index", "repeat_interleave"}
# What a model is told when it checks a Blank's values. Any answer leads to the same shapes.
ANSWERS = {"item": 0, "_local_scalar_dense": 0, "is_nonzero": False, "equal": False}


class Blank(Tensor):
    """A tensor that has a shape, a dtype and strides, and no values."""

    meta: Tensor

    def __new__(cls, meta: Tensor) -> "Blank":
        blank = wrapper_tensor(cls, meta, CPU)
        blank.meta = meta
        return blank

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a Blank outside a MemoryCount")

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Blank({tuple(self.shape)}, {self.dtype})"


@dataclass(frozen=True)
class Form:
    """All that makes one Blank like another."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


def forms_of(values: object) -> Any:
    """The same structure, with each tensor's form in its place."""
    return tree_map_only(Tensor, Form.of, values)


def signature(value: object) -> Hashable:
    """Equal for two sets of arguments that differ at most in their tensors' values."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([signature(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, signature(item)) for name, item in value.items()])
    if isinstance(value, Hashable):
        return type(value), value
    return id(value)


class MemoryCount(TorchDispatchMode):
    """Inside it, operations on Blanks give Blanks, and `live` and `peak` count tensors' bytes.

    Use it in inference mode. There torch hands over attention, norms and the like whole, so that
    only their results count, as with a GPU's fused kernels.

    With `ranks` above 1, it counts what one tensor-parallel rank holds: a share of each tensor that
    was `divided`, and of whatever is computed from such a tensor.
    """

    def __init__(self, ranks: int = 1) -> None:
        super().__init__()
        self.ranks = ranks
        self.live = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}  # by the id of each live storage
        self._divided: set[int] = set()
        # Results are cached, since torch's meta kernels are slow and a model's blocks are alike.
        self._results: dict[Hashable, Form] = {}

    def new(self, shape: tuple[int, ...], dtype: torch.dtype, divided: bool = False) -> Tensor:
        blank = Blank(torch.empty(shape, dtype=dtype, device=META))
        self.add(blank, divided)
        return blank

    def allocate(self, forms: object) -> Any:
        """The inverse of `forms_of`: the same structure, with a new Blank for each form."""
        blanks = tree_map_only(Form, lambda form: Blank(form.meta()), forms)
        self.add(blanks)
        return blanks

    def add(self, values: object, divided: bool = False) -> None:
        """Count the tensors in `values` until they are freed. Each storage counts once."""
        for tensor in _tensors(values):
            storage = _storage(tensor)
            key = id(storage)
            if key in self._sizes:
                continue
            size = storage.nbytes()
            if divided:
                size //= self.ranks
                self._divided.add(key)
            self._sizes[key] = size
            self.live += size
            weakref.finalize(storage, self._free, key)
        self.borrow(0)

    def borrow(self, nbytes: int) -> None:
        """Count memory that is taken and given back at once."""
        self.peak = max(self.peak, self.live + nbytes)

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
        self._divided.discard(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        if kwargs.get("device") == META:  # this class is making a Blank
            return op(*args, **kwargs)
        if any(isinstance(tensor, Blank) for tensor in inputs):
            if name in ANSWERS:
                return ANSWERS[name]
            if is_in_place(op):
                return kwargs.get("out", args[0])
            result = self._on_blanks(op, args, kwargs)
        elif name in FACTORIES and _is_large(args[0], kwargs.get("dtype")):
            result = Blank(torch.empty(args[0], dtype=kwargs.get("dtype"), device=META))
        elif _is_large_padding_or_negation(name, args, kwargs):
            result = self._on_blanks(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        sources = [id(_storage(tensor)) for tensor in inputs]
        fresh = [tensor for tensor in _tensors(result) if id(_storage(tensor)) not in sources]
        self.add(fresh, divided=not self._divided.isdisjoint(sources))
        return result

    def _on_blanks(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket.__name__ in SHAPED_BY_VALUES:
            return Blank(op(_to_meta(args[0]), *_to_meta(args[1:], keep_real=True), **kwargs))
        key = op, signature(args), signature(kwargs)
        if key in self._results:
            return Blank(self._results[key].meta())
        meta_args = _to_meta(args)
        meta_kwargs = {name: _to_meta(value) for name, value in kwargs.items()}
        result = op(*meta_args, **meta_kwargs)
        if isinstance(result, Tensor):
            if result is meta_args[0] and isinstance(args[0], Blank):
                return args[0]
            storages = [id(tensor.untyped_storage()) for tensor in _tensors(meta_args)]
            if id(result.untyped_storage()) not in storages:
                self._results[key] = Form.of(result)
            return Blank(result)
        return tree_map_only(Tensor, Blank, result)


def _to_meta(value: Any, keep_real: bool = False) -> Any:
    if isinstance(value, Blank):
        return value.meta
    if isinstance(value, Tensor):
        return value if keep_real else Form.of(value).meta()
    if isinstance(value, list | tuple):
        return [_to_meta(item, keep_real) for item in value]
    if isinstance(value, torch.device):
        return META
    return value


def _tensors(values: object) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _tensors(value)
    elif isinstance(values, dict):
        yield from _tensors(list(values.values()))


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if isinstance(tensor, Blank):
        return tensor.meta.untyped_storage()
    return tensor.untyped_storage()


def _is_large(shape: list[int], dtype: torch.dtype | None) -> bool:
    dtype = dtype or torch.get_default_dtype()
    return dtype.is_floating_point and math.prod(shape) > LARGEST_REAL


def _is_large_padding_or_negation(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation on a real tensor would take seconds over values that nothing reads.

    Wan pads a first frame to the video's length. LTX-2 negates its rotary table in every block.
    """
    if name == "new_zeros":
        return _is_large(args[1], kwargs.get("dtype") or args[0].dtype)
    if name == "neg":
        return _is_large(args[0].shape, args[0].dtype)
    return False
