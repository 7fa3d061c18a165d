"""Sends an added adapter's files to a replica that does not hold it."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from ...api.errors import Damaged, Unavailable, error_named
from ...protos.internal.stage_pb2 import LoadRequest, LoadResponse
from ..loras.files import StoredLora
from .lease import Lease


async def send_adapter(lease: Lease, lora: StoredLora, cache_bytes: int) -> LoadResponse:
    """Have the leased replica load an adapter. To make room it may drop any but the task's own."""
    task = lease.task
    description = await lora.read_description()
    was_sent = False
    damage: Damaged | None = None

    async def messages() -> AsyncIterator[LoadRequest]:
        nonlocal was_sent, damage
        keep = [needed.name for needed in task.loras]
        yield LoadRequest(
            lora=description.SerializeToString(),
            limit=cache_bytes,
            keep=keep,
            key_share=task.key_share,
            largest=task.largest_adapter,
        )
        try:
            async with aclosing(lora.read()) as chunks:
                async for chunk in chunks:
                    yield LoadRequest(chunk=chunk)
            was_sent = True
        except Damaged as error:  # the replica gets too few bytes, and so loads nothing
            damage = error

    try:
        response = await lease.handle.link.load(messages())
        if damage is not None:
            raise damage
        if response.failure_kind:
            raise error_named(response.failure_kind, response.failure)
        return response
    except (ConnectionError, Unavailable) as error:
        # Only a worker that had received the adapter can have been killed by it.
        if was_sent:
            task.workers_lost += 1
        raise Unavailable(str(error)) from None
