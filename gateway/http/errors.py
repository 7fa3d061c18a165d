"""Turns the service's errors into HTTP responses, in the shape that OpenAI gives them."""

from collections.abc import Collection, Mapping, Sequence

from pydantic import BaseModel
from pydantic_core import ErrorDetails
from starlette.responses import JSONResponse

from ...api import errors


class ModelNotFound(errors.NotFound):
    """It is told from other missing things by the code that OpenAI gives it."""


STATUSES: dict[type[errors.ServiceError], int] = {
    errors.InvalidRequest: 400,
    errors.Flagged: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    ModelNotFound: 404,
    errors.ClientStalled: 408,
    errors.KeyReused: 409,
    errors.NoResult: 409,
    errors.UploadTooLarge: 413,
    errors.RequestTooLarge: 422,
    errors.QueueFull: 429,
    errors.Unavailable: 503,
    errors.DiskFull: 507,
}
# Unless it is told not to, OpenAI's client also repeats every 408, 409 and 5xx.
RETRYABLE_STATUSES = (429, 503)
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Error


def error_body(error: errors.ServiceError, field_names: Collection[str] = ()) -> dict[str, object]:
    """Describe an error. A message that starts with a field's name gives that as `param`."""
    message = str(error)
    if isinstance(error, ModelNotFound):
        return _body(_status_of(error), message, "model_not_found", "model")
    first_word = message.partition(" ")[0]
    param = None
    if first_word in field_names:
        param = first_word
    return _body(_status_of(error), message, error.code, param)


def error_response(error: errors.ServiceError, field_names: Collection[str] = ()) -> JSONResponse:
    status = _status_of(error)
    if status in RETRYABLE_STATUSES:
        headers = {"x-should-retry": "true", "retry-after": "1"}
    else:
        headers = {"x-should-retry": "false"}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.request_id:
        headers["x-request-id"] = error.request_id
    return JSONResponse(error_body(error, field_names), status, headers)


def status_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    """Answer with an error that is HTTP's own, such as an unknown path."""
    return JSONResponse(_body(status, message, code=None, param=None), status, headers)


def from_validation_errors(problems: Sequence[ErrorDetails]) -> errors.InvalidRequest:
    """Reword the first of pydantic's errors so that it starts with the field's name."""
    problem = problems[0]
    location = [str(part) for part in problem["loc"]]
    names = (part for part in location if part not in ("query", "path", "header"))
    name = next(names, "the body")
    if problem["type"] == "extra_forbidden" and location[-1] != name:
        message = f"{name} has no member {location[-1]:.60}"
    elif problem["type"] == "extra_forbidden":
        message = f"{name:.60} is not a field of this API; /openapi.json lists them"
    elif problem["type"] == "missing":
        message = f"{' '.join(location)} is missing"
    elif problem["type"] == "value_error":
        message = f"{name} {problem['ctx']['error']}"
    else:
        message = f"{name} {problem['msg'].removeprefix('Input ')}"
    return errors.InvalidRequest(message)


def _status_of(error: errors.ServiceError) -> int:
    return STATUSES.get(type(error), 500)


def _body(status: int, message: str, code: str | None, param: str | None) -> dict[str, object]:
    if status >= 500:
        error_type = "server_error"
    else:
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
