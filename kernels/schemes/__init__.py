"""Schemes: the number formats that a layer's weights can have, each with its tensors and its arithmetic."""

from .awq import Awq
from .dense import Dense
from .fp8 import Fp8
from .int4 import Int4
from .mxfp4 import Mxfp4
from .nvfp4 import Nvfp4

__all__ = ["Awq", "Dense", "Fp8", "Int4", "Mxfp4", "Nvfp4"]
