"""The unit that the gateway schedules: one output of a request."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...protos.internal.stage_pb2 import KeyShare
from ...protos.v1.api_pb2 import GenerateRequest, Preview, Progress
from ..loras.files import StoredLora
from ..models import ModelState
from ..topology import Replica
from .snapshots import SnapshotFile


@dataclass(eq=False)
class OutputTask:
    """One picture or video on its way through the stages."""

    name: str  # "REQUEST_ID.INDEX"
    model: ModelState
    request: GenerateRequest  # with its defaults filled in, and without its pictures
    report: Callable[[Progress | Preview], None] = lambda event: None
    # The caller's message, for its pictures. All the outputs of a request share it.
    upload: GenerateRequest = field(default_factory=GenerateRequest)
    loras: Sequence[StoredLora] = ()  # the added adapters that the request names
    snapshot: SnapshotFile | None = None  # without one, the task is never paused

    # Its place in the queues.
    priority: str = "normal"
    key: str = ""  # the name of the caller's API key
    share: float = 0.0  # that key's part of the replicas' caches
    arrival: float = field(default_factory=time.time)
    index: int = 0  # among its request's outputs. Those of a job share one time of arrival
    is_job: bool = False
    starts_job: bool = False  # it is the first output that this run of the job makes
    has_preempted: bool = False  # another task paused for it, so it goes first from here on
    times_overtaken: int = 0  # in its present queue, by later tasks of its priority
    waiting_since: float = 0.0  # for its present stage
    reported_position: int = 0

    # Limits on where it runs.
    pinned_to: Replica | None = None  # it runs that replica's stage on that replica, and ends there
    keeps_the_model: bool = False  # it needs the replica, but neither a model nor the GPUs
    parent: "OutputTask | None" = None  # the task that this one draws a preview of
    needs_whole_card: set[str] = field(default_factory=set)  # stages that ran out of memory

    # Limits on the trial of an adapter that a key adds for itself.
    max_tries: int | None = None  # in place of the config's
    largest_adapter: int = 0  # the bytes that it may take on a worker. 0 means any

    # Its progress.
    has_started: bool = False  # whether it has had a denoiser. Until then it counts as queued
    steps_done: int = 0
    total_steps: int = 0  # zero until the denoiser has reported a step
    cached_steps: int = 0
    revised_prompt: str | None = None
    is_paused: bool = False
    workers_lost: int = 0
    runs: Counter[str] = field(default_factory=Counter)  # by stage. A retry or a pause adds one
    previews: list[asyncio.Task[None]] = field(default_factory=list)
    previewed_step: int = 0
    timings: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    replica_numbers: dict[str, int] = field(default_factory=dict)  # the last one, by stage

    def report_queued(self, position: int) -> None:
        """Tell the caller its place among those that wait for a denoiser, if that has changed."""
        if position != self.reported_position:
            self.reported_position = position
            self.report(Progress(stage="queued", queue_position=position))

    def part(self, stage: str) -> str:
        return self.model.served.parts[stage]

    def is_pinned_in(self, stage: str) -> bool:
        return self.pinned_to is not None and self.pinned_to.stage == stage

    @property
    def key_share(self) -> KeyShare:
        return KeyShare(name=self.key, share=self.share)

    @property
    def request_id(self) -> str:
        return self.name.partition(".")[0]

    @property
    def can_pause(self) -> bool:
        return self.snapshot is not None and self.snapshot.is_dependable

    @property
    def remaining_work(self) -> int:
        """The pixels that are still to be denoised, summed over steps and frames."""
        request = self.request
        steps_left = (self.total_steps or request.steps) - self.steps_done
        return steps_left * request.width * request.height * max(request.frames, 1)
