"""Adapters that a key adds for itself. The fake stages draw from a file's text."""

import asyncio
import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from typer.testing import CliRunner

from quadtone.api.errors import GaveUp
from quadtone.cli.main import app
from quadtone.client import AsyncClient
from quadtone.gateway.loras import manager, trials
from quadtone.gateway.loras.matching import SHARED, Entry
from quadtone.workers.errors import WorkerBroken
from quadtone.workers.rpc import adapters
from support.fake_stage import FakeStage
from support.keys import keys_file
from support.serving import Gated, failure, fake_model, on_loop, serving, until

KEYS = {
    "ops": {"role": "admin"},
    "shop": {},
    "studio": {},
    "listed": {"loras": ["wash"]},
    "private": {"loras": [], "add_loras": True},
}


@pytest.fixture
def file(tmp_path):
    def write(text, name="style.safetensors"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def with_keys(tmp_path):
    """Starts a server, and yields it with a client for each key. Each has a quarter's share."""

    @contextmanager
    def start(**settings):
        settings |= {"keys_file": keys_file(tmp_path, **KEYS), "state_dir": tmp_path / "state"}
        with serving(calls_per_second=1e6, **settings) as (service, _, pool), ExitStack() as stack:
            clients = {name: stack.enter_context(service.client(token=name)) for name in KEYS}
            yield SimpleNamespace(service=service, pool=pool, **clients)

    return start


def draw(client, name="style"):
    return client.generate("a", seed=1, use_lora=name).data


def names(client, **options):
    return [(lora.name, lora.owner) for lora in client.loras(**options)]


def command(server, key, *arguments, status=0):
    arguments = [*map(str, arguments), "--server", server.service.address]
    result = CliRunner().invoke(app, arguments, env={"QUADTONE_TOKEN": key})
    assert result.exit_code == status, result.output
    return result


def test_another_key_gets_the_same_answers_as_before(with_keys, file, tmp_path):
    def answers(client):
        return [
            names(client),
            client.info(),
            failure(draw, client),
            failure(client.submit, "a", use_lora="style"),
            failure(client.lora, "style"),
            failure(client.remove_lora, "style"),
            failure(client.download_lora, "style", tmp_path / "out"),
            failure(client.lora, "style", owner="shop"),
            failure(client.remove_lora, "style", owner="shop"),
            failure(client.download_lora, "style", tmp_path / "out", owner="shop"),
            failure(client.loras, owner="*"),
        ]

    with with_keys() as server:
        before = answers(server.studio)
        version = server.shop.add_lora("style", file("strokes")).lora.version
        assert list(server.shop.info().loras) == ["ink", "style"]
        until(lambda: {row.state for row in server.studio.info().replicas} == {"idle"})
        after = answers(server.studio)
        for info in (before[1], after[1]):
            for worker in info.workers:
                worker.ClearField("memory_bytes")
        assert after == before
        assert failure(draw, server.studio, f"style@{version}")[0] == StatusCode.INVALID_ARGUMENT


def test_two_keys_with_equal_names_and_bytes_share_no_file_and_no_loaded_copy(with_keys, file):
    with with_keys() as server:
        first = server.shop.add_lora("style", file("strokes")).lora
        second = server.studio.add_lora("style", file("strokes")).lora
        assert first.version != second.version
        assert first.files[0].sha256 == hashlib.sha256(b"strokes").hexdigest()
        assert len(server.service.engines("denoise")[0].adapters) == 2
        expected = draw(server.shop)
        assert b"shop" not in expected
        assert first.version.encode() not in expected
        server.studio.add_lora("style", file("dots"))
        assert draw(server.studio) != expected
        server.studio.remove_lora("style")
        assert draw(server.shop) == expected


def test_a_job_keeps_its_keys_adapter_through_a_removal_and_a_restart(with_keys, file):
    with with_keys() as server:
        server.shop.add_lora("style", file("strokes"))
        server.studio.add_lora("style", file("dots"))
        expected = [draw(server.shop), draw(server.studio)]
        server.service.remove(*server.service.addresses("encode"))
        id = server.shop.submit("a", seed=1, use_lora="style").id
        server.shop.remove_lora("style")
    with with_keys() as server:
        assert [server.shop.job(id).result().data, draw(server.studio)] == expected
        assert names(server.shop) == [("ink", "")]


def test_a_keys_own_name_keeps_its_meaning_when_a_shared_one_comes(with_keys, file):
    with with_keys() as server:
        server.shop.add_lora("style", file("strokes"))
        own = draw(server.shop)
        assert server.ops.add_lora("style", file("dots")).notice.endswith("'style': 1")
        assert draw(server.shop) == own != draw(server.studio)
        server.shop.add_lora("style", file("strokes"))
        for taken in ("style", "ink"):
            assert "of a shared LoRA" in failure(server.studio.add_lora, taken, file("x"))[1]
            server.private.add_lora(taken, file("strokes"))  # it sees no shared one
        assert draw(server.private) == own
        assert "now means the shared" in server.shop.remove_lora("style").notice
        assert not server.private.remove_lora("style").notice
        assert draw(server.shop) == draw(server.studio)


def test_what_each_role_may_add_remove_and_download(with_keys, file, tmp_path):
    out = tmp_path / "out"
    with with_keys() as server:
        server.ops.add_lora("wash", file("dots"))
        server.shop.add_lora("style", file("strokes"))
        for refusal in (
            failure(server.listed.add_lora, "style", file("x")),
            failure(server.shop.remove_lora, "wash"),
            failure(server.shop.download_lora, "wash", out),
        ):
            assert refusal[0] == StatusCode.PERMISSION_DENIED
        assert server.ops.download_lora("wash", out)[0].read_text() == "dots"
        assert server.ops.download_lora("style", out, owner="shop")[0].read_text() == "strokes"
        assert "--lora" in failure(server.ops.download_lora, "ink", out)[1]

        assert names(server.ops) == [("ink", ""), ("wash", "")]
        assert names(server.ops, owner="*") == [("ink", ""), ("style", "shop"), ("wash", "")]
        keys_file(tmp_path, ops=KEYS["ops"])
        assert "owned by shop" in command(server, "ops", "lora", "list", "--owner", "*").stdout
        command(server, "ops", "lora", "remove", "--all", "--owner", "shop")
        assert names(server.ops, owner="*") == [("ink", ""), ("wash", "")]
        assert len(list((tmp_path / "state/loras").glob("*.bin"))) == 1


def test_a_key_adds_only_to_its_models(tmp_path, file):
    keys = keys_file(tmp_path, shop={"models": ["b"]})
    with (
        serving(models=[fake_model("a"), fake_model("b")], keys_file=keys) as (service, _, _),
        service.client(token="shop") as shop,
    ):
        assert failure(shop.add_lora, "style", file("x"), model="a")[0] == StatusCode.NOT_FOUND
        assert shop.add_lora("style", file("x")).lora.model == "b"


def test_a_keys_adapters_are_all_removed_from_every_model(tmp_path, file):
    keys = keys_file(tmp_path, **KEYS)
    with (
        serving(models=[fake_model(name) for name in "abc"], keys_file=keys) as (service, _, _),
        service.client(token="shop") as shop,
    ):
        server = SimpleNamespace(service=service)
        for model in "abc":
            shop.add_lora("style", file("x"), model=model)
        remove_all = ["lora", "remove", "--all", "--owner", "shop"]
        assert "Removed 1" in command(server, "ops", *remove_all, "--model", "b").stderr
        assert "Removed 2" in command(server, "ops", *remove_all).stderr
        for model in "abc":
            assert shop.loras(model=model, owner="shop") == []


def test_a_key_is_held_to_its_share_of_the_bytes_and_the_number(with_keys, file):
    large = file("x" * 200_000, "large.safetensors")
    with with_keys(lora_storage_mib=1, max_loras=8, engine=Gated) as server:
        server.shop.add_lora("style", large)
        assert "lora_storage_mib" in failure(server.shop.add_lora, "second", large)[1]
        server.studio.add_lora("style", large)

        job = server.shop.submit("wait decode", use_lora="style")
        server.shop.remove_lora("style")
        assert "lora_storage_mib" in failure(server.shop.add_lora, "second", large)[1]
        server.service.engines("decode")[0].gate.set()
        job.result()
        until(lambda: "shop" not in server.service.server.service.loras.bytes_by_key())
        server.shop.add_lora("second", large)

        server.shop.add_lora("third", file("x"))
        code, message = failure(server.shop.add_lora, "fourth", file("x"))
        assert (code, "max_loras" in message) == (StatusCode.RESOURCE_EXHAUSTED, True)
        server.shop.add_lora("third", file("replaced"))
        for name in "abc":
            server.ops.add_lora(name, large)


class Expanding(FakeStage):
    """An adapter that says "expands" takes a MiB once it is loaded."""

    def add_adapter(self, name, files, max_bytes):
        if Path(files[0].source).read_text() == "expands" and max_bytes < 1 << 20:
            raise ValueError(f"it passed {max_bytes} bytes")
        return super().add_adapter(name, files, max_bytes)


def test_a_key_cannot_push_anothers_adapter_off_a_worker(with_keys, file):
    with with_keys(lora_cache_mib=1, engine=Expanding) as server:
        version = server.studio.add_lora("style", file("x" * 200_000)).lora.version
        assert "lora_cache_mib" in failure(server.shop.add_lora, "large", file("x" * 300_000))[1]
        assert f"passed {1 << 18} bytes" in failure(server.shop.add_lora, "a", file("expands"))[1]
        for name in "abcdef":
            server.shop.add_lora(name, file("x" * 200_000))
        assert "lora_cache_mib" in failure(draw, server.shop, ["a", "b"])[1]
        assert f"style@{version}" in server.service.engines("denoise")[0].adapters


def test_uploads_wait_their_turn_and_only_a_few_are_in_progress(with_keys, file):
    path = file("strokes")
    with with_keys(engine=Gated) as server:
        gateway = server.service.server.service
        [encoder] = server.service.engines("encode")
        server.studio.submit("wait encode")
        assert encoder.waiting.wait(60)
        uploads = [server.pool.submit(server.shop.add_lora, name, path) for name in "abcd"]
        until(lambda: len(gateway.loras.files.versions) == 4)
        assert "4 in progress" in failure(server.shop.add_lora, "e", path)[1]

        loads_when_served = []
        begin = encoder.begin

        def note_loads(*arguments):
            loads_when_served.append(encoder.loads)
            return begin(*arguments)

        encoder.begin = note_loads
        job = server.studio.submit("a")
        until(lambda: gateway.scheduler.admission.queues[gateway.models.named[0]].in_pipeline == 2)
        encoder.gate.set()
        job.result()
        assert [upload.result().lora.name for upload in uploads] == list("abcd")
        assert loads_when_served[0] <= 1


def test_an_upload_that_breaks_a_worker_is_tried_on_no_other(with_keys, file):
    tries = []

    class Breaking(FakeStage):
        def add_adapter(self, name, files, max_bytes):
            tries.append(name)
            raise WorkerBroken("scripted")

    with with_keys(engine=Breaking, max_tries=3) as server:
        assert failure(server.shop.add_lora, "style", file("x"))[0] == StatusCode.ABORTED
        assert len(tries) == 1
        assert names(server.shop) == [("ink", "")]


def lose_workers_on_poison(server, monkeypatch, may_fail):
    """Have each trial of an adapter named "poison" lose its worker. Return the names tried."""
    router = server.service.server.service.router
    try_lora = router.try_lora
    tried = []

    async def try_or_lose(task):
        tried.append(task.loras[0].lora.name)
        if tried[-1] != "poison":
            return await try_lora(task)
        assert await asyncio.to_thread(may_fail.wait, 60)
        raise GaveUp("scripted")

    monkeypatch.setattr(router, "try_lora", try_or_lose)
    return tried


def test_a_key_whose_uploads_keep_breaking_workers_is_stopped(with_keys, file, monkeypatch):
    path = file("x")
    may_fail = threading.Event()
    with with_keys() as server:
        gateway = server.service.server.service
        tried = lose_workers_on_poison(server, monkeypatch, may_fail)
        server.shop.add_lora("style", path)

        # The first caller leaves before its worker is lost.
        with server.service.client(token="shop") as impatient:
            server.pool.submit(impatient.add_lora, "poison", path)
            until(lambda: "poison" in tried)
        until(lambda: not gateway.lora_limits._uploads["shop"])
        may_fail.set()
        for _ in range(2):
            assert failure(server.shop.add_lora, "poison", path)[0] == StatusCode.ABORTED

        code, message = failure(server.shop.add_lora, "other", path)
        assert code == StatusCode.PERMISSION_DENIED
        assert "3 workers were lost" in message
        assert tried == ["style", "poison", "poison", "poison"]
        assert len(gateway.loras.files.versions) == 1
        assert draw(server.shop)
        server.studio.add_lora("other", path)

        monkeypatch.setattr(trials, "LOSS_WINDOW_SECONDS", 0)
        server.shop.add_lora("other", path)


def test_a_worker_keeps_few_adapters_that_change_nothing_there(with_keys, file, monkeypatch):
    class Unchanged(FakeStage):
        def add_adapter(self, name, files, max_bytes):
            return replace(super().add_adapter(name, files, max_bytes), nbytes=0)

    monkeypatch.setattr(adapters, "MOST_WEIGHTLESS", 2)
    with with_keys(engine=Unchanged) as server:
        for name in "abcd":
            server.shop.add_lora(name, file(name))
        assert len(server.service.engines("encode")[0].adapters) == 2
        assert draw(server.shop, "a") != draw(server.shop, "b")


def test_a_thousand_adapters_make_no_long_answer(with_keys):
    added = [f"style-{number:04}" for number in range(1000)]
    with with_keys() as server:
        gateway = server.service.server.service
        model = gateway.models.named[0].served
        gateway.loras.index.group(model).by_owner[SHARED] = dict.fromkeys(added, Entry("0" * 16))

        info = server.shop.info()
        assert (len(info.loras), info.lora_count) == (50, 1001)
        status = command(server, "shop", "status").stdout
        assert "993 more" in " ".join(status.split())
        assert len(status) < 1000
        for message in (
            failure(draw, server.shop, "stile-0731")[1],
            failure(server.shop.lora, "stile-0731")[1],
        ):
            assert "of 1001 adapters, the nearest are style-0731" in message
            assert len(message) < 150
        assert manager.LARGEST_PAGE < 1001
        assert [name for name, _ in names(server.shop)] == ["ink", *added]


def test_a_folder_is_added_whole_and_a_bad_file_stops_nothing(with_keys, file, tmp_path):
    file("strokes", "many/oil paint (v2).safetensors")
    file("others", "many/oil-paint-v2.safetensors")
    file("bad decode", "many/broken.safetensors")
    file("notes", "many/notes.txt")
    file("dots", "many/trained/adapter_model.safetensors")
    file("{}", "many/trained/adapter_config.json")
    file("earlier", "many/trained/checkpoint-1/adapter_model.safetensors")
    with with_keys() as server:
        result = command(server, "shop", "lora", "add", tmp_path / "many", status=1)
        assert "broken.safetensors is scripted" in result.stderr
        assert "already has the name" in result.stderr
        assert "Added 2 of 4" in result.stderr
        assert list(server.shop.info().loras) == ["ink", "oil-paint-v2", "trained"]

        command(server, "studio", "lora", "add", tmp_path / "many/trained")
        assert list(server.studio.info().loras) == ["ink", "trained"]
        assert server.studio.lora("trained").files[0].config == b"{}"
        refused = command(server, "listed", "lora", "add", tmp_path / "many", status=2)
        assert refused.stderr.count("add_loras") == 1


def test_a_download_can_be_added_again_as_the_same_version(with_keys, file, tmp_path):
    file(json.dumps({"r": 4}), "high/adapter_config.json")
    files = [
        f"{file('h' * 1_500_000, 'high/a.safetensors')}:0.5:high",
        f"{file('low', 'low/a.safetensors')}:low",
    ]

    async def download():
        async with AsyncClient(server.service.address, token="shop") as client:
            return await client.download_lora("style", tmp_path / "async")

    with with_keys() as server:
        added = server.shop.add_lora("style", *files).lora
        printed = command(server, "shop", "lora", "download", "style", "-o", tmp_path / "out")
        assert server.shop.add_lora("style", *printed.stdout.splitlines()).lora == added
        assert [path.stat().st_size for path in on_loop(download())] == [1_500_000, 3]

        (tmp_path / f"state/loras/{added.version}.bin").write_text("x" * 1_500_003)
        code, _ = failure(server.shop.download_lora, "style", tmp_path / "damaged")
        assert code == StatusCode.DATA_LOSS
        assert not list((tmp_path / "damaged").iterdir())
