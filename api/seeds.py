"""Converts between a seed and the signed 64-bit field that carries it. Light to import.

Seeds run up to 2^64 - 1, as torch's do. From 2^63 up, the field holds the seed less 2^64, which
torch takes for the same seed. So the field can be given to torch as it is, and is converted only to
be shown or counted with.
"""

from .options import MAX_SEED

SEED_COUNT = MAX_SEED + 1


def seed_to_field(seed: int) -> int:
    """The value that a message's `seed` field has for this seed."""
    if not 0 <= seed <= MAX_SEED:
        raise ValueError(f"it must be from 0 to {MAX_SEED}")
    if seed >= SEED_COUNT // 2:
        return seed - SEED_COUNT
    return seed


def seed_from_field(field: int) -> int:
    """The seed that a message's `seed` field stands for."""
    return field % SEED_COUNT
