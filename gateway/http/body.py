"""Reads a request's body, JSON or a form, into plain values."""

import codecs
import re
from collections import defaultdict

from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.requests import Request

from ...api.errors import InvalidRequest
from ...protos.transport import MAX_REQUEST_BYTES

MAX_FORM_PARTS = 200
MAX_JSON_VALUES = 100_000  # once parsed, a value takes many times its length in memory


def refuse_compression(request: Request) -> None:
    compression = request.headers.get("content-encoding", "identity")
    if compression.lower() != "identity":
        raise InvalidRequest(
            f"the body has Content-Encoding {compression:.20}; send it without compression"
        )


async def read_body(request: Request) -> dict[str, object]:
    refuse_compression(request)
    content_type = request.headers.get("content-type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        return await _read_form(request)

    # Any other body is taken for JSON, because `curl -d` labels JSON as a URL-encoded form.
    # `request.body()` would keep a copy for as long as the request runs.
    values = parse_json(b"".join([chunk async for chunk in request.stream()]))
    if not isinstance(values, dict):
        raise InvalidRequest("the body must be a JSON object, or multipart/form-data")
    return values


def parse_json(text: bytes) -> object:
    most_values = text.count(b",") + text.count(b"[") + text.count(b"{")
    if most_values > MAX_JSON_VALUES:
        raise InvalidRequest(f"the JSON has more than {MAX_JSON_VALUES} values")
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8), cache_strings=False)
    except ValueError as error:
        raise InvalidRequest(f"the JSON cannot be read: {error}") from None


async def _read_form(request: Request) -> dict[str, object]:
    """Read a multipart form. A repeated name makes a list, and `lora[name]` makes an object."""
    items_by_name: defaultdict[str, list[object]] = defaultdict(list)
    async with request.form(
        max_files=MAX_FORM_PARTS, max_fields=MAX_FORM_PARTS, max_part_size=MAX_REQUEST_BYTES
    ) as form:
        for key, part in form.multi_items():
            name, member = _split_key(key)
            if isinstance(part, UploadFile):
                _add_item(items_by_name[name], member, await part.read())
            else:
                _add_item(items_by_name[name], member, part)

    values: dict[str, object] = {}
    for name, items in items_by_name.items():
        if len(items) == 1:
            values[name] = items[0]
        else:
            values[name] = items
    return values


def _split_key(key: str) -> tuple[str, str | None]:
    """Split `lora[name]` into a field and its member. `image` and `image[]` have no member."""
    words = re.findall(r"[^\[\]]+", key)
    if not words:
        return key, None
    if len(words) == 1:
        return words[0], None
    return words[0], words[1]


def _add_item(items: list[object], member: str | None, value: str | bytes) -> None:
    """Add a form's part to its field's items. A member that comes again starts a new object."""
    if member is None:
        items.append(value)
    elif items and isinstance(items[-1], dict) and member not in items[-1]:
        items[-1][member] = value
    else:
        items.append({member: value})
