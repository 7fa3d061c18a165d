"""Protocol messages as plain values, for JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from .seeds import seed_from_field


def plain(value: Any) -> Any:
    """Convert a message to dicts and lists, without the fields that are not set.

    Unlike protobuf's own mapping, this keeps zeros, and 64-bit numbers stay numbers.
    """
    if isinstance(value, Message):
        fields = {}
        for field in value.DESCRIPTOR.fields:
            if not field.has_presence or value.HasField(field.name):
                fields[field.name] = plain(getattr(value, field.name))
        if "seed" in fields:
            fields["seed"] = seed_from_field(fields["seed"])
        return fields
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value
