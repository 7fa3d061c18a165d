"""obstore's client for a bucket, set up from each cloud's usual environment variables.

obstore reads most variables itself: keys, regions, endpoints, web identity tokens and workload
identity. With none, it asks the machine's metadata service at the first request.
"""

import os
import re
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .store_errors import StoreError

if TYPE_CHECKING:
    from obstore.store import AzureStore, ClientConfig, GCSStore, RetryConfig, S3Store

# The clouds' own endpoints are https, so plain http is used only where a variable names it.
CLIENT_OPTIONS: "ClientConfig" = {"allow_http": True, "timeout": "5m", "read_timeout": "60s"}
# Enough for a dropped connection. Callers decide how long to wait for an outage to end.
RETRIES: "RetryConfig" = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {
        "init_backoff": timedelta(milliseconds=50),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}
# obstore puts these in a request as they are, and panics if that makes the request malformed.
ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
AWS_HEADER_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", re.ASCII | re.IGNORECASE)
# The Azure CLI's variables, and the fields of a connection string, as obstore's settings.
AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}
AZURE_CONNECTION_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def open_store(scheme: str, bucket_name: str) -> "S3Store | GCSStore | AzureStore":
    """Return obstore's client for a whole bucket. This contacts nothing."""
    if find_spec("obstore") is None:
        raise StoreError(
            f"{scheme}:// needs the `storage` extra, which is not installed: pip install obstore"
        )
    from obstore.exceptions import BaseError
    from obstore.store import AzureStore, GCSStore, S3Store

    _check_endpoints(scheme)
    options: dict[str, Any] = {"client_options": CLIENT_OPTIONS, "retry_config": RETRIES}
    try:
        if scheme == "s3":
            _refuse_aws_profile()
            _refuse_line_breaks()
            # Not every S3-compatible store has the bulk call, and one object is deleted at a time.
            return S3Store(bucket_name, disable_bulk_delete=True, **options)
        if scheme == "gs":
            return GCSStore(bucket_name, **options)
        return AzureStore(bucket_name, **_azure_settings(), **options)
    except BaseError as error:
        # What follows the first line, or stands in quotes, may be part of a credential.
        cause = str(error).partition("\n")[0].partition('"')[0]
        raise StoreError(f"the settings for {scheme}:// cannot be used: {cause}") from None


def _check_endpoints(scheme: str) -> None:
    for variable in ENDPOINT_VARIABLES.get(scheme, ()):
        if variable in os.environ and not ENDPOINT.fullmatch(os.environ[variable]):
            raise StoreError(
                f"{variable} must be a URL such as https://HOST:PORT, "
                "with no password, space or line break"
            )


def _refuse_line_breaks() -> None:
    """Refuse the line break that `echo` leaves at the end of a Kubernetes Secret's value."""
    for variable in AWS_HEADER_VARIABLES:
        if not os.environ.get(variable, "").isprintable():
            raise StoreError(f"{variable} holds a line break or another control character")


def _refuse_aws_profile() -> None:
    """Refuse a profile, in place of which obstore would silently use the machine's own role."""
    if os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
        raise StoreError(
            "AWS_PROFILE is set, but profiles in ~/.aws are not read. Set AWS_REGION, and run: "
            'eval "$(aws configure export-credentials --format env)"'
        )


def _azure_settings() -> dict[str, Any]:
    """Return the settings in the Azure variables that obstore does not read."""
    settings = _connection_settings(os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    for variable, setting in AZURE_VARIABLES.items():
        if os.environ.get(variable):
            settings.setdefault(setting, os.environ[variable])
    if "account_name" not in settings and not os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        raise StoreError("az:// needs the storage account's name in AZURE_STORAGE_ACCOUNT_NAME")
    return settings


def _connection_settings(connection_string: str) -> dict[str, str]:
    fields = {}
    for field in connection_string.split(";"):
        name, _, value = field.strip().partition("=")
        fields[name] = value
    settings = {}
    if "EndpointSuffix" in fields and "AccountName" in fields:
        settings["endpoint"] = f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}"
    for name, setting in AZURE_CONNECTION_FIELDS.items():
        if name in fields:
            settings[setting] = fields[name]
    return settings
