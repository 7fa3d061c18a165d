"""Jobs' callbacks, as the standardwebhooks package verifies them, and a caller's metadata."""

import base64
import threading

import pytest
from grpc import StatusCode
from standardwebhooks import WebhookVerificationError
from typer.testing import CliRunner

from quadtone.api.config import ConfigError, load_config
from quadtone.api.errors import InvalidRequest
from quadtone.cli.main import app
from quadtone.gateway.jobs import callbacks
from quadtone.gateway.jobs.callback_settings import CallbackSettings
from support import fake_stage
from support.http import serving_http
from support.keys import keys_file
from support.killable import killed_afterwards
from support.receiver import SECRET, Call, receiving
from support.serving import Gated, failure, on_loop, serving, until

OTHER_SECRET = base64.b64encode(bytes(range(32))).decode()


@pytest.fixture
def receiver(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "FIRST_RETRY_SECONDS", 0.01)
    with receiving(tmp_path) as server:
        yield server


def settings_for(tmp_path, *allow, secret=SECRET):
    (tmp_path / "secret").write_bytes(secret.encode())
    config = load_config(callbacks={"allow": allow, "secret_file": tmp_path / "secret"})
    return CallbackSettings.read(config.callbacks)


def test_each_end_of_a_job_is_signed_and_carries_its_metadata(receiver):
    metadata = {"order": '17 "ü"\n<b>'}
    url = f"{receiver.url}/hooks/done?token=a%20b%2F%3A"
    with serving(engine=Gated, callbacks=receiver.config) as (_, client, _):
        jobs = {}
        for state, prompt in (("completed", "a"), ("failed", "fail decode")):
            jobs[state] = client.submit(prompt, callback_url=url, metadata=metadata)
        client.submit("no callback").result()
        jobs["cancelled"] = client.submit("wait denoise", callback_url=url, metadata=metadata)
        jobs["cancelled"].cancel()
        until(lambda: all(job.status().callback.state == "delivered" for job in jobs.values()))
        assert dict(jobs["failed"].status().metadata) == metadata

    messages = [call.verified() for call in receiver.calls]
    assert len(messages) == 3
    assert {message["type"]: message["data"]["id"] for message in messages} == {
        f"job.{state}": job.id for state, job in jobs.items()
    }
    assert [message["data"]["metadata"] for message in messages] == [metadata] * 3
    assert {call.path for call in receiver.calls} == {"/hooks/done?token=a%20b%2F%3A"}
    with pytest.raises(WebhookVerificationError):
        receiver.calls[0].verified(OTHER_SECRET)


def test_a_callback_is_tried_again_under_the_same_id_and_follows_no_redirect(receiver):
    answers = [500, 302, 307, 200]
    receiver.answer = lambda call: answers.pop(0)
    with serving(callbacks=receiver.config) as (_, client, _):
        job = client.submit("a", callback_url=f"{receiver.url}/hooks")
        until(lambda: job.status().callback.state == "delivered")
        assert job.status().callback.tries == 4
    assert [call.path for call in receiver.calls] == ["/hooks"] * 4
    assert len({call.headers["webhook-id"] for call in receiver.calls}) == 1


def test_the_pauses_between_tries_grow_to_an_hour():
    delays = [callbacks.retry_delay(tries) for tries in range(1, 12)]
    assert delays == sorted(delays)
    assert delays[0] <= 2
    assert 2700 <= callbacks.retry_delay(5000) <= 3600


@pytest.mark.parametrize(("status", "patience"), [(410, 1000), (500, -1)])
def test_a_callback_is_given_up_when_it_is_unwanted_or_old(receiver, monkeypatch, status, patience):
    monkeypatch.setattr(callbacks, "GIVE_UP_SECONDS", patience)
    receiver.answer = lambda call: status
    with serving(callbacks=receiver.config) as (_, client, _):
        job = client.submit("a", callback_url=f"{receiver.url}/hooks")
        until(lambda: job.status().callback.state == "failed")
        assert job.status().callback.error == f"the receiver answered {status}"
        assert job.result().data
    assert len(receiver.calls) == 1


def test_a_callback_that_was_under_way_at_a_kill_is_delivered(receiver, tmp_path):
    was_killed = threading.Event()
    receiver.answer = lambda call: was_killed.wait(120) and 204
    settings = {"callbacks": receiver.config, "state_dir": tmp_path / "state"}
    with killed_afterwards(**settings) as client:
        id = client.submit("a", callback_url=f"{receiver.url}/hooks", metadata={"n": "1"}).id
        until(lambda: receiver.calls)
    was_killed.set()
    with serving(**settings) as (_, client, _):
        until(lambda: client.job(id).status().callback.state == "delivered")
    delivered = len(receiver.calls)
    assert delivered >= 2
    message = receiver.calls[-1].verified()
    assert (message["data"]["id"], message["data"]["metadata"]) == (id, {"n": "1"})

    with serving(**settings) as (service, client, _):
        assert not service.server.jobs.has_pending_callbacks


def test_an_address_that_has_left_the_list_is_not_called_after_a_restart(receiver, tmp_path):
    with serving(start=False, callbacks=receiver.config, state_dir=tmp_path / "s") as (
        _,
        client,
        _,
    ):
        id = client.submit("a", callback_url=f"{receiver.url}/hooks").id
    narrower = receiver.config | {"allow": [f"{receiver.url}/other"]}
    with serving(callbacks=narrower, state_dir=tmp_path / "s") as (_, client, _):
        until(lambda: "under no prefix" in client.job(id).status().callback.error)
    assert receiver.calls == []


def test_a_receiver_that_hangs_holds_up_no_other_key(receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "ANSWER_SECONDS", 600)
    released = threading.Event()
    receiver.answer = lambda call: (call.path == "/hooks/fast" or released.wait(120)) and 204
    keys = keys_file(tmp_path, slow={}, fast={})
    with (
        serving(callbacks=receiver.config, keys_file=keys) as (service, _, _),
        service.client(token="slow") as slow,
        service.client(token="fast") as fast,
    ):
        for _ in range(callbacks.POSTS_AT_ONCE + 1):
            stuck = slow.submit("a", callback_url=f"{receiver.url}/hooks/slow")
        stuck.result()
        job = fast.submit("a", callback_url=f"{receiver.url}/hooks/fast")
        until(lambda: job.status().callback.state == "delivered")
        assert stuck.status().callback.state == "pending"
        stuck.delete()
        released.set()
        until(lambda: not service.server.jobs.has_pending_callbacks)
    assert stuck.id not in {call.verified()["data"]["id"] for call in receiver.calls}


def test_a_server_that_keeps_no_state_delivers_its_callbacks_before_it_stops(receiver, monkeypatch):
    monkeypatch.setattr("quadtone.gateway.server.LAST_FETCH_SECONDS", 0)
    answers = [500, 500, 500, 204]
    receiver.answer = lambda call: answers.pop(0)
    with serving(callbacks=receiver.config) as (service, client, _):
        client.submit("a", callback_url=f"{receiver.url}/hooks")
        on_loop(service.server.drain(120))
        assert answers == []


def test_a_backlog_for_a_failing_receiver_does_not_hold_up_a_stop(receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "POSTS_AT_ONCE", 1)
    monkeypatch.setattr(callbacks, "ANSWER_SECONDS", 600)
    answers = threading.Semaphore(0)
    receiver.answer = lambda call: answers.acquire(timeout=120) and 504
    with serving(callbacks=receiver.config, state_dir=tmp_path / "s") as (service, client, _):
        for _ in range(2):
            client.submit("a", callback_url=f"{receiver.url}/hooks").result()
        assert service.server.jobs.is_delivering
        answers.release()
        until(lambda: len(receiver.calls) == 2)
        assert not service.server.jobs.is_delivering
    answers.release()


def test_a_callback_is_logged_with_its_own_jobs_request_id(receiver, capsys):
    both_ended = threading.Event()
    receiver.answer = lambda call: both_ended.wait(120) and 204
    with serving(callbacks=receiver.config) as (service, client, _):
        jobs = {}
        for name in ("first", "second"):
            url = f"{receiver.url}/hooks"
            jobs[name] = client.submit("a", callback_url=url, caller_request_id=name)
            jobs[name].result()
        both_ended.set()
        until(lambda: not service.server.jobs.has_pending_callbacks)
    log = capsys.readouterr().err
    for name, job in jobs.items():
        assert f"{job.id}: its callback was delivered; x-request-id '{name}'" in log


def test_an_unlisted_address_is_refused_and_makes_no_job(receiver):
    with serving(callbacks=receiver.config) as (_, client, _):
        for path in ("/private", "/hooks/../private", "/hooks2"):
            code, message = failure(client.submit, "a", callback_url=receiver.url + path)
            assert (code, "under no prefix" in message) == (StatusCode.INVALID_ARGUMENT, True)
        assert client.jobs() == []
    with serving() as (_, client, _):
        message = failure(client.submit, "a", callback_url=f"{receiver.url}/hooks")[1]
        assert "has no callbacks.allow" in message
    assert receiver.calls == []


@pytest.mark.parametrize(
    "url",
    [
        "https://app.test/hooks",
        "HTTPS://APP.test:443/hooks/a?next=/../b#part",
        "https://app.test/other/../hooks/%61",
    ],
)
def test_a_url_is_compared_as_it_is_parsed(tmp_path, url):
    parsed = settings_for(tmp_path, "https://app.test/hooks/").allowed_url(url)
    assert str(parsed).startswith("https://app.test/hooks")


@pytest.mark.parametrize(
    "url",
    [
        "http://app.test/hooks/a",
        "https://app.test:8443/hooks/a",
        "https://app.test.other.test/hooks/a",
        "https://app.test@other.test/hooks/a",
        "https://name:word@app.test/hooks/a",
        "https://other.test/?https://app.test/hooks/",
        "https://other.test\\@app.test/hooks/",
        "https://app.test/hooksmith",
        "https://app.test/hooks/%2e%2e/admin",
        "https://app.test/hooks/%252e%252e/admin",
        "https://app.test/hooks/a%2f..%2f..%2fadmin",
        "https://app.test/hooks/..;/admin",
        "https://app.test/hooks/a\r\nx: y",
        "https://app.test:port/hooks",
        "https://[/hooks",
        "app.test/hooks",
        "https://app.test/hooks/" + "a" * 3000,
    ],
    ids=lambda url: url[:50],
)
def test_a_url_that_only_looks_listed_is_refused(tmp_path, url):
    with pytest.raises(InvalidRequest, match="callback_url"):
        settings_for(tmp_path, "https://app.test/hooks/").allowed_url(url)


def test_each_secret_of_the_file_signs(tmp_path):
    secrets = f"\ufeff{SECRET}\r\n\r\n{OTHER_SECRET.rstrip('=')}\r\n"
    settings = settings_for(tmp_path, "https://app.test", secret=secrets)
    headers = settings.headers("msg_1", b"{}")
    for secret in (SECRET, OTHER_SECRET):
        assert Call("/", headers, b"{}").verified(secret) == {}
    assert OTHER_SECRET[:8] not in repr(settings)


@pytest.mark.parametrize(
    ("allow", "secret", "cause"),
    [
        ("app.test/hooks", SECRET, "must begin with https://"),
        ("https://*.app.test/", SECRET, "callbacks.allow"),
        ("https://app.test/?a=1", SECRET, "cannot have a query"),
        ("https://app.test", "", "it is empty"),
        ("https://app.test", "hunter2", "24 bytes or more in base64"),
    ],
)
def test_bad_settings_are_refused(tmp_path, allow, secret, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        settings_for(tmp_path, allow, secret=secret)
    assert "hunter2" not in str(caught.value)


def test_the_config_explains_its_mistakes(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("callbacks:\n  allow: https://app.test\n  secret-file: s\n")
    assert load_config(file).callbacks.allow == ("https://app.test",)
    file.write_text("callbacks:\n  allow: [https://app.test]\n")
    with pytest.raises(ConfigError, match="needs a secret_file"):
        load_config(file)
    file.write_text("callbacks:\n  alow: [https://app.test]\n")
    with pytest.raises(ConfigError, match="did you mean 'allow'"):
        load_config(file)


def test_metadata_is_small_text_and_belongs_to_the_idempotency_key():
    with serving() as (_, client, _):
        for metadata in ({str(n): "" for n in range(17)}, {"a" * 65: ""}, {"a": "b" * 513}):
            assert "the limit is" in failure(client.submit, "a", metadata=metadata)[1]
        with pytest.raises(TypeError, match="only text"):
            client.submit("a", metadata={"order": 17})
        job = client.submit("a", idempotency_key="k", metadata={"n": "1"})
        assert client.submit("a", idempotency_key="k", metadata={"n": "1"}).id == job.id
        code, _ = failure(client.submit, "a", idempotency_key="k", metadata={"n": "2"})
        assert code == StatusCode.ALREADY_EXISTS


def test_over_http_jobs_and_videos_take_both_fields(receiver):
    fields = {"callback_url": f"{receiver.url}/hooks", "metadata": {"order": "17"}}
    with serving_http(info=fake_stage.VIDEO_INFO, callbacks=receiver.config) as service:
        job = service.http.post("/v1/jobs", json={"prompt": "a", **fields}).json()
        video = service.openai.videos.create(prompt="a", extra_body=fields)
        assert job["metadata"] == video.metadata == {"order": "17"}
        until(lambda: len(receiver.calls) == 2)
        for name, value in fields.items():
            refused = service.http.post("/v1/images/generations", json={"prompt": "a", name: value})
            assert f"{name} applies only to a job" in refused.json()["error"]["message"]
        surrogate = rb'{"prompt": "a", "metadata": {"order": "\ud800"}}'
        assert service.http.post("/v1/jobs", content=surrogate).status_code == 400
    assert {call.verified()["data"]["id"] for call in receiver.calls} == {job["id"], video.id}


def test_a_detached_command_takes_both(receiver):
    with serving(callbacks=receiver.config) as (service, _, _):
        words = ["generate", "a", "--server", service.address, "--job-metadata", "query=a=b"]
        words += ["--callback-url", f"{receiver.url}/hooks"]
        assert "need --detach" in CliRunner().invoke(app, words).output
        id = CliRunner().invoke(app, [*words, "--detach"]).stdout.strip()
        [call] = until(lambda: receiver.calls)
    data = call.verified()["data"]
    assert (data["id"], data["metadata"]) == (id, {"query": "a=b"})


def test_an_admin_finds_and_cancels_any_job_but_deletes_only_its_own(tmp_path):
    keys = keys_file(tmp_path, ops={"role": "admin"}, shop={}, blog={"role": "admin", "models": []})
    with (
        serving(engine=Gated, keys_file=keys) as (service, _, _),
        service.client(token="ops") as ops,
        service.client(token="shop") as shop,
        service.client(token="blog") as blog,
    ):
        ended = shop.submit("a")
        assert ops.job(ended.id).result().data == ended.result().data
        running = shop.submit("wait denoise")
        own = ops.submit("a")
        assert failure(shop.job(own.id).status)[0] == StatusCode.NOT_FOUND
        for id in (ended.id, running.id):
            assert ops.job(id).status().key == "shop"
            assert failure(blog.job(id).status)[0] == StatusCode.NOT_FOUND
            assert failure(ops.job(id).delete)[0] == StatusCode.PERMISSION_DENIED
        assert running.status().state in ("queued", "running")
        assert [job.id for job in ops.jobs()] == [own.id]
        assert ops.job(running.id).cancel().state == "cancelled"
