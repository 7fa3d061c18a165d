"""The routes under /v1/loras. A LoRA is gRPC's `Lora` message, as JSON."""

from contextlib import aclosing
from functools import partial
from urllib.parse import quote

from fastapi import APIRouter, Request

from ...api.errors import NotFound
from ...api.messages import plain
from ...protos.v1.api_pb2 import Lora
from ..loras.manager import LoraManager
from ..service import Service
from .lora_form import receive_form
from .models import find_model
from .reply import Reply, ResponseWriter

DEFAULT_PAGE_SIZE = 100
FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "weight": {"type": "array", "items": {"type": "number"}},
        "expert": {"type": "array", "items": {"type": "string"}},
    },
}
OPENAPI_FORM = {
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}
}


def lora_routes(service: Service, manager: LoraManager) -> APIRouter:
    routes = APIRouter(prefix="/v1/loras", tags=["loras"])

    @routes.put("/{name}", openapi_extra=OPENAPI_FORM)
    async def add_lora(
        http: Request, name: str, model: str = "", owner: str = ""
    ) -> dict[str, object]:
        """Add a LoRA, or replace the one of that name. One `file` may be adapter_config.json."""
        found = find_model(service, http, model)
        added = await manager.add(
            name, found, owner, partial(receive_form, http), http.state.caller
        )
        return _as_json(added.lora) | {"unused": list(added.unused), "notice": added.notice}

    @routes.get("")
    async def list_loras(
        http: Request,
        model: str = "",
        owner: str = "",
        after: str = "",
        limit: int = DEFAULT_PAGE_SIZE,
    ) -> dict[str, object]:
        """A page of LoRAs. Unless its `next` is empty, give that as `after` for the next page."""
        found = find_model(service, http, model)
        page = await manager.page(found, owner, after, limit, http.state.caller)
        loras = [_as_json(lora) for lora in page.loras]
        return {"loras": loras, "total": page.total, "next": page.next}

    @routes.get("/{name}")
    async def get_lora(
        http: Request, name: str, model: str = "", owner: str = ""
    ) -> dict[str, object]:
        found = find_model(service, http, model)
        return _as_json(await manager.get(name, found, owner, http.state.caller))

    @routes.get("/{name}/content", response_class=Reply, status_code=200)
    async def fetch_lora(
        http: Request, name: str, index: int = 0, model: str = "", owner: str = ""
    ) -> Reply:
        """One of a LoRA's safetensors files."""
        found = find_model(service, http, model)

        async def produce(writer: ResponseWriter) -> None:
            with manager.downloading(name, found, owner, http.state.caller) as stored:
                files = stored.lora.files
                if not 0 <= index < len(files):
                    raise NotFound(f"index is {index}; it must be from 0 to {len(files) - 1}")
                file_name = quote(files[index].name, safe="")
                headers = {
                    "content-length": str(files[index].size),
                    "content-disposition": f"attachment; filename*=utf-8''{file_name}",
                }
                async with aclosing(stored.read_file(index)) as chunks:
                    async for chunk in chunks:
                        if writer.media_type is None:
                            await writer.begin("application/octet-stream", headers)
                        await writer.write(chunk)

        return Reply(produce)

    @routes.delete("/{name}")
    async def remove_lora(
        http: Request, name: str, model: str = "", owner: str = ""
    ) -> dict[str, object]:
        found = find_model(service, http, model)
        removed = await manager.remove(name, found, owner, http.state.caller)
        return {"name": name, "deleted": True, "notice": removed.notice}

    return routes


def _as_json(lora: Lora) -> dict[str, object]:
    values: dict[str, object] = plain(lora)
    files = []
    for file in lora.files:
        files.append(plain(file) | {"config": file.config.decode(errors="replace")})
    return values | {"files": files}
