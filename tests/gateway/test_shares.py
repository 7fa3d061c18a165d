"""A key that goes over its share is refused, and the others neither notice nor learn of it."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest
from grpc import StatusCode

from quadtone.api.errors import QueueFull
from quadtone.api.pictures import blank_picture
from quadtone.gateway import calls, uploads
from quadtone.gateway.jobs import queue
from quadtone.gateway.keys import read_keys
from quadtone.gateway.shares import Limit
from support.http import serving_http
from support.keys import as_key, keys_file
from support.serving import Gated, accepted, failure, on_loop, serving, until

GENERATE = "/quadtone.v1.QuadtoneService/Generate"


@pytest.fixture
def keys(tmp_path):
    return keys_file(tmp_path, ann={}, bob={}, root={"role": "admin"})


def test_the_default_share_is_an_equal_part_and_at_least_a_quarter(tmp_path):
    path = keys_file(tmp_path, ann={}, bob={"share": 0.1})
    (tmp_path / "token").write_text("secret")
    with serving(keys_file=path, token_file=tmp_path / "token", start=False) as (service, _, _):
        share_of = service.server.service.share_of
        assert [share_of(name) for name in ("ann", "bob", "default")] == [1 / 3, 0.1, 1 / 3]
        keys_file(tmp_path, **{f"key{number}": {} for number in range(9)})
        with service.client(token="key0") as client:
            client.info()
        assert share_of("key0") == 0.25


def test_a_thousand_keys_with_every_field_are_read(tmp_path):
    fields = {"role": "user", "max_queued": 2, "priority": "low", "loras": ["a"], "models": ["b"]}
    path = keys_file(tmp_path, **{f"key{number}": fields for number in range(1000)})
    assert len(read_keys(path)) == 1000


def test_what_a_key_holds_beyond_its_share_counts_against_nobody():
    limit = Limit(100, lambda key: 0.25, "things", "max_things")
    limit.check("a", 25, {"b": 500, "c": 25, "d": 25})
    with pytest.raises(QueueFull, match="for the key a, which has 25% of max_things"):
        limit.check("a", 1, {"a": 25})
    with pytest.raises(QueueFull, match=r"full of things \(max_things\)"):
        limit.check("e", 1, dict.fromkeys("abcd", 25))


def test_each_key_has_its_share_of_the_queue_and_of_the_jobs(keys):
    with (
        serving(engine=Gated, keys_file=keys, max_queue=2, max_jobs=6) as (service, _, pool),
        service.client(token="ann") as ann,
        service.client(token="bob") as bob,
    ):
        results = []
        for client, name in ((ann, "ann"), (bob, "bob")):
            results += [pool.submit(client.generate, "wait denoise") for _ in range(2)]
            count = len(results)
            until(lambda count=count: accepted(ann) == count)
            assert f"requests for the key {name}" in failure(client.generate, "a")[1]
            results += [pool.submit(client.submit("a").result) for _ in range(2)]
            assert f"jobs for the key {name}" in failure(client.submit, "a")[1]
        service.engines("denoise")[0].gate.set()
        assert all(result.result().data for result in results)


def test_keys_take_turns_by_output_between_jobs(keys):
    with serving(engine=Gated, keys_file=keys, warm_up=False) as (service, _, _):
        [denoiser] = service.engines("denoise")
        with service.client(token="ann") as ann, service.client(token="bob") as bob:
            for _ in range(4):
                ann.submit("wait denoise", count=40, steps=1)
            assert denoiser.waiting.wait(60)
            job = bob.submit("b", steps=1)
            denoiser.gate.set()
            job.result(60)
        assert denoiser.prompts.index("b") <= 5


def test_bodies_that_never_arrive_take_only_their_own_keys_share(keys):
    head = "POST /v1/jobs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer ann\r\n"
    head += f"content-length: {64 << 20}\r\n\r\n{{"
    with serving_http(keys_file=keys, token="root") as server, ExitStack() as stack:
        address = ("127.0.0.1", server.config.http_port)
        posts = [stack.enter_context(socket.create_connection(address)) for _ in range(4)]
        posts[0].sendall(head.encode())
        until(lambda: server.server.service.uploads.held)
        for post in posts[1:]:
            post.sendall(head.encode())
            assert post.recv(12) == b"HTTP/1.1 429"
        files = {"first_frame": blank_picture(11) + bytes(1 << 20), "prompt": (None, "a")}
        assert server.http.post("/v1/images/edits", files=files).status_code == 200


def test_messages_that_never_arrive_hold_up_no_other_key(keys, monkeypatch):
    def nothing():
        done.wait(120)
        yield from ()

    monkeypatch.setattr(uploads, "SLOW_READ_SECONDS", 1000)
    done = threading.Event()
    with serving(keys_file=keys) as (service, _, _), ExitStack() as stack:
        channel = stack.enter_context(grpc.insecure_channel(service.address))
        stack.callback(done.set)
        metadata = as_key("ann").items()
        late = [channel.stream_stream(GENERATE)(nothing(), metadata=metadata) for _ in range(40)]
        until(lambda: service.server.service.calls.budget.used["ann"] == len(late))
        with service.client(token="bob") as bob:
            assert bob.generate("a").data
        assert not any(call.done() for call in late)


def test_a_job_does_not_hold_its_place_while_its_keys_uploads_are_checked():
    with serving(engine=Gated) as (service, client, _), ExitStack() as stack:
        ahead = [client.submit("wait denoise") for _ in range(5)]
        job = client.submit("a", first_frame=blank_picture(11))
        checking = threading.Event()
        done = threading.Event()
        stack.callback(done.set)

        def check_slowly():
            checking.set()
            done.wait(120)

        async def start_check():
            return asyncio.create_task(
                service.server.service.uploads.decode("default", check_slowly)
            )

        check = on_loop(start_check())
        assert checking.wait(60)
        service.engines("denoise")[0].gate.set()
        assert all(each.result(60).data for each in (*ahead, job))
        assert not check.done()


def test_checks_of_one_keys_results_take_one_thread(keys, monkeypatch):
    done = threading.Event()

    def verify_slowly(path, output):
        done.wait(120)

    monkeypatch.setattr(queue, "verify", verify_slowly)
    with serving_http(keys_file=keys, token="ann") as server, ExitStack() as stack:
        stack.callback(done.set)
        job = server.grpc.submit("a")
        until(lambda: job.status().outputs)
        head = f"GET /v1/jobs/{job.id}/content HTTP/1.1\r\nhost: x\r\n"
        head += "authorization: Bearer ann\r\n\r\n"
        address = ("127.0.0.1", server.config.http_port)
        for _ in range(40):  # more than the event loop has threads
            stack.enter_context(socket.create_connection(address)).sendall(head.encode())
        until(lambda: server.server.service.calls.budget.used["ann"] == 40)
        job.status()  # it reads the store after they have
        with server.client(token="bob") as bob:
            assert bob.submit("b", timeout=60).id


def test_a_job_that_ends_while_its_key_is_paced_is_not_shown_as_queued(monkeypatch):
    with serving(engine=Gated) as (service, client, _):
        job = client.submit("wait denoise")
        until(lambda: job.status().state == "running")
        other = client.submit("wait denoise")
        live = service.server.jobs._runner.live
        ending = [other.id, job.id]

        async def end_a_job(*_):
            await service.server.jobs._runner.cancel(live[ending.pop()])

        monkeypatch.setattr(queue.Jobs, "_pay_for", end_a_job)
        assert client.jobs()[-1].state == "running"
        assert other.status().state == "cancelled"


def test_a_trickle_runs_out_of_time_and_a_slow_line_does_not():
    trickle = uploads.UploadDeadline(120)
    slow_line = uploads.UploadDeadline(120)
    for _ in range(13):
        trickle.record(1, waited=10)
        slow_line.record(200_000, waited=10)
    assert (trickle.seconds_left < 0, slow_line.seconds_left) == (True, 120)


def test_each_key_has_its_share_of_the_open_calls(keys, monkeypatch):
    monkeypatch.setattr(calls, "REFUSAL_DELAY_SECONDS", 0)
    with serving_http(engine=Gated, keys_file=keys, max_calls=9, token="ann") as server:
        used = server.server.service.calls.budget.used
        job = server.grpc.submit("wait denoise")
        until(lambda: not used)
        events = f"/v1/jobs/{job.id}/events"
        watchers = [server.pool.submit(server.http.get, events) for _ in range(3)]
        until(lambda: used["ann"] == 3)
        assert failure(server.grpc.info)[0] == StatusCode.RESOURCE_EXHAUSTED
        assert server.http.get("/v1/info").status_code == 429
        assert server.http.get("/v1/info", headers=as_key("bob")).status_code == 200
        server.engines("denoise")[0].gate.set()
        assert all("completed" in watcher.result().text for watcher in watchers)


def test_a_key_is_paced_only_while_another_is_present(monkeypatch):
    waits = Counter()
    others = []

    async def sleep(seconds):
        waits["longest"] = seconds

    async def flood():
        pacer = calls.Calls(4096, 100, lambda key: 0.5, lambda: others)
        for _ in range(500):
            async with pacer.open("ann"):
                pass

    monkeypatch.setattr(calls, "asyncio", type("asyncio", (), {"sleep": sleep}))
    monkeypatch.setattr(calls, "time", type("time", (), {"monotonic": lambda: 7.0}))
    asyncio.run(flood())
    assert not waits
    others.append("bob")
    asyncio.run(flood())
    assert waits["longest"] == pytest.approx(499 / 50 - calls.BURST_SECONDS)


def test_a_user_key_learns_nothing_of_another(keys):
    with serving_http(engine=Gated, keys_file=keys, token="ann") as server:
        server.grpc.generate("a")
        job = server.grpc.submit("wait denoise")
        assert server.engines("denoise")[0].waiting.wait(60)

        def seen_by(key):
            paths = ("/v1/info", "/metrics", "/v1/jobs", "/v1/models")
            return "".join(server.http.get(path, headers=as_key(key)).text for path in paths)

        for secret in (job.id, 'key="ann"'):
            assert [secret in seen_by(key) for key in ("ann", "bob", "root")] == [True, False, True]
        assert server.http.get("/v1/info", headers=as_key("bob")).json().get("jobs", 0) == 0


def test_a_restarted_jobs_error_lists_no_other_adapter(tmp_path):
    (tmp_path / "a.safetensors").write_text("weights")
    with serving(state_dir=tmp_path) as (_, client, _):
        client.add_lora("someone-elses", tmp_path / "a.safetensors")
    with serving(state_dir=tmp_path, start=False) as (service, client, _):
        id = client.submit("a", use_lora="ink").id
    without_ink = type(service.info)(**vars(service.info) | {"loras": ()})
    with serving(state_dir=tmp_path, info=without_ink) as (_, client, _):
        message = failure(client.job(id).result)[1]
    assert ("'ink'" in message, "someone" in message) == (True, False)
