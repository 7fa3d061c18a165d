"""A job that has not ended, and those who watch it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from ...protos.v1.api_pb2 import Job, Output, Preview, Progress
from .. import generation
from ..keys import Caller
from ..models import ModelState

BACKLOG = 64  # updates kept for a watcher that reads slowly. It misses the older ones
BEFORE_RUNNING = ("queued", "encode", "storage")  # a job stays "queued" in these stages


@dataclass
class LiveJob:
    """A job's stored record, and its progress.

    Progress is kept only in memory, so after a restart a job that was running shows as queued.
    """

    job: Job  # always as the store has it
    caller: Caller
    model: ModelState | None  # None if the server has been restarted without it
    task: asyncio.Task[None] = field(init=False)
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    state: str = "queued"
    is_resumed: bool = False  # from an earlier server
    _was_stored: asyncio.Event = field(default_factory=asyncio.Event)
    _progress: dict[int, Progress] = field(default_factory=dict)  # of each output under way
    _preview: Preview | None = None
    # For each watcher: the event that wakes it, and the updates that it has not read.
    _watchers: dict[asyncio.Event, deque[Progress | Preview]] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.job.HasField("ended_at")

    @property
    def has_all_outputs(self) -> bool:
        return len(self.job.outputs) == self.job.request.count

    @property
    def progress(self) -> Progress:
        """That of the first output that is not finished."""
        index = len(self.job.outputs)
        if self.has_all_outputs:
            return Progress(stage="upload", index=index - 1, request_id=self.job.id)
        return self._progress.get(index) or Progress(stage="queued", index=index)

    def __post_init__(self) -> None:
        if self.has_all_outputs:
            self.state = "running"

    def status(self) -> Job:
        status = Job()
        status.CopyFrom(self.job)
        if not self.ended:
            status.MergeFrom(Job(state=self.state, progress=self.progress))
        return status

    def publish(self, update: Progress | Preview) -> None:
        if isinstance(update, Preview):
            self._preview = update
        else:
            self._progress[update.index] = update
            if update.stage not in BEFORE_RUNNING:
                self.state = "running"
        for wake_up, backlog in self._watchers.items():
            backlog.append(update)
            wake_up.set()

    def on_stored(self, job: Job) -> None:
        self.job = job
        self._progress.pop(len(job.outputs) - 1, None)
        self._was_stored.set()
        for wake_up in self._watchers:
            wake_up.set()

    async def wait_for_output(self, index: int) -> Output | None:
        """Return an output once it is stored, or None if the job ends. One task may wait."""
        while not self.ended:
            if index < len(self.job.outputs):
                return self.job.outputs[index]
            self._was_stored.clear()
            await self._was_stored.wait()
        return None

    async def updates(self, outputs_seen: int) -> AsyncGenerator[Progress | Preview | Output, None]:
        """Yield the latest preview, and then every update and output until the job has ended."""
        wake_up = asyncio.Event()
        backlog: deque[Progress | Preview] = deque(maxlen=BACKLOG)
        if self._preview is not None:
            backlog.append(self._preview)
        self._watchers[wake_up] = backlog
        try:
            while True:
                # An output comes after its own updates, and before those of later outputs.
                is_output_due = outputs_seen < len(self.job.outputs)
                if backlog and not (is_output_due and backlog[0].index > outputs_seen):
                    yield backlog.popleft()
                    continue
                if is_output_due:
                    yield self.job.outputs[outputs_seen]
                    outputs_seen += 1
                    continue
                if self.ended:
                    return
                wake_up.clear()
                try:
                    async with asyncio.timeout(generation.HEARTBEAT):
                        await wake_up.wait()
                except TimeoutError:
                    backlog.append(self.progress)
        finally:
            del self._watchers[wake_up]
