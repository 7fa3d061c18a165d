"""Divides each of the server's limits among the API keys.

`calls.py` applies the rule to open calls, `uploads.py` to memory, `quotas.py` to the queue, and
`jobs/` to the disk. Each run's key and share also go to the replica, whose prompt cache and loaded
adapters keep to that share.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ..api.errors import QueueFull
from ..protos.transport import QUEUE_FULL

# From a key's name to the part of every limit that it may take, up to 1.
ShareOf = Callable[[str], float]

# With up to four keys, the shares do not overlap. With more, each may still take a quarter, since
# most are idle at any moment. Four keys must then be at their limits before a fifth notices.
SMALLEST_DEFAULT_SHARE = 0.25


def default_share(number_of_keys: int) -> float:
    return max(1 / max(number_of_keys, 1), SMALLEST_DEFAULT_SHARE)


class Limit:
    """A limit of the whole server, of which each key may use its share.

    `what` and `setting` name it in a refusal. However small its share, a key may use `least`.
    """

    def __init__(
        self, total: int, share_of: ShareOf, what: str, setting: str, least: int = 1
    ) -> None:
        self.total = total
        self._share_of = share_of
        self._what = what
        self._setting = setting
        self._least = least

    def allowance(self, key: str) -> int:
        return max(self._portion(key), min(self._least, self.total))

    def check(self, key: str, amount: int, used: Mapping[str, int]) -> None:
        """Raise QueueFull unless the key may add `amount` to what each key has `used`."""
        wanted = used.get(key, 0) + amount
        if wanted > self.allowance(key):
            if self._share_of(key) == 1:
                raise self._server_is_full()
            raise QueueFull(
                f"{QUEUE_FULL} of {self._what} for the key {key}, which has "
                f"{self._share_of(key):.0%} of {self._setting}; try again later"
            )
        # What a key holds beyond its share does not count against the others.
        counted = min(wanted, self._portion(key))
        for other, other_amount in used.items():
            if other != key:
                counted += min(other_amount, self._portion(other))
        if counted > self.total:
            raise self._server_is_full()

    def _portion(self, key: str) -> int:
        return math.floor(self.total * self._share_of(key))

    def _server_is_full(self) -> QueueFull:
        return QueueFull(f"{QUEUE_FULL} of {self._what} ({self._setting}); try again later")


class Budget:
    """A limit together with what each key holds of it now."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.used: Counter[str] = Counter()  # by key. Only keys that hold something are in it

    def add(self, key: str, amount: int = 1) -> None:
        """Count an amount, whether or not it is within the limit."""
        if amount:
            self.used[key] += amount

    def remove(self, key: str, amount: int = 1) -> None:
        self.used[key] -= amount
        if not self.used[key]:
            del self.used[key]

    @contextmanager
    def hold(self, key: str, amount: int = 1) -> Iterator[None]:
        """Count an amount inside this block, or raise QueueFull."""
        if amount:
            self.limit.check(key, amount, self.used)
        self.add(key, amount)
        try:
            yield
        finally:
            self.remove(key, amount)
