"""Reads and checks OpenTelemetry's environment variables."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from ...api.config import ConfigError

EXPORTERS = ("otlp", "console", "none")
PROTOCOLS = ("http/protobuf", "grpc")
HEADER = re.compile(r'[\w.-]+ *=[^";\\]*', re.ASCII)


@dataclass(frozen=True)
class TracingSettings:
    """What the gateway must choose itself. The SDK reads all other variables."""

    exporters: frozenset[str]
    protocol: str


def read_settings() -> TracingSettings | None:
    """Return None if tracing is off. Raises ConfigError."""
    if _value("OTEL_SDK_DISABLED").lower() == "true":
        return None
    exporters = _exporters()
    if not exporters:
        return None
    protocol_variable = _otlp_variable("PROTOCOL")
    protocol = _value(protocol_variable) or PROTOCOLS[0]
    if "otlp" in exporters:
        if protocol not in PROTOCOLS:
            choices = " or ".join(PROTOCOLS)
            raise ConfigError(f"{protocol_variable} is '{protocol:.60}'; it must be {choices}")
        _check_endpoint(protocol)
        _check_headers()
        _check_files()
    return TracingSettings(exporters, protocol)


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_variable(suffix: str) -> str:
    """Name the variable that applies: the one for traces if it is set, or the general one."""
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    if _value(for_traces):
        return for_traces
    return f"OTEL_EXPORTER_OTLP_{suffix}"


def _exporters() -> frozenset[str]:
    """There are none unless an endpoint or an exporter is set. The SDK would send to localhost."""
    listed = _value("OTEL_TRACES_EXPORTER").lower()
    if not listed:
        if _value(_otlp_variable("ENDPOINT")):
            return frozenset({"otlp"})
        return frozenset()
    names = frozenset(name.strip() for name in listed.split(","))
    for name in names:
        if name not in EXPORTERS:
            choices = ", ".join(EXPORTERS)
            raise ConfigError(f"OTEL_TRACES_EXPORTER has '{name:.60}'; choose from {choices}")
    return names - {"none"}


def _check_endpoint(protocol: str) -> None:
    variable = _otlp_variable("ENDPOINT")
    endpoint = _value(variable)
    if endpoint and protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise ConfigError(f"{variable} must start with http:// or https:// for {protocol}")


def _check_headers() -> None:
    """The SDK and its transports would quote a malformed header in the log, secret and all."""
    variable = _otlp_variable("HEADERS")
    for number, entry in enumerate(os.environ.get(variable, "").split(","), 1):
        entry = entry.strip(" ")
        decoded = unquote(entry)
        is_one_line = decoded.isascii() and decoded.isprintable()
        if entry and not (HEADER.fullmatch(entry) and is_one_line):
            raise ConfigError(
                f"entry {number} of {variable} must be NAME=VALUE, "
                "where the value is one line of ASCII and is URL-encoded"
            )


def _check_files() -> None:
    for suffix in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        variable = _otlp_variable(suffix)
        path = _value(variable)
        if path and not os.access(path, os.R_OK):
            raise ConfigError(f"{variable} names a file that cannot be read")
