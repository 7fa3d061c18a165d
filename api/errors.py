"""How a request fails, whatever transport it came by. Each transport turns these into its statuses in one place."""

from typing import ClassVar


class ServiceError(Exception):
    """A request that ended without its result. The message is for the caller."""

    code: ClassVar[str]  # names the outcome in logs and metrics
    request_id: str | None = None


class InvalidRequest(ServiceError, ValueError):
    """The message starts with the field at fault."""

    code = "INVALID_ARGUMENT"


class QueueFull(ServiceError):
    code = "RESOURCE_EXHAUSTED"


class RequestTooLarge(ServiceError):
    """A stage ran out of memory."""

    code = "RESOURCE_EXHAUSTED"


class Unavailable(ServiceError):
    """Nothing is wrong with the request: a worker was lost, or the server cannot take it now. It may be tried again."""

    code = "UNAVAILABLE"


class ResultLost(ServiceError):
    """A stage's result could not be fetched, so the output starts again. Callers never see this."""

    code = "FAILED_PRECONDITION"


class GaveUp(ServiceError):
    """The request lost too many workers, and may be what kills them."""

    code = "ABORTED"


class StageFailed(ServiceError):
    code = "INTERNAL"


class ClientStalled(ServiceError):
    code = "DEADLINE_EXCEEDED"


def error_named(name: str, message: str) -> ServiceError:
    """The error whose class name and message came from another process."""
    return next(kind for kind in ServiceError.__subclasses__() if kind.__name__ == name)(message)
