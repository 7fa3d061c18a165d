from ...backend import Kernel
from .layers import ExpandKernel, W4A4Kernel

KERNELS: tuple[type[Kernel], ...] = (W4A4Kernel, ExpandKernel)
