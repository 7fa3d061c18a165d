"""ComfyUI's rotated weights of 4 and 6 bits, which it expands for its INT8 kernels.

- `asym_w4a8_int8` has 4-bit codes, `weight_s_rel` for each group, `weight_s_channel`, and usually
  `weight_codebook`.
- `w6a8_int8` is the same with 6-bit codes and no codebook.
- `convrot_w4a4` has signed 4-bit codes, and a scale for each output.
"""

import torch
from torch import Tensor

from ...kernels.numbers import E4M3
from ...kernels.schemes import PackedInt8
from ...kernels.schemes.grouped import SMALLEST_GROUP
from ...kernels.schemes.packed_int8 import CODEBOOK_SIZE
from ..errors import CheckpointError
from ..files.lazy import FLOATS, Index, Lazy
from ..names import join
from ..stored import StoredLinear, StoredModel
from .fp8 import scale_rows
from .groups import kernel_group, repeat_columns

W4A4_INPUT_STEP = 64


def grouped_int8_layer(
    contents: StoredModel, name: str, bits: int, group: int, rotation: int, activation_bits: int
) -> StoredLinear:
    """A layer of `asym_w4a8_int8` or `w6a8_int8`.

    Each row of `weight` holds the low four bits of every code, and then any high bits.
    """
    weight, group_scales, row_scales = contents.take_all(
        name, "weight", "weight_s_rel", "weight_s_channel"
    )
    if join(name, "weight_correction") in contents.tensors:
        raise CheckpointError(
            f"{name}.weight_correction makes it ComfyUI's asymmetric W4A8, which is not supported"
        )
    n, row_bytes = weight.matrix()
    k = row_bytes * 8 // bits
    if k == 0 or k % group:
        raise CheckpointError(f"{weight.key} has {k} inputs, which are not whole groups of {group}")
    stored = weight.expect((n, k * bits // 8), (torch.int8, torch.uint8)).as_bytes()
    tensors = {"codes": _columns(stored, 0, k // 2)}
    if bits > 4:
        tensors["high_codes"] = _columns(stored, k // 2, row_bytes)

    group_scales.expect((n, k // group), (E4M3, torch.uint8, *FLOATS))
    if group_scales.dtype == torch.uint8:
        group_scales = group_scales.map(E4M3, lambda values: values.view(E4M3))
    tensors["group_scales"] = repeat_columns(group_scales, k // kernel_group(group))
    tensors["scales"] = scale_rows(row_scales.expect((n,)), n, k)
    if bits == 4 and join(name, "weight_codebook") in contents.tensors:
        tensors["codebook"] = contents.take(join(name, "weight_codebook")).expect((CODEBOOK_SIZE,))

    scheme = PackedInt8(
        activation_bits,
        rotation,
        bits=bits,
        group=kernel_group(group),
        codebook="codebook" in tensors,
        scale_dtype=E4M3 if group_scales.dtype == E4M3 else torch.float32,
    )
    return StoredLinear(scheme, n, k, tensors)


def group_size(name: str, value: object) -> int:
    """A layer's `group_size` setting, checked."""
    if type(value) is not int or value <= 0 or value % SMALLEST_GROUP:
        raise CheckpointError(
            f"{name} has ComfyUI's group_size={value!r:.40}; "
            f"supported: multiples of {SMALLEST_GROUP}"
        )
    return value


def convrot_w4a4_layer(
    weight: Lazy, scale: Lazy, rotation: int, activation_bits: int
) -> StoredLinear:
    """Signed 4-bit codes with a scale for each output. Their group scales are all 1."""
    n, row_bytes = weight.matrix()
    k = 2 * row_bytes
    if k == 0 or k % W4A4_INPUT_STEP:
        raise CheckpointError(
            f"{weight.key} has {k} inputs, which is not a multiple of {W4A4_INPUT_STEP}"
        )
    signed = weight.expect((n, row_bytes), (torch.int8, torch.uint8)).as_bytes()
    group = kernel_group(k)

    def ones(index: Index) -> Tensor:
        return torch.ones((), dtype=E4M3).expand(n, k // group)[index]

    tensors = {
        "codes": signed.map(torch.uint8, lambda pairs: pairs ^ 0x88),
        "group_scales": Lazy(scale.key, (n, k // group), E4M3, ones),
        "scales": scale_rows(scale, n, k),
    }
    return StoredLinear(PackedInt8(activation_bits, rotation, group=group), n, k, tensors)


def _columns(matrix: Lazy, start: int, stop: int) -> Lazy:
    def read(index: Index) -> Tensor:
        rows, columns = index
        return matrix.read((rows, slice(start + columns.start, start + columns.stop)))

    return Lazy(matrix.key, (matrix.shape[0], stop - start), matrix.dtype, read)
