"""Tone mapping of HDR video (HLG or PQ) to 8-bit sRGB, by ITU-R BT.2100 and BT.2408.

PyAV has no zscale filter. Its swscale either clips highlights or shows reference white as mid-grey.

Light is unchanged up to 88 cd/m², which is sRGB level 176. Brighter light is rolled off, so that
reference white becomes level 229 and 1,000 cd/m² becomes 255. Every frame has the same curve.
"""

import numpy as np
from PIL import Image

from .nclx import HDR_TRANSFERS, ROWS_AT_ONCE, TO_LINEAR_SRGB, encode_srgb

# In nits (cd/m²). BT.2408's reference white is the brightest light of the SDR result.
REFERENCE_WHITE = 203.0
HDR_PEAK = 1000.0  # of HLG's reference display. PQ is taken to be mastered for the same.
BT2020_LUMINANCE = np.array((0.2627, 0.6780, 0.0593), np.float32)
FULL_SIGNAL = 255 << 8  # swscale makes this of YUV's white in 16-bit RGB, and not 65535
# BT.2100, table 4.
PQ_PEAK = 10000.0
PQ_M1 = 2610 / 16384
PQ_M2 = 2523 / 4096 * 128
PQ_C1 = 3424 / 4096
PQ_C2 = 2413 / 4096 * 32
PQ_C3 = 2392 / 4096 * 32
# BT.2100, table 5.
HLG_A = 0.17883277
HLG_B = 0.28466892
HLG_C = 0.55991073
HLG_SYSTEM_GAMMA = 1.2


def hdr_to_srgb(pixels: np.ndarray, transfer: int, primaries: int) -> Image.Image:
    """Tone-map swscale's 16-bit RGB. The transfer and the primaries are H.273 codes."""
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), ROWS_AT_ONCE):
        rows = slice(top, top + ROWS_AT_ONCE)
        signal = np.minimum(pixels[rows].astype(np.float32) / FULL_SIGNAL, 1)
        if HDR_TRANSFERS[transfer] == "HLG":
            nits = _hlg_to_nits(signal)
        else:
            nits = _pq_to_nits(signal)
        if primaries in TO_LINEAR_SRGB:
            nits = nits @ np.array(TO_LINEAR_SRGB[primaries], np.float32).T
        result[rows] = encode_srgb(_tone_map(nits) / REFERENCE_WHITE)
    return Image.fromarray(result)


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """HLG's EOTF: the light that the reference display shows for RGB signals from 0 to 1."""
    shadows = signal * signal / 3
    highlights = (np.exp((signal - HLG_C) / HLG_A) + HLG_B) / 12
    scene = np.where(signal <= 0.5, shadows, highlights)
    luminance = scene @ BT2020_LUMINANCE
    gain = HDR_PEAK * luminance ** (HLG_SYSTEM_GAMMA - 1)
    return scene * gain[..., None]


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / PQ_M2)
    ratio = np.maximum(power - PQ_C1, 0) / (PQ_C2 - PQ_C3 * power)
    return PQ_PEAK * ratio ** (1 / PQ_M1)


def _nits_to_pq(nits: np.ndarray) -> np.ndarray:
    power = (nits / PQ_PEAK) ** PQ_M1
    return ((PQ_C1 + PQ_C2 * power) / (1 + PQ_C3 * power)) ** PQ_M2


def _tone_map(nits: np.ndarray) -> np.ndarray:
    """Dim each pixel by as much as its brightest channel needs, which keeps its hue."""
    brightest = np.maximum(np.maximum(nits[..., 0], nits[..., 1]), nits[..., 2])
    brightest = np.maximum(brightest, 1)  # black is not divided by
    gain = _roll_off(brightest) / brightest
    return nits * gain[..., None]


def _roll_off(nits: np.ndarray) -> np.ndarray:
    """The EETF of BT.2408, annex 5: a spline in PQ that levels off at `REFERENCE_WHITE`.

    Light below the knee, which is at 88 nits, is unchanged.
    """
    source_peak, target_peak = _nits_to_pq(np.array((HDR_PEAK, REFERENCE_WHITE))).tolist()
    knee = 1.5 * target_peak - 0.5 * source_peak
    signal = _nits_to_pq(nits)
    t = ((signal - knee) / (source_peak - knee)).clip(0, 1)
    # With this knee, the standard's Hermite spline reduces to one cubic term.
    rolled_off = target_peak - (target_peak - knee) * (1 - t) ** 3
    return np.where(signal < knee, nits, _pq_to_nits(rolled_off))
