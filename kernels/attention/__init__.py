"""FP8 attention. Only the triton_* modules import Triton."""

PROBABILITY_BITS = 8  # the top probability of a tile of keys is scaled to 2^8, which uses most of e4m3's range
