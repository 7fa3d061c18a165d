"""Every back end. `auto` takes the first that accepts a layer."""

from ..backend import Kernel
from . import cpu, gpu
from .dense import DenseKernel
from .reference import ReferenceKernel

BACKENDS: tuple[type[Kernel], ...] = (DenseKernel, *gpu.KERNELS, *cpu.KERNELS, ReferenceKernel)
