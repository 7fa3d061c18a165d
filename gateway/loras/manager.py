"""The calls that add, list, download and remove adapters, and who may make each of them."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from ...api.errors import Forbidden, InvalidRequest, NotFound, Unavailable
from ...api.lora import EVERY_OWNER, describe_choices
from ...protos.v1 import api_pb2 as pb
from ..keys import Caller
from ..models import ModelState
from ..scheduling.task import OutputTask
from ..service import Service
from .files import StoredLora, total_size
from .matching import SHARED, Entry
from .trials import KeyTrials
from .upload import Upload, check_name, new_upload

log = logging.getLogger(__name__)

LARGEST_PAGE = 1000
# What these cost the gateway, counted in the calls by which a key is paced.
CALLS_PER_CHANGE = 10
LORAS_PER_CALL = 50

# Writes an adapter's files to the upload, and returns their descriptions.
Receive = Callable[[Upload], Awaitable[Sequence[pb.LoraFile]]]


class LoraManager:
    """An admin's adapters are shared. Those of any other key are its own, and no other sees them.

    A call's `owner` is a key's name, by which an admin reaches that key's adapters. Without one, a
    name means what it would in the caller's request.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._loras = service.loras
        self._limits = service.lora_limits
        self._trials = KeyTrials(service)

    async def add(
        self, name: str, model: ModelState, owner: str, receive: Receive, caller: Caller
    ) -> pb.AddLoraResponse:
        """Store an uploaded adapter. Requests can name it only after every stage has tried it."""
        owner = _owner_of_upload(owner, caller)
        self._service.check_open()
        self._trials.check_key(owner)
        check_name(name)
        self._check_can_take(name, model, owner, caller)
        with self._service.models.holding(model), self._limits.upload_slot(owner):
            await self._service.calls.pace(caller.name, CALLS_PER_CHANGE)
            async with self._received(name, owner, receive) as stored:
                entry, unused = await self._try(stored, model, caller)
                if not model.has_name:
                    raise Unavailable(f"model {model.name} changed during the upload; try again")
                self._check_can_take(name, model, owner, caller)  # others may have come meanwhile
                self._loras.publish(name, model.served, owner, entry)
        log.info("key %s added the adapter %s to %s", caller.name, stored.name, model.name)

        lora = self._loras.describe(name, model.served, owner)
        response = pb.AddLoraResponse(lora=lora, unused=unused)
        if owner == SHARED:
            by_owner = self._loras.index.group(model.served).by_owner
            count = sum(name in entries for key, entries in by_owner.items() if key != SHARED)
            if count:
                response.notice = f"keys that go on using their own LoRA named '{name}': {count}"
        return response

    async def remove(
        self, name: str, model: ModelState, owner: str, caller: Caller
    ) -> pb.RemoveLoraResponse:
        self._service.check_open()
        await self._service.calls.pace(caller.name, CALLS_PER_CHANGE)
        owner = self._find_owner(name, model, owner, caller)
        if owner == SHARED:
            if not caller.admin:
                raise Forbidden(f"lora '{name}' is shared, so only an admin may remove it")
            _check_not_fixed(name, model)
        self._loras.remove(name, model.served, owner)
        whose = _whose(owner)
        log.info("key %s removed %s adapter %s from %s", caller.name, whose, name, model.name)

        response = pb.RemoveLoraResponse()
        if owner != SHARED and self._loras.sees_shared(name, model.served, caller):
            response.notice = f"'{name}' now means the shared LoRA, for a key that may use that"
        return response

    async def page(
        self, model: ModelState, owner: str, after: str, limit: int, caller: Caller
    ) -> pb.ListLorasResponse:
        """List some adapters: those of `--lora` in their order, and then the others by name."""
        if not 1 <= limit <= LARGEST_PAGE:
            raise InvalidRequest(f"limit is {limit}; it must be from 1 to {LARGEST_PAGE}")
        _check_may_name_owner(owner, caller)
        listed = self._listed(model, owner, caller)
        positions = sorted(position for position in listed if position > after)
        response = pb.ListLorasResponse(total=len(listed))
        for position in positions[:limit]:
            name, its_owner = listed[position]
            response.loras.append(self._loras.describe(name, model.served, its_owner))
        if len(positions) > limit:
            response.next = positions[limit - 1]
        await self._service.calls.pace(caller.name, len(response.loras) / LORAS_PER_CALL)
        return response

    async def get(self, name: str, model: ModelState, owner: str, caller: Caller) -> pb.Lora:
        """Describe an adapter, with its files' configs if the caller may download it."""
        its_owner = self._find_owner(name, model, owner, caller)
        lora = self._loras.describe(name, model.served, its_owner)
        if lora.files and _may_download(its_owner, caller):
            with self.downloading(name, model, owner, caller) as stored:
                lora = await stored.read_description()
            lora.model = model.name
        return lora

    @contextmanager
    def downloading(
        self, name: str, model: ModelState, owner: str, caller: Caller
    ) -> Iterator[StoredLora]:
        """Yield an adapter whose files the caller may have, and keep those inside this block."""
        owner = self._find_owner(name, model, owner, caller)
        if not _may_download(owner, caller):
            raise Forbidden(f"lora '{name}' is shared, so only an admin may download it")
        entry = self._loras.index.entries(model.served, owner).get(name)
        if entry is None:
            raise InvalidRequest(
                f"lora '{name}' was given with --lora, so the gateway does not have its files"
            )
        with self._loras.holding({name: entry.version}) as held:
            yield held[name]

    def _find_owner(self, name: str, model: ModelState, owner: str, caller: Caller) -> str:
        """The owner of the adapter that a call is about. Raises NotFound."""
        _check_may_name_owner(owner, caller)
        if owner == EVERY_OWNER:
            raise InvalidRequest(f"owner is {EVERY_OWNER}, which is only for a list; name one key")
        if owner:
            names = sorted(self._loras.index.entries(model.served, owner))
            if name in names:
                return owner
        else:
            found = self._loras.owner_of(name, model.served, caller)
            if found is not None:
                return found
            if self._loras.sees_shared(name, model.served, caller):
                return SHARED
            if caller.admin and name in self._loras.index.entries(model.served, SHARED):
                return SHARED  # an admin manages even those that its `loras:` list leaves out
            names = self._loras.names(model.served, caller)
        raise NotFound(f"there is no adapter '{name:.60}'; {describe_choices(name, names)}")

    def _listed(self, model: ModelState, owner: str, caller: Caller) -> dict[str, tuple[str, str]]:
        """The name and owner of each adapter in a list, by a text that sorts in its order."""
        by_owner = self._loras.index.group(model.served).by_owner
        if owner == EVERY_OWNER:
            fixed = list(model.info.loras)
            added = [(name, key) for key, entries in by_owner.items() for name in entries]
        elif owner:
            fixed = []
            added = [(name, owner) for name in by_owner.get(owner, {})]
        else:
            fixed = []
            added = []
            for name in self._loras.names(model.served, caller):
                its_owner = self._loras.owner_of(name, model.served, caller)
                if its_owner is None:
                    fixed.append(name)
                else:
                    added.append((name, its_owner))
        # A comma sorts before every character of a name.
        listed = {f"0,{number:06}": (name, SHARED) for number, name in enumerate(fixed)}
        listed.update({f"1,{name},{key}": (name, key) for name, key in added})
        return listed

    def _check_can_take(self, name: str, model: ModelState, owner: str, caller: Caller) -> None:
        """Refuse a name that would change what the caller's requests mean, or is one too many."""
        if owner == SHARED:
            _check_not_fixed(name, model)
            return
        is_new = name not in self._loras.index.entries(model.served, owner)
        if is_new and self._loras.sees_shared(name, model.served, caller):
            raise InvalidRequest(f"lora '{name}' is the name of a shared LoRA; use another name")
        self._limits.check_count(name, model.served, owner)

    @asynccontextmanager
    async def _received(self, name: str, owner: str, receive: Receive) -> AsyncIterator[StoredLora]:
        """Store an upload as it arrives. After this block it is deleted, unless it is published."""
        files = self._loras.files
        with ExitStack() as stack:
            with (
                self._limits.reserving(owner) as reserve,
                new_upload(files.folder, reserve) as upload,
            ):
                lora = pb.Lora(name=name, owner=owner, files=await receive(upload))
                lora.DiscardUnknownFields()  # they would be hashed, but not stored
                await upload.finish(lora)
                self._loras.retain([lora.version])
                stack.callback(self._loras.release, [lora.version])
                stored = files.add(lora, upload.path)
            yield stored

    async def _try(
        self, stored: StoredLora, model: ModelState, caller: Caller
    ) -> tuple[Entry, list[str]]:
        """Check an adapter in every stage. Return its entry, and the notes on its unused keys."""
        service = self._service
        service.check_stages(model)
        request = pb.GenerateRequest()
        task = OutputTask("new adapter", model, request, priority="high", loras=[stored])
        if stored.lora.owner == SHARED:
            replies = await service.router.try_lora(task)
        else:
            replies = await self._trials.run(task, caller)

        unused = list(dict.fromkeys(line for reply in replies for line in reply.unused))
        for index, file in enumerate(stored.lora.files):
            if not any(reply.changed[index] for reply in replies):
                problem = f"lora file {file.name} changes nothing in this model"
                raise InvalidRequest("; ".join([problem, *unused]))
        memory_bytes = max(total_size(stored.lora), *(reply.memory_bytes for reply in replies))
        return Entry(stored.lora.version, memory_bytes), unused


def _owner_of_upload(asked: str, caller: Caller) -> str:
    """Whom a caller's new adapter belongs to. Raises if it may add none."""
    if caller.admin:
        owner = SHARED
    elif caller.name == Caller.name:  # everyone, on a public server with no token
        raise Forbidden("only a caller with the server's token or a key may add an adapter")
    elif not caller.may_add_loras:
        raise Forbidden(
            f"the key {caller.name} may not add an adapter; its entry needs `add_loras: true`"
        )
    else:
        owner = caller.name
    if asked not in ("", owner):
        raise InvalidRequest(
            "owner cannot be chosen: an admin's LoRA is shared, and another key's is its own"
        )
    return owner


def _check_may_name_owner(owner: str, caller: Caller) -> None:
    if owner not in ("", caller.name) and not caller.admin:
        raise Forbidden("only an admin may ask about another key's adapters")


def _may_download(owner: str, caller: Caller) -> bool:
    return caller.admin or owner == caller.name


def _check_not_fixed(name: str, model: ModelState) -> None:
    if name in model.info.loras:
        raise InvalidRequest(
            f"lora '{name}' was given with --lora, so only the config changes it; use another name"
        )


def _whose(owner: str) -> str:
    if owner == SHARED:
        return "the shared"
    return f"the key {owner}'s"
