"""The ways in which a request fails. Each transport turns them into its own statuses."""

from typing import ClassVar

from .logs import one_line


class ServiceError(Exception):
    """A request ended without its result. The message is one short line, for the caller."""

    code: ClassVar[str]  # names the outcome in logs and metrics
    # The message's limit in bytes. gRPC sends it in a header of 8 KiB, and may triple its size.
    longest: ClassVar[int] = 2000
    request_id: str | None = None

    def __init__(self, message: str) -> None:
        # The message may quote the caller, and it reaches logs and terminals.
        super().__init__(one_line(message, self.longest))


class InvalidRequest(ServiceError, ValueError):
    """The message starts with the field at fault."""

    code = "INVALID_ARGUMENT"
    longest = 600


class Flagged(ServiceError):
    """A pipeline's own safety checker withheld the result."""

    code = "INVALID_ARGUMENT"


class Unauthenticated(ServiceError):
    code = "UNAUTHENTICATED"


class Forbidden(ServiceError):
    code = "PERMISSION_DENIED"


class NotFound(ServiceError):
    code = "NOT_FOUND"


class KeyReused(ServiceError):
    """An idempotency key came again with another request."""

    code = "ALREADY_EXISTS"


class NoResult(ServiceError):
    """A job's outputs were asked for, and it has not completed."""

    code = "FAILED_PRECONDITION"


class UploadTooLarge(ServiceError):
    code = "INVALID_ARGUMENT"


class DiskFull(ServiceError):
    code = "RESOURCE_EXHAUSTED"


class QueueFull(ServiceError):
    code = "RESOURCE_EXHAUSTED"


class RequestTooLarge(ServiceError):
    """A stage ran out of memory."""

    code = "RESOURCE_EXHAUSTED"


class Unavailable(ServiceError):
    """A worker was lost, or the server cannot take the request now. It may be tried again."""

    code = "UNAVAILABLE"


class ResultLost(ServiceError):
    """A stage's result could not be fetched, so the output starts again. Callers never see this."""

    code = "FAILED_PRECONDITION"


class SnapshotRejected(ServiceError):
    """A snapshot is damaged or does not fit, so the output starts again. Callers never see this."""

    code = "FAILED_PRECONDITION"


class GaveUp(ServiceError):
    """The request lost too many workers, and may be what kills them."""

    code = "ABORTED"


class StageFailed(ServiceError):
    code = "INTERNAL"


class CannotSign(ServiceError):
    """An output could not be given its content credentials, and so is withheld."""

    code = "INTERNAL"


class Damaged(ServiceError):
    """A file that the server stored is missing, or is not what it wrote."""

    code = "DATA_LOSS"


class ClientStalled(ServiceError):
    code = "DEADLINE_EXCEEDED"


class ClientGone(ServiceError):
    code = "CANCELLED"


class BadPicture(ValueError):
    """A picture cannot be used. The message continues a sentence that starts with its name."""


def error_named(name: str, message: str) -> ServiceError:
    """The error whose class name and message came from another process."""
    return next(kind for kind in ServiceError.__subclasses__() if kind.__name__ == name)(message)
