"""Why a call to an object store failed, in one line that holds no secret.

obstore's errors quote the request's URL and the store's answer, either of which may hold a
signature or a token. So only the HTTP status and the store's error code are taken from them.
"""

import re
from http import HTTPStatus

from .logs import one_line

STATUS = re.compile(r"status code: (\d{3})")
ERROR_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
# The paths at which each cloud's metadata service gives out a machine's credentials.
METADATA_REQUEST = re.compile(
    r"://[^/\s]+/(latest/(api/token|meta-data/)|computeMetadata/|metadata/identity/oauth2/)"
)
NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
# S3 gives these with the statuses 400 and 409, and asks for the request to be sent again.
RETRY_CODES = ("RequestTimeout", "OperationAborted", "ConditionalRequestConflict")
RETRY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (~/.aws is not read)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}


class StoreError(ValueError):
    """A bucket cannot be used. The message is one line, and is safe to log.

    `outage` is true if the store did not answer or was overloaded, so that trying again may work.
    Otherwise it refused. `missing` is true if the refusal is that the object does not exist.
    """

    def __init__(self, message: str, outage: bool = False, missing: bool = False) -> None:
        super().__init__(one_line(message, 1000))
        self.outage = outage
        self.missing = missing


def describe_failure(action: str, scheme: str, error: Exception) -> StoreError:
    """Return the `StoreError` for one of obstore's errors. Its message starts with `action`."""
    text = str(error)
    if METADATA_REQUEST.search(text):
        cause = (
            "no credentials are set, and the machine's metadata service gave none. "
            f"Set {CREDENTIALS[scheme]}"
        )
        return StoreError(f"{action}: {cause}", outage=True)
    if "incorrectly configured region" in text:
        return StoreError(f"{action}: the bucket is in another region. Set AWS_REGION to it")
    if "Encountered object with invalid path" in text:
        cause = (
            "an object's name there has `//`, a control character, or a part that is `.` or `..`"
        )
        return StoreError(f"{action}: {cause}. Choose another folder")
    status = STATUS.search(text)
    if status:
        code = ERROR_CODE.search(text)
        return _describe_answer(action, scheme, int(status[1]), code[1] if code else "")
    if "HTTP error" in text:
        return StoreError(f"{action}: {_connection_failure(text)}", outage=True)
    cause = "the store's answer or its settings cannot be used. Check the endpoint and credentials"
    return StoreError(f"{action}: {cause}")


def _describe_answer(action: str, scheme: str, status: int, code: str) -> StoreError:
    answer = f"HTTP {status} {code}".strip()
    is_server_error = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
    if is_server_error or status in RETRY_STATUSES or code in RETRY_CODES:
        return StoreError(f"{action}: the store is unavailable ({answer})", outage=True)
    if code in NO_BUCKET_CODES:
        return StoreError(f"{action}: the bucket does not exist")
    if status == HTTPStatus.NOT_FOUND:
        return StoreError(f"{action}: it does not exist", missing=True)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = f"Check the permissions of the role, or of {CREDENTIALS[scheme]}"
        return StoreError(f"{action}: access is denied ({answer}). {advice}")
    if code == "AuthorizationHeaderMalformed":
        return StoreError(f"{action}: the store refused ({answer}). Check AWS_REGION")
    return StoreError(f"{action}: the store refused ({answer})")


def _connection_failure(text: str) -> str:
    if "InvalidCertificate" in text:
        return "the store's TLS certificate is not trusted"
    if "dns error" in text:
        return "the store's host name was not found"
    if "ConnectionRefused" in text:
        return "the store refused the connection"
    return "the store did not answer"
