"""Servers for tests: a real gateway in this process, or a real deployment on the shared Ray."""

import asyncio
import dataclasses
import datetime
import functools
import ipaddress
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from quadtone.api.catalog import Catalog, ServedModel
from quadtone.api.config import load_config
from quadtone.api.model_options import ModelOptions
from quadtone.client import Client, RequestError
from quadtone.gateway.credentials import Credentials
from quadtone.gateway.server import GatewayServer
from quadtone.gateway.topology import Replica, Topology
from quadtone.protos.v1.api_pb2 import Worker
from quadtone.workers.rpc.residency import Residency
from quadtone.workers.rpc.runner import Runner
from quadtone.workers.rpc.server import StageServer
from support import fake_stage

SECRET = "between-stages"


def until(condition, seconds=60):
    """Wait for something that is bound to happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def make_certificate(folder):
    """As the settings that name it and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "quadtone")])
    hosts = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("quadtone.test")]
    )
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert").write_bytes(
        builder.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return {"tls_cert": folder / "cert", "tls_key": folder / "key"}


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def on_loop(coroutine):
    """gRPC's asyncio support wants one event loop for a process."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(300)


def fake_model(name, id=None, info=fake_stage.INFO, source="fake", pool="denoise", **fields):
    """An entry of `models:`. All share one encoder and one decoder. `source` may script a fault."""
    id = id or name
    parts = {"encode": "encoder", "denoise": f"{id}/denoiser", "decode": "decoder"}
    pools = {"encode": "encode", "denoise": pool, "decode": "decode"}
    parts = {stage: parts[stage] for stage in info.stages}
    pools = {stage: pools[stage] for stage in info.stages}
    return ServedModel(name, id, info, ModelOptions(model=source), parts, pools, **fields)


class LocalService:
    """The real gateway and stage ports in this process, without Ray or torch.

    `delay` is the seconds that each fake stage takes for a step. With `one_thread`, all stages
    take turns on one thread, as they do under `--in-process`. `models` come from `fake_model`,
    and `budget` is each replica's host memory for them. Other keywords are config.
    """

    def __init__(
        self,
        delay=0.0,
        info=fake_stage.INFO,
        engine=None,
        start=True,
        one_thread=False,
        models=(),
        budget=1 << 40,
        **settings,
    ):
        self.config, self.info, self._start = load_config(**{"port": 0} | settings), info, start
        self._engine = engine or (lambda stage: fake_stage.FakeStage(stage, delay))
        self._shared_thread = ThreadPoolExecutor(1) if one_thread else None
        self.replicas = {}  # address: (replica, engine, server)
        self.models, self._budget = models, budget
        self.catalog = Catalog(
            tuple(models) or (ServedModel.alone(info, self.config.model_options()),)
        )
        self.loads = []  # with `models`: the stage, the model's id and the engine of each load
        self.on_load = lambda stage, spec: None  # a test may wait or fail in it

    def __enter__(self):
        async def start():
            self.server = GatewayServer(
                self.config, self.catalog, Credentials.read(self.config), SECRET, logging.INFO
            )
            return await self.server.start(self.config.port)

        self.address = f"127.0.0.1:{on_loop(start())}"
        if self._start:
            for name, stage in self.config.stages.items():
                if not any(name in model.pools for model in self.catalog.models):
                    continue
                for _ in range(stage.replicas):
                    self.add(name)
            until(lambda: self.publish() == len(self.replicas), 300)
        return self

    def __exit__(self, *_):
        on_loop(self.server.drain(0))
        for replica in list(self.replicas):
            self.remove(replica)

    def add(self, stage, pool=None):
        """With `models`, the replica starts empty, and makes an engine for each load."""
        engine = None
        worker = Worker(device="cpu")
        if self.models:
            residency = Residency(functools.partial(self._load, stage), self._budget)
        else:
            engine = self._engine(stage)
            worker = engine.describe()
            residency = Residency(lambda spec, on_load: engine)
            residency.start_with(self.catalog.models[0].spec(stage))
        thread = self._shared_thread or ThreadPoolExecutor(1)
        server = StageServer(Runner(stage, residency, None), SECRET, thread)
        worker.stage, worker.replica = stage, len(self.engines(stage))
        replica = Replica(stage, on_loop(server.start("127.0.0.1")), (worker,), pool=pool or stage)
        self.replicas[replica.address] = replica, engine, server
        self.publish()
        return replica.address

    def _load(self, stage, spec, on_load):
        on_load(0.0)
        self.on_load(stage, spec)
        engine = self._engine(stage)
        self.loads.append((stage, spec.model_id, engine))
        return engine

    def configure(self, *models):
        on_loop(self.server.configure(models))

    def wait_for_drain(self):
        """Wait until a drain has stopped the first gRPC server.

        gRPC may leave a call that arrives at that very moment unanswered until the drain ends.
        """
        until(lambda: self.server.service.draining)
        on_loop(asyncio.sleep(0.001))  # the stop is already on the loop, and so runs before this

    def remove(self, address):
        on_loop(self.replicas.pop(address)[2].stop())
        self.publish()

    def publish(self, **failures):
        """Do the controller's part, and return the number of replicas that are warm."""
        replicas = tuple(replica for replica, _, _ in self.replicas.values())
        return len(
            on_loop(self.server.update(Topology(replicas, complete=True, failures=failures))).warm
        )

    def addresses(self, stage):
        return [
            address for address, (replica, _, _) in self.replicas.items() if replica.stage == stage
        ]

    def engines(self, stage):
        return [self.replicas[address][1] for address in self.addresses(stage)]

    def held(self):
        return sum(len(server.held) for _, _, server in self.replicas.values())

    def client(self, **options):
        return Client(self.address, **options)


class Gated(fake_stage.FakeStage):
    """Waits in its stage, once a prompt says "wait STAGE", until the test opens the gate."""

    def __init__(self, name):
        super().__init__(name)
        self.gate, self.waiting = threading.Event(), threading.Event()

    def begin(self, request, inputs, *hooks):
        if request.prompt == f"wait {self.name}":
            self.waiting.set()
            assert self.gate.wait(120)
        return super().begin(request, inputs, *hooks)


@contextmanager
def serving(*args, **settings):
    with (
        LocalService(*args, **settings) as service,
        service.client() as client,
        ThreadPoolExecutor(16) as pool,
    ):
        try:
            yield service, client, pool
        finally:
            for engine in [each[1] for each in service.replicas.values()] + [
                each[2] for each in service.loads
            ]:
                if isinstance(engine, Gated):
                    engine.gate.set()


def accepted(client):
    """The number of outputs that wait or run."""
    info = client.info()
    return info.queued + info.running


def failure(call, *args, **options):
    with pytest.raises(RequestError) as caught:
        call(*args, **options)
    return caught.value.code(), str(caught.value)


@contextmanager
def deploy(fake_delay=None, **settings):
    """Start a deployment on the `cluster` fixture's Ray. With `fake_delay` its stages are fake."""
    import ray

    from quadtone.cluster.deployment import Deployment
    from quadtone.cluster.worker import load_engine

    # Patient, because test machines are busy.
    config = load_config(**{"port": 0, "device": "cpu", "heartbeat_timeout": 60} | settings)
    if fake_delay is None:
        from quadtone.cluster.checks import check_models

        models = check_models(config)
        load = load_engine
    else:
        ray.cloudpickle.register_pickle_by_value(fake_stage)
        model = ServedModel.alone(fake_stage.INFO, config.model_options())
        models = [dataclasses.replace(model, min_replicas=config.entries()[""].replicas)]
        load = functools.partial(fake_stage.load_fake, fake_delay)
    with Deployment(config, models, load, Credentials.read(config)) as deployment:
        deployment.wait_ready()
        yield deployment


@contextmanager
def in_process(**settings):
    """Serve real models as `--in-process` does, and yield the gateway's address."""
    from quadtone.cli import in_process as command

    config = load_config(**{"port": 0, "device": "cpu", "warm_up": False} | settings)
    with command.serve_in_process(config, Credentials.read(config), {}) as address:
        yield address
