"""The routes under /v1/loras."""

import hashlib
import threading

import pytest

from quadtone.gateway.http import guard
from support.http import serving_http
from support.keys import as_key, keys_file
from support.serving import until

FORM = {"content-type": "multipart/form-data; boundary=edge"}
HEAD = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.safetensors"\r\n\r\n'
TAIL = b"\r\n--edge--\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http-loras")
    keys = keys_file(folder, ops={"role": "admin"}, shop={}, studio={})
    settings = {"lora_storage_mib": 12, "calls_per_second": 1e6}
    with serving_http(token="shop", keys_file=keys, state_dir=folder, **settings) as service:
        service.folder = folder / "loras"
        yield service


@pytest.fixture(autouse=True)
def no_loras_left(server):
    yield
    with server.client(token="ops") as ops:
        for lora in ops.loras(owner="*")[1:]:
            ops.remove_lora(lora.name, owner=lora.owner)
    until(lambda: {path.name for path in server.folder.glob("*")} <= {"index.json"})


def part(name, data=b"strokes"):
    return "file", (name, data)


def test_a_form_gives_what_grpc_gives_and_comes_back_whole(server, tmp_path):
    contents = {"é high.safetensors": b"h\r\n--" * 250_000, "low.safetensors": b"low"}
    parts = [part("adapter_config.json", b"{}"), *(part(*item) for item in contents.items())]
    fields = {"weight": ["0.5", "1"], "expert": ["high", ""]}
    added = server.http.put("/v1/loras/style", files=parts, data=fields).json()
    for _, (name, data) in parts:
        (tmp_path / name).write_bytes(data)
    high, low = (tmp_path / name for name in contents)
    assert server.grpc.add_lora("style", f"{high}:0.5:high", low).lora.version == added["version"]

    described = server.http.get("/v1/loras/style").json()
    assert described["owner"] == "shop"
    for index, data in enumerate(contents.values()):
        assert described["files"][index]["sha256"] == hashlib.sha256(data).hexdigest()
        assert described["files"][index]["config"] == "{}"
        assert server.http.get(f"/v1/loras/style/content?index={index}").content == data
    assert server.http.get("/v1/loras/style/content?index=2").status_code == 404

    request = {"prompt": "a", "lora": {"name": "style"}}
    assert server.http.post("/v1/images/generations", json=request).status_code == 200
    for method, path in [("GET", ""), ("GET", "/content"), ("DELETE", "")]:
        response = server.http.request(method, f"/v1/loras/style{path}", headers=as_key("studio"))
        assert response.status_code == 404
    assert server.http.delete("/v1/loras/style").json()["deleted"]
    assert server.http.get("/v1/loras/style").status_code == 404


def test_a_shared_ones_files_and_config_are_only_for_admins(server):
    parts = [part("a.safetensors"), part("adapter_config.json", b"{}")]
    server.http.put("/v1/loras/wash", files=parts, headers=as_key("ops"))
    assert server.http.get("/v1/loras/wash").json()["files"][0]["config"] == ""
    assert server.http.get("/v1/loras/wash/content").status_code == 403
    assert server.http.get("/v1/loras/wash/content", headers=as_key("ops")).content == b"strokes"


def test_a_list_comes_in_pages(server):
    for name in ("b", "a-1", "a"):
        server.http.put(f"/v1/loras/{name}", files=[part("a.safetensors")])
    first = server.http.get("/v1/loras", params={"limit": 2}).json()
    server.http.delete("/v1/loras/a")
    second = server.http.get("/v1/loras", params={"limit": 2, "after": first["next"]}).json()
    assert [lora["name"] for lora in first["loras"] + second["loras"]] == ["ink", "a", "a-1", "b"]
    assert (first["total"], second["next"]) == (4, "")
    assert server.http.get("/v1/loras?limit=1001").status_code == 400


def test_an_upload_goes_to_the_disk_as_it_arrives_and_counts_meanwhile(server, monkeypatch):
    monkeypatch.setattr(guard, "MAX_REQUEST_BYTES", 1 << 20)  # as a large LoRA exceeds the real one
    may_end = threading.Event()

    def body():
        yield HEAD + b"x" * (2 << 20)
        assert may_end.wait(60)
        yield TAIL

    upload = server.pool.submit(server.http.put, "/v1/loras/slow", content=body(), headers=FORM)
    try:
        until(lambda: any(path.stat().st_size > 2e6 for path in server.folder.glob(".*.partial")))
        assert server.server.service.uploads.held == 0
        second = server.http.put("/v1/loras/b", files=[part("b.safetensors", b"x" * (2 << 20))])
        assert second.status_code == 507
        assert "lora_storage_mib" in second.text
    finally:
        may_end.set()
    assert upload.result().json()["files"][0]["size"] == 2 << 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json": {}}, "must be multipart/form-data"),
        ({"files": [part("../a.safetensors")]}, "with no folder"),
        ({"files": [part("a.ckpt")]}, "expected NAME.safetensors"),
        ({"files": [part("adapter_config.json")]}, "has 0 files"),
        ({"files": [part("a.safetensors")] * 9}, "has 9 files"),
        ({"files": [part("a.safetensors", b"bad denoise")]}, "a.safetensors is scripted"),
        ({"files": [part("a.safetensors")], "data": {"model": "fake"}}, "?model=NAME"),
        ({"files": [part("a.safetensors")], "data": {"weight": "much"}}, "not a number"),
        ({"files": [part("a.safetensors")], "data": {"weight": "nan"}}, "not finite"),
        ({"files": [part("a.safetensors")] * 2, "data": {"expert": "low"}}, "once for each file"),
        ({"files": [part("a.safetensors")], "data": {"expert": "x" * 600_000}}, "512 KiB"),
        ({"files": [part("a.safetensors")], "params": {"owner": "studio"}}, "cannot be chosen"),
        ({"content": HEAD + b"cut short", "headers": FORM}, "before its last boundary"),
        ({"content": b"--edge\r\n\x00: a\r\n\r\n" + TAIL, "headers": FORM}, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_by_its_cause(server, options, cause):
    response = server.http.put("/v1/loras/style", **options)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert [lora.name for lora in server.grpc.loras()] == ["ink"]
