"""A stage with no model. Its result follows from the request and the stages before it."""

import copy
import hashlib
import json
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from quadtone.api.errors import SnapshotRejected
from quadtone.api.model_info import ModelInfo
from quadtone.protos.v1.api_pb2 import GenerateRequest, Worker
from quadtone.workers.engine.interface import AdapterReport, StepResult
from quadtone.workers.errors import OutOfMemory
from quadtone.workers.media.output import Media

INFO = ModelInfo(
    name="fake",
    family="fake",
    defaults={"steps": 4, "width": 32, "height": 32, "guidance": 3.5},
    optional=frozenset({"negative_prompt", "flow_shift", "first_frame", "max_sequence_length"}),
    size_step=16,
    max_sequence_length=512,
    loras=("ink",),
    warm_up={"steps": 1},
)
ONE_STAGE_INFO = replace(INFO, stages=("denoise",), pausable=False)
VIDEO_INFO = replace(
    INFO,
    defaults=INFO.defaults | {"frames": 9},
    formats=("mp4", "safetensors", "png"),
    frames=range(1, 82, 4),
    frame_rate=8,
)


@dataclass
class FakeState:
    request: GenerateRequest
    inputs: bytes
    total_steps: int
    history: list[int] = field(default_factory=list)  # the steps done, on whichever replica
    revised_prompt: str | None = None

    @property
    def steps_done(self):
        return len(self.history)


class FakeStage:
    """A prompt scripts a fault, such as "fail decode", or "oom denoise 1" for rank 1 alone.

    The other faults are panic, nan, die and hang. A model's source (`options.model`) scripts a
    fault of its load in the same way, and may also be "bad denoise". Results depend on its id.
    """

    size = 1000  # bytes

    def __init__(self, name, delay=0.0, rank=0):
        self.name = name
        self.makes_the_file = name == "decode"
        self.delay = delay
        self.rank = rank
        self.prompts = []  # of the requests that began here
        self.resumed = []  # the prompt and the steps done of each request that resumed here
        self.steps_done = 0
        self.open_states = 0
        self.adapters = {}
        self.loads = 0
        self.model_id = "only"
        self.models_used = []  # the id of each model that it was switched to
        self.place = "device"  # or "host" while it is parked, or "closed"

    def begin(self, request, inputs, on_block):
        assert self.place == "device"
        self.prompts.append(request.prompt)
        self.open_states += 1
        return FakeState(request, inputs, request.steps if self.name == "denoise" else 0)

    def step(self, state, on_block):
        step = state.steps_done + 1
        time.sleep(self.delay)
        on_block()
        fault = self._scripted_fault(state.request)
        if step == min(2, state.total_steps):
            self._misbehave(fault)
        self.steps_done += 1
        state.history.append(step)
        has_preview = step <= state.request.previews and step < state.total_steps
        finite = not (fault == "nan" and step == 2)
        return StepResult(finite, prediction=bytes(step) if has_preview else b"")

    def finish(self, state, on_block):
        request = state.request
        if self.name != "denoise":
            time.sleep(self.delay)
            on_block()
            self._misbehave(self._scripted_fault(request))
        assert state.history == list(range(1, state.total_steps + 1))

        drawn = copy.copy(request)
        for name in ("previews", "format", "model", "embed_prompt"):
            drawn.ClearField(name)
        drawn.use_lora[:] = [
            self.adapters.get(item.partition(":")[0], item) for item in drawn.use_lora
        ]
        digest = hashlib.sha256(self.name.encode() + state.inputs + drawn.SerializeToString())
        digest.update(self.model_id.encode())
        if not self.makes_the_file:
            return digest.digest()
        shape = (request.frames or 1, request.height, request.width, 3)
        noise = np.random.default_rng(list(digest.digest())).integers(256, size=shape)
        frame_rate = VIDEO_INFO.frame_rate if request.frames else None
        return Media(noise.astype(np.uint8), frame_rate).encode(request, {"model": "fake"})

    def release(self, state):
        self.open_states -= 1

    def capture(self, state):
        content = [self._fingerprint(state.request), state.inputs.hex(), list(state.history)]
        return lambda: json.dumps(content).encode()

    def resume(self, request, snapshot):
        try:
            fingerprint, inputs, history = json.loads(snapshot)
        except ValueError:
            raise SnapshotRejected("it is damaged") from None
        if fingerprint != self._fingerprint(request):
            raise SnapshotRejected("it is another request's")
        self.resumed.append((request.prompt, len(history)))
        self.open_states += 1
        return FakeState(request, bytes.fromhex(inputs), request.steps, history)

    def _fingerprint(self, request):
        content = self.model_id.encode() + request.SerializeToString(deterministic=True)
        return hashlib.sha256(content).hexdigest()

    def _scripted_fault(self, request):
        return self._fault_in(request.prompt)

    def _fault_in(self, script):
        if script.endswith((f" {self.name}", f" {self.name} {self.rank}")):
            return script.partition(" ")[0]
        return None

    def add_adapter(self, name, files, max_bytes):
        """A file's text scripts it too: "bad decode", "bad denoise 1", or "nothing"."""
        texts = [Path(file.source).read_text() for file in files]
        if {f"bad {self.name}", f"bad {self.name} {self.rank}"} & set(texts):
            raise ValueError(f"{files[0].source} is scripted")
        self.adapters[name], self.loads = " ".join(texts), self.loads + 1
        return AdapterReport(sum(map(len, texts)), [int(text != "nothing") for text in texts])

    def remove_adapter(self, name):
        del self.adapters[name]

    def use_model(self, spec):
        assert self.place != "closed"
        fault = self._fault_in(spec.options.model)
        if fault == "bad":
            raise ValueError("its files are scripted to be bad")
        self._misbehave(fault)
        self.model_id = spec.model_id
        self.models_used.append(spec.model_id)
        self.place = "device"

    def runs_from_host(self):
        return True

    def host_bytes(self):
        return self.size

    def copy_to_host(self):
        pass

    def park(self):
        self.place = "host"

    def close(self):
        self.place = "closed"

    def describe(self):
        return Worker(
            device="cpu", weight_bytes=1000, backends={"fake": 1}, components={"model": "1 fake"}
        )

    def device_memory(self):
        return None

    def _misbehave(self, fault):
        if fault == "fail":
            raise KeyError("scripted")
        if fault == "panic":
            raise SystemExit("scripted")
        if fault == "oom":
            raise OutOfMemory("tried to allocate 2 TiB")
        if fault == "die":
            os._exit(1)
        if fault == "hang":
            time.sleep(3600)


def load_fake(delay, worker, group, spec, on_load):
    return FakeStage(worker.stage, delay, worker.rank)


ENHANCING_INFO = replace(INFO, defaults={**INFO.defaults, "enhance": True})


class EnhancingStage(FakeStage):
    """Notes the prompts that ask to be enhanced. As the last stage, it reports a revised one."""

    def __init__(self, name):
        super().__init__(name)
        self.enhanced = []

    def finish(self, state, on_block):
        request = state.request
        if request.enhance:
            self.enhanced.append(request.prompt)
            if self.name == "decode":
                state.revised_prompt = f"{request.prompt}, revised for {request.seed}"
        return super().finish(state, on_block)
