"""A caller's x-request-id, in responses and in the log. Tracing is off."""

import grpc
import pytest

from quadtone.api.request_ids import LONGEST_CALLER_ID, clean_caller_id
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.protos.v1.api_pb2_grpc import QuadtoneServiceStub
from support.http import serving_http
from support.pausing import pausing_server
from support.serving import serving

IMAGES = "/v1/images/generations"


def lines_of(log, server_id):
    return [line for line in log.splitlines() if f" {server_id}" in line]


def test_over_http_it_is_echoed_and_logged_beside_the_servers_id(capsys):
    mine = {"x-request-id": "../order 7"}
    with serving_http() as server:
        served = server.http.post(IMAGES, json={"prompt": "a"}, headers=mine)
        refused = server.http.post(IMAGES, json={"prompt": "a", "other": 1}, headers=mine)
        unnamed = server.http.post(IMAGES, json={"prompt": "a"})
        unknown_path = server.http.get("/v1/nothing", headers=mine)
        not_text = server.http.get("/health", headers={"x-request-id": b"caf\xc3\xa9"})
    log = capsys.readouterr().err

    for response, count in ((served, 2), (refused, 1)):
        assert response.headers["x-request-id"] == "../order 7"
        lines = lines_of(log, response.headers["x-quadtone-request-id"])
        assert [line.endswith("; x-request-id '../order 7'") for line in lines] == [True] * count
    lines = lines_of(log, unnamed.headers["x-request-id"])
    assert ["x-request-id" in line for line in lines] == [False, False]
    assert unknown_path.headers["x-request-id"] == "../order 7"
    assert not_text.headers["x-request-id"] == r"caf\xc3\xa9"


def test_over_grpc_it_is_echoed_and_logged_beside_the_servers_id(capsys):
    mine = [("x-request-id", "order-7")]
    with serving() as (service, _, _), grpc.insecure_channel(service.address) as channel:
        generate = QuadtoneServiceStub(channel).Generate
        served = generate(GenerateRequest(prompt="a"), metadata=mine)
        [output] = [event.output for event in served if event.HasField("output")]
        refused = generate(GenerateRequest(prompt="a", model="absent", steps=0), metadata=mine)
        with pytest.raises(grpc.RpcError):
            list(refused)
    log = capsys.readouterr().err

    assert dict(served.trailing_metadata()) == {"x-request-id": "order-7"}
    trailers = dict(refused.trailing_metadata())
    assert trailers["x-request-id"] == "order-7"
    lines = lines_of(log, output.request_id) + lines_of(log, trailers["x-quadtone-request-id"])
    assert [line.endswith("; x-request-id 'order-7'") for line in lines] == [True] * 3


def test_a_pause_is_logged_with_the_id_of_the_job_that_paused(capsys):
    with pausing_server() as (server, paused):
        job = server.grpc.submit("long", steps=40, caller_request_id="order-7")
        with paused():
            pass
        job.result()
    lines = capsys.readouterr().err.splitlines()
    assert any("paused after step 5" in line for line in lines)
    for line in lines:
        assert line.endswith("'order-7'") == (job.id in line), line


def test_it_becomes_one_short_line_of_ascii():
    assert clean_caller_id("a\r\nb\x1b[0m\u202e") == r"a\r\nb\x1b[0m\u202e"
    assert clean_caller_id("x" * 10_000) == "x" * LONGEST_CALLER_ID
    assert len(clean_caller_id("\n" * 10_000)) == LONGEST_CALLER_ID


def test_the_log_names_a_requests_loras_with_their_weights(tmp_path, caplog):
    file = tmp_path / "paper.safetensors"
    file.write_text("good")
    with serving() as (_, client, _):
        client.add_lora("paper", file)
        client.generate("a", use_lora=["ink:0.25", "paper"])
        client.generate("a")
    assert "LoRAs ink:0.25 paper:1" in caplog.text
    assert caplog.text.count("LoRAs") == 1
