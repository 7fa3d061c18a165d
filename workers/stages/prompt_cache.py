"""Recent results of the encode stage."""

import hashlib
from collections import OrderedDict

from ...protos.v1.api_pb2 import GenerateRequest

CACHE_BYTES = 256 << 20

# Every other field is part of the key, so that a new one costs a miss rather than a wrong hit.
NEVER_ENCODED = ("seed", "count", "format", "steps", "guidance", "guidance_2", "flow_shift")
ENCODED_WITH_PICTURES = ("width", "height", "frames")


class PromptCache:
    """Drops the least recently used. It goes by requests and sizes alone, which are the same on every rank of a
    group, so all ranks hit or miss together.
    """

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self.limit, self.size = limit, 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def get(self, request: GenerateRequest) -> bytes | None:
        if (key := _key(request)) in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, request: GenerateRequest, result: bytes) -> None:
        if len(result) > self.limit:
            return
        key = _key(request)
        self.size += len(result) - len(self._entries.pop(key, b""))
        self._entries[key] = result
        while self.size > self.limit:
            self.size -= len(self._entries.popitem(last=False)[1])


def _key(request: GenerateRequest) -> bytes:
    pictures = request.HasField("first_frame") or request.HasField("last_frame")
    unread = NEVER_ENCODED if pictures else NEVER_ENCODED + ENCODED_WITH_PICTURES
    read = GenerateRequest(**{field.name: value for field, value in request.ListFields() if field.name not in unread})
    return hashlib.sha256(read.SerializeToString(deterministic=True)).digest()
