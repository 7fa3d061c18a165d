"""The GPU back ends, in the order that `auto` tries them. Only the triton_* modules import Triton."""

from ...backend import Kernel
from .builtin import TorchKernel, TritonKernel
from .libraries import CutlassKernel, FbgemmKernel, FlashInferFp8Kernel, FlashInferKernel

KERNELS: tuple[type[Kernel], ...] = (
    FlashInferKernel,
    TorchKernel,
    TritonKernel,
    CutlassKernel,
    FbgemmKernel,
    FlashInferFp8Kernel,
)
