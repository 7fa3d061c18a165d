"""The values that an HTTP request's fields give to options, and how they become one request."""

from dataclasses import dataclass
from typing import Any

from ...api.errors import InvalidRequest
from ...api.seeds import seed_to_field
from ...protos.v1.api_pb2 import GenerateRequest


@dataclass(frozen=True)
class Setting:
    """A value for an option, and the field of the body that gave it."""

    field: str
    option: str
    value: Any


def request_from(settings: list[Setting]) -> GenerateRequest:
    """Build the request. Raises InvalidRequest if settings disagree, or one does not fit."""
    request = GenerateRequest()
    for setting in _one_for_each_option(settings):
        value = setting.value
        try:
            if setting.option == "seed":
                value = seed_to_field(value)
            request.MergeFrom(GenerateRequest(**{setting.option: value}))
        except ValueError as error:
            raise InvalidRequest(f"{setting.field} cannot be taken: {error}") from None
    return request


def _one_for_each_option(settings: list[Setting]) -> list[Setting]:
    """Drop repeated settings, and refuse two fields that give one option different values."""
    chosen: dict[str, Setting] = {}
    for setting in settings:
        earlier = chosen.get(setting.option)
        if earlier is None:
            chosen[setting.option] = setting
        elif earlier.value == setting.value:
            continue
        elif earlier.field == "guidance_scale" and setting.field == "true_cfg_scale":
            # Beside true_cfg_scale, guidance_scale means distilled guidance. This model has none.
            chosen[setting.option] = setting
        else:
            raise InvalidRequest(f"{setting.field} and {earlier.field} disagree; give one of them")
    return list(chosen.values())
