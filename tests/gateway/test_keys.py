"""Named keys, priorities and an operator's limits."""

import errno
import hashlib
import logging
import subprocess
import threading
from functools import partial

import pytest
from grpc import StatusCode

from quadtone.api.config import ConfigError, load_config
from quadtone.gateway.credentials import Credentials
from quadtone.gateway.jobs.store import JobStore
from quadtone.gateway.keys import Caller, Keys, read_keys
from support.http import serving_http
from support.serving import Gated, accepted, failure, serving, until


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def write_keys(path, **keys):
    """Each key's secret is its name, twice."""
    path.write_text(
        "keys:\n"
        + "".join(f"  {k}: {{sha256: {digest(k * 2)}, {more}}}\n" for k, more in keys.items())
    )
    return path


def test_a_revoked_key_is_refused_at_once_and_its_request_in_flight_finishes(tmp_path, caplog):
    file = write_keys(tmp_path / "keys.yaml", ann="", bob="")
    caplog.set_level(logging.INFO)
    with (
        serving_http(engine=Gated, keys_file=file, token="annann") as service,
        service.client(token="bobbob") as bob,
    ):
        [engine], result = (
            service.engines("denoise"),
            service.pool.submit(service.grpc.generate, "wait denoise"),
        )
        assert engine.waiting.wait(60)
        write_keys(file, bob="")
        assert failure(service.grpc.info)[0] == StatusCode.UNAUTHENTICATED
        assert service.http.get("/v1/models").status_code == 401
        engine.gate.set()
        assert result.result().data
        assert bob.generate("a").data
        count = service.server.service.metrics.registry.get_sample_value
        until(lambda: count("quadtone_key_requests_total", {"key": "bob", "code": "OK"}))
        assert count("quadtone_request_seconds_count", {"model": "fake", "priority": "normal"}) == 2
    [line] = [line for line in caplog.messages if "OK after" in line and "key ann" in line]
    assert all(
        part in line for part in ("queue ", "encode ", "denoise ", "decode ", "on replica 0")
    )
    assert "annann" not in caplog.text


def test_a_file_that_is_broken_while_it_is_edited_changes_nothing_and_the_admin_is_told(tmp_path):
    file = write_keys(tmp_path / "keys.yaml", ann="role: admin", bob="")
    with serving(keys_file=file) as (service, _, _), service.client(token="annann") as ann:
        assert not ann.info().notices
        file.write_text("keys:\n  ann: {sha256: my-secret-key}")
        [notice] = ann.info().notices
        assert "keys.ann.sha256 should be the key's SHA-256" in notice
        assert "my-secret-key" not in notice
        with service.client(token="bobbob") as bob:
            assert not bob.info().notices


def test_a_revocation_takes_effect_once_the_file_can_be_opened_again(tmp_path, monkeypatch, caplog):
    def no_descriptor(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    keys = Keys(file := write_keys(tmp_path / "keys.yaml", ann="", bob=""))
    assert keys.find("annann")
    write_keys(file, bob="")
    with monkeypatch.context() as patch:
        patch.setattr("quadtone.gateway.keys.read_text", no_descriptor)
        assert keys.find("bobbob")
        assert "Too many open files" in keys.fault
    assert (keys.find("annann"), keys.fault) == (None, None)
    assert caplog.text.count("Too many open files") == 1


def test_a_job_counts_against_its_key_while_it_is_being_stored(tmp_path, monkeypatch):
    storing, stored, add = threading.Event(), threading.Event(), JobStore.add

    def add_slowly(*arguments):
        storing.set()
        stored.wait(60)
        add(*arguments)

    monkeypatch.setattr(JobStore, "add", add_slowly)
    file = write_keys(tmp_path / "keys.yaml", bob="max_queued: 1")
    with serving(keys_file=file) as (service, _, pool), service.client(token="bobbob") as bob:
        job = pool.submit(bob.submit, "a")
        assert storing.wait(60)
        assert "for the key bob (1)" in failure(bob.generate, "a")[1]
        stored.set()
        assert job.result().result().data
        assert bob.generate("a").data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keys_file_as_people_save_it(tmp_path, encoding):
    printed = subprocess.run(
        ["sha256sum"], input="secret", capture_output=True, text=True
    ).stdout.strip()
    text = (
        "# ours\r\n"
        "keys:\r\n"
        "  ann:\r\n"
        f"    sha256: '{printed.upper()}'\r\n"
        "    role: Admin\r\n"
        "    loras: []\r\n"
    )
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    assert read_keys(tmp_path / "keys") == {
        digest("secret"): Caller("ann", True, None, "high", frozenset())
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- ann", "should hold `keys:`"),
        ("keys: {ann: secret}", "should hold a `sha256:` line"),
        (f"keys: {{ann: {{sha256: {digest('a')}, rol: admin}}}}", "keys.ann.rol is not known"),
        (
            f"keys: {{ann: {{sha256: {digest('a')}}}, bob: {{sha256: {digest('a')}}}}}",
            "have the same key",
        ),
        (
            f"keys: {{default: {{sha256: {digest('a')}}}}}",
            "the name 'default' is the single token's",
        ),
        ("format_version: 2\nkeys: {}", "upgrade Quadtone"),
    ],
)
def test_a_bad_keys_file_stops_the_start(tmp_path, text, cause):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=cause), serving(keys_file=tmp_path / "keys"):
        pass


def test_a_key_is_held_to_its_role_priority_adapters_and_queue(tmp_path):
    file = write_keys(
        tmp_path / "keys.yaml", ann="role: admin", bob="max_queued: 2, priority: low, loras: [own]"
    )
    (lora := tmp_path / "a.safetensors").write_text("weights")
    with (
        serving(engine=Gated, keys_file=file) as (service, _, pool),
        service.client(token="annann") as ann,
        service.client(token="bobbob") as bob,
    ):
        for call in (
            lambda: bob.scale(denoise=2),
            lambda: bob.add_lora("x", lora),
            lambda: bob.remove_lora("x", owner="ann"),
        ):
            assert failure(call)[0] == StatusCode.PERMISSION_DENIED
        for call in (bob.generate, bob.submit):
            assert failure(call, "a", priority="normal")[0] == StatusCode.PERMISSION_DENIED

        ann.add_lora("own", lora), ann.add_lora("other", lora)
        assert (list(bob.info().loras), [one.name for one in bob.loras()]) == (["own"], ["own"])
        assert bob.generate("a", use_lora="own").data
        absent = failure(bob.generate, "a", use_lora="absent")
        for hidden in ("other", "ink"):
            assert failure(bob.generate, "a", use_lora=hidden) == (
                absent[0],
                absent[1].replace("absent", hidden),
            )

        running, job = pool.submit(bob.generate, "wait decode"), bob.submit("wait decode")
        until(lambda: accepted(ann) == 2)
        assert "for the key bob (2)" in failure(bob.generate, "a")[1]
        assert "for the key bob (2)" in failure(bob.submit, "a")[1]
        other = ann.submit("a")
        assert failure(bob.job(other.id).status)[0] == StatusCode.NOT_FOUND
        service.engines("decode")[0].gate.set()
        assert all(one.result().data for one in (running, job, other))


def test_with_no_token_a_server_that_others_can_reach_has_no_admin():
    assert Credentials.read(load_config()).identify("").admin
    assert (
        not Credentials.read(load_config(host="0.0.0.0", allow_unauthenticated=True))
        .identify("")
        .admin
    )


@pytest.mark.parametrize("as_jobs", [False, True])
def test_a_high_request_passes_all_low_ones_but_that_being_denoised(as_jobs):
    with serving(engine=Gated) as (service, client, pool):
        [denoiser] = service.engines("denoise")
        scheduler = service.server.service.scheduler
        denoiser.prompts.clear()

        def ask(prompt, priority):
            return (client.submit if as_jobs else partial(pool.submit, client.generate))(
                prompt, priority=priority
            )

        waiting = [ask("wait denoise", "low")]
        assert denoiser.waiting.wait(60)
        waiting += [ask("low", "low") for _ in range(10)]
        until(lambda: scheduler.waiting_for("denoise") == 3)
        waiting.append(ask("high", "high"))
        until(lambda: scheduler.waiting_for("denoise") == 4)
        doing = {one.stage: one.state for one in client.info().replicas}
        assert doing == {"encode": "idle", "denoise": "busy", "decode": "idle"}
        denoiser.gate.set()
        assert all(one.result().data for one in waiting)
        assert denoiser.prompts == ["wait denoise", "high"] + ["low"] * 10


@pytest.mark.parametrize(
    ("limit", "allowed", "refused"),
    [
        ({"pixels": 2048}, {"width": 64}, {"width": 80}),
        ({"steps": 5}, {"steps": 5}, {"steps": 6}),
        ({"count": 2}, {"count": 2}, {"count": 3}),
    ],
)
def test_limits_hold_for_requests_jobs_and_http(limit, allowed, refused):
    with serving_http(limits=limit) as service:
        assert service.grpc.generate("a", **allowed).data
        for call in (service.grpc.generate, service.grpc.submit):
            code, message = failure(call, "a", **refused)
            assert (code, f"(limits.{next(iter(limit))})" in message) == (
                StatusCode.INVALID_ARGUMENT,
                True,
            )
        answer = service.http.post("/v1/images/generations", json={"prompt": "a"} | refused)
        assert (answer.status_code, "this server's limit" in answer.text) == (400, True)


def test_a_key_may_be_limited_to_some_models(tmp_path):
    file = write_keys(tmp_path / "keys.yaml", ann="", bob="models: [flux]", cy="models: []")
    allowed = {
        caller.name: [name for name in ("flux", "video") if caller.may_use(name)]
        for caller in read_keys(file).values()
    }
    assert allowed == {"ann": ["flux", "video"], "bob": ["flux"], "cy": []}
