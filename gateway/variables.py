"""The environment variables that the gateway takes from the command that starts it.

On a cluster that was already running, its actor would otherwise have only the node's. They may
hold secrets, so they travel as an argument: Ray's dashboard would show a `runtime_env`.
"""

import os
from collections.abc import Mapping

# Those of OpenTelemetry, and of the three clouds' storage.
PREFIXES = ("OTEL_", "AWS_", "GOOGLE_", "AZURE_")
FILE_SUFFIXES = ("_CERTIFICATE", "_CLIENT_KEY", "_TOKEN_FILE", "_APPLICATION_CREDENTIALS")


def gateway_variables() -> dict[str, str]:
    """This process's variables, for a gateway that has another working folder."""
    variables = {}
    for name, value in os.environ.items():
        if not name.startswith(PREFIXES):
            continue
        if value and name.endswith(FILE_SUFFIXES):
            value = os.path.abspath(value)
        variables[name] = value
    return variables


def replace_gateway_variables(variables: Mapping[str, str]) -> None:
    """Make these the only such variables of this process."""
    for name in gateway_variables():
        del os.environ[name]
    os.environ.update(variables)
