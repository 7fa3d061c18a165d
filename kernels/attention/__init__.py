"""FP8 attention. Only the triton_* modules import Triton."""
