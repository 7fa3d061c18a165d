"""Translates the body of an HTTP request into the service's GenerateRequest."""

from dataclasses import dataclass

from pydantic import ValidationError
from starlette.requests import Request

from ...api.errors import InvalidRequest
from ...api.options import OPTIONS
from ...protos.v1.api_pb2 import GenerateRequest
from ..models import ModelState
from ..service import Service
from .body import read_body
from .conversions import converted_settings
from .errors import from_validation_errors
from .fields import ALIASES, NESTED, Fields, SpecialFields, parse_if_text
from .foreign_fields import check_unsupported
from .models import find_model
from .references import check_task, reference_settings
from .setting import Setting, request_from

_SCHEMA = {"schema": {"$ref": "#/components/schemas/Fields"}}
# For the OpenAPI document: the body of each route that calls `read_request`.
OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": _SCHEMA, "multipart/form-data": _SCHEMA},
    }
}


@dataclass(frozen=True)
class ParsedRequest:
    """A request, the model that it is for, and how its caller wants to be answered."""

    request: GenerateRequest
    model: ModelState
    stream: bool
    response_format: str | None
    # These two are for jobs.
    callback_url: str
    metadata: dict[str, str]

    def refuse_job_fields(self) -> None:
        """Raise InvalidRequest if a request that is not a job has a field that only jobs take."""
        for name, value in (("callback_url", self.callback_url), ("metadata", self.metadata)):
            if value:
                raise InvalidRequest(f"{name} applies only to a job; post it to /v1/jobs")


async def read_request(http: Request, service: Service) -> ParsedRequest:
    fields = _validate(await read_body(http))
    model = find_model(service, http, dict(fields)["model"] or "")
    settings = [
        *_direct_settings(fields),
        *converted_settings(fields, model.info),
        *reference_settings(fields, model.info),
    ]
    request = request_from(settings)
    check_task(fields, request)
    if not model.served.is_listed:  # all its names give one digest, for an idempotency key
        request.ClearField("model")
    return ParsedRequest(
        request,
        model,
        stream=bool(fields.stream),
        response_format=fields.response_format,
        callback_url=fields.callback_url or "",
        metadata=fields.metadata or {},
    )


def _validate(values: dict[str, object]) -> SpecialFields:
    """Check the names and types of the body's fields, and of those that objects in it hold."""
    for holder in NESTED:
        nested = parse_if_text(values.pop(holder, None) or {}) or {}
        if not isinstance(nested, dict) or holder in nested:
            raise InvalidRequest(f"{holder} must be an object of other fields")
        for name, value in nested.items():
            if values.get(name) is None:
                values[name] = value
            elif value is not None and str(value) != str(values[name]):  # a form has only text
                raise InvalidRequest(f"{name:.60} is given twice, the second time in {holder}")
    for holder in NESTED:
        if holder in values:
            raise InvalidRequest(f"{holder} must be at the top of the body")
    check_unsupported(values)
    try:
        return Fields.model_validate(values)
    except ValidationError as error:
        raise from_validation_errors(error.errors(include_input=False)) from None


def _direct_settings(fields: SpecialFields) -> list[Setting]:
    """The settings from the fields that are an option, or another name for one."""
    settings = []
    for field, value in fields:
        option = ALIASES.get(field, field)
        if option not in OPTIONS or field in SpecialFields.model_fields or value is None:
            continue
        if option == "format" and value == "jpg":
            value = "jpeg"
        settings.append(Setting(field, option, value))
    return settings
