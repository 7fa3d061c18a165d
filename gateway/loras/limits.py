"""Holds each key's own adapters to its share of the disk, and of the workers' memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from ...api.catalog import ServedModel
from ...api.config import Config
from ...api.errors import DiskFull, InvalidRequest, QueueFull, UploadTooLarge
from ...protos.transport import QUEUE_FULL
from ..shares import Limit, ShareOf
from .library import Loras
from .matching import SHARED

CONCURRENT_UPLOADS = 4  # for each key
# An upload's room is reserved so far ahead, since each check looks at every stored version.
RESERVATION_BYTES = 16 << 20

# Takes the size that an upload has reached, and raises if there is no room for that.
Reserve = Callable[[int], None]


class LoraLimits:
    """The limits on added adapters. Only `max_lora_mib` applies to the shared ones."""

    def __init__(self, config: Config, loras: Loras, share_of: ShareOf) -> None:
        self._loras = loras
        self._largest = config.max_lora_mib << 20
        self._storage = Limit(config.lora_storage_mib << 20, share_of, "LoRAs", "lora_storage_mib")
        self._count = Limit(config.max_loras, share_of, "LoRAs", "max_loras")
        self._cache = Limit(config.lora_cache_mib << 20, share_of, "LoRAs", "lora_cache_mib")
        self._uploads: Counter[str] = Counter()  # in progress, by key
        self._reserved_bytes: Counter[str] = Counter()  # for those, by key

    @contextmanager
    def upload_slot(self, owner: str) -> Iterator[None]:
        """Count an upload until it has been checked and published, or raise QueueFull."""
        if owner != SHARED and self._uploads[owner] >= CONCURRENT_UPLOADS:
            raise QueueFull(
                f"{QUEUE_FULL} of LoRA uploads for the key {owner}, which may have "
                f"{CONCURRENT_UPLOADS} in progress; try again later"
            )
        self._uploads[owner] += 1
        try:
            yield
        finally:
            self._uploads[owner] -= 1

    @contextmanager
    def reserving(self, owner: str) -> Iterator[Reserve]:
        """Count an upload's bytes against its owner's share, until they are a stored version."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > self._largest:
                raise UploadTooLarge(
                    f"lora is larger than the limit of {self._largest} bytes (max_lora_mib)"
                )
            if owner == SHARED:
                return
            self.check_memory(owner, size, "lora")
            if size > reserved:
                reserved += self._reserve(
                    owner, size - reserved, ahead=min(size, RESERVATION_BYTES)
                )

        try:
            yield reserve
        finally:
            self._reserved_bytes[owner] -= reserved

    def check_count(self, name: str, model: ServedModel, owner: str) -> None:
        """Raise DiskFull if this name would be one more than its owner may have."""
        if owner == SHARED or name in self._loras.index.entries(model, owner):
            return
        counts = self._loras.index.counts_by_key()
        _check_room(self._count, owner, 1, counts, "LoRAs", "max_loras")

    def memory_allowance(self, key: str) -> int:
        """The bytes that a key's own adapters may take on a worker at once."""
        return self._cache.allowance(key)

    def check_memory(self, key: str, size: int, field: str) -> None:
        allowance = self.memory_allowance(key)
        if size > allowance:
            raise InvalidRequest(
                f"{field} needs more than the {allowance} bytes that the key's own LoRAs may take "
                "on a worker at once, which is its share of lora_cache_mib"
            )

    def check_request(self, names: Iterable[str], model: ServedModel, key: str) -> None:
        """Refuse a request whose own adapters would push other keys' out of a worker's memory."""
        own = self._loras.index.entries(model, key)
        size = sum(own[name].memory_bytes for name in names if name in own)
        self.check_memory(key, size, "use_lora")

    def _reserve(self, key: str, needed: int, ahead: int) -> int:
        """Reserve `needed` bytes, and `ahead` more where there is plenty. Return the amount."""
        used = self._loras.bytes_by_key() + self._reserved_bytes
        _check_room(self._storage, key, needed, used, "bytes of LoRAs", "lora_storage_mib")
        spare = self._storage.allowance(key) - used[key] - needed
        amount = needed + min(ahead, spare // (2 * CONCURRENT_UPLOADS))
        self._reserved_bytes[key] += amount
        return amount


def _check_room(
    limit: Limit, key: str, amount: int, used: Mapping[str, int], what: str, setting: str
) -> None:
    """Raise DiskFull if a limit is reached. Unlike a full queue, that does not pass by waiting."""
    allowance = limit.allowance(key)
    if used.get(key, 0) + amount > allowance:
        raise DiskFull(
            f"the key {key} may store {allowance} {what}, which is its share of {setting}; "
            "remove some first"
        )
    try:
        limit.check(key, amount, used)
    except QueueFull:
        raise DiskFull(f"the server has no room for more LoRAs ({setting})") from None
