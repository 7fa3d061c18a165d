"""Which variables turn tracing on, and which are refused."""

import subprocess
import sys

import pytest

from quadtone.api.config import ConfigError
from quadtone.gateway.tracing.settings import (
    TracingSettings,
    read_settings,
)
from quadtone.gateway.tracing.startup import check_tracing
from quadtone.gateway.variables import gateway_variables, replace_gateway_variables
from support.serving import serving

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.fixture
def set_variables():
    before = gateway_variables()
    yield replace_gateway_variables
    replace_gateway_variables(before)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "pictures", "OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:4318"},
        ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"},
        ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_tracing_is_off(set_variables, variables):
    set_variables(variables)
    assert read_settings() is None


def test_the_variable_for_traces_wins_over_the_general_one(set_variables):
    protocols = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
    }
    set_variables(ENDPOINT | protocols)
    assert read_settings() == TracingSettings(frozenset({"otlp"}), "grpc")


def test_the_console_exporter_writes_to_standard_error(set_variables, capsys):
    set_variables({"OTEL_TRACES_EXPORTER": "console"})
    with serving() as (_, client, _):
        client.generate("a")
    captured = capsys.readouterr()
    assert '"name": "denoise"' in captured.err
    assert captured.out == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "otlp,zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "user:made-up@127.0.0.1:4318"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b,Authorization: Bearer made-up"),
        ("OTEL_EXPORTER_OTLP_HEADERS", 'api-key="made-up"'),
        ("OTEL_EXPORTER_OTLP_HEADERS", "api-key=made-up\n"),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "api-key=made-up%0Amore"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "absent.pem"),
    ],
)
def test_a_bad_variable_is_named_and_no_secret_is_quoted(set_variables, name, value):
    set_variables(ENDPOINT | {name: value})
    with pytest.raises(ConfigError, match=name) as caught:
        check_tracing()
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", "OTEL_EXPORTER_OTLP_COMPRESSION"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "100", "max_queue_size"),
    ],
)
def test_a_variable_that_the_sdk_refuses_gives_one_error(set_variables, name, value, cause):
    set_variables(ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", name: value})
    with pytest.raises(ConfigError, match=cause), serving():
        pass


def test_a_missing_extra_is_named_and_stops_no_server(set_variables, monkeypatch, caplog):
    set_variables(ENDPOINT)
    monkeypatch.delitem(sys.modules, "quadtone.gateway.tracing.recording", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    with serving() as (_, client, _):
        assert client.generate("a").data
    assert "install quadtone[tracing]" in caplog.text


def test_files_are_passed_on_with_absolute_paths(set_variables, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    set_variables(ENDPOINT | {"OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.pem"})
    expected = ENDPOINT | {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "ca.pem")}
    assert gateway_variables() == expected


def test_without_tracing_neither_gateway_nor_client_imports_opentelemetry(set_variables, request):
    set_variables({})
    program = (
        "import sys\n"
        f"sys.path.insert(0, {str(request.config.rootpath / 'tests')!r})\n"
        "from support.serving import serving\n"
        "with serving() as (_, client, _):\n"
        "    client.generate('a')\n"
        "    client.submit('a').result()\n"
        "print([name for name in sys.modules if 'opentelemetry' in name])\n"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "[]\n"
