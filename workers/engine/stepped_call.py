"""A classic pipeline's call, taken one denoising step at a time.

The call runs in a greenlet, which is suspended whenever the pipeline advances its progress bar.
"""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from diffusers import DiffusionPipeline
from greenlet import greenlet
from tqdm import tqdm


class SteppedCall:
    """Suspends a call whenever the pipeline advances its progress bar.

    The call runs in a greenlet, and so on the caller's own thread. It therefore keeps torch's
    device, stream and modes, and the plans that cuDNN and the compiler cache for each thread.

    The bar tells how many steps there are. A pipeline may open several, as for the chunks of a
    video, so the total grows. The last step of a bar runs on to the next bar, or to the end.
    """

    def __init__(self, pipeline: Any, arguments: Mapping[str, object], usual_steps: int) -> None:
        """`usual_steps` is assumed for a bar that has no length."""
        self.steps_done = 0
        self.total_steps = 0
        self.output: Any = None
        self._usual_steps = usual_steps
        inner = [part for part in vars(pipeline).values() if isinstance(part, DiffusionPipeline)]
        for owner in (pipeline, *inner):
            owner.progress_bar = self._open_bar
        self._greenlet = greenlet(lambda: pipeline(**arguments))
        self._greenlet.gr_context = contextvars.copy_context()

    @torch.no_grad()
    def advance(self) -> None:
        """Run to the start of the next step, or to the end, which sets `output`."""
        result = self._greenlet.switch()
        if self._greenlet.dead:
            self.output = result
            self.total_steps = self.steps_done

    @torch.no_grad()
    def close(self) -> None:
        """Unwind a call that has not ended, which frees its tensors."""
        self.output = None
        self._greenlet.throw()

    def _open_bar(self, iterable: Iterable[object] | None = None, total: int | None = None) -> tqdm:
        if total is None and isinstance(iterable, Sized):
            total = len(iterable)
        is_between_steps = self.steps_done == self.total_steps
        self.total_steps = self.steps_done + (total or self._usual_steps)
        if is_between_steps:
            self._suspend()
        return _Bar(iterable, self._on_step)

    def _on_step(self) -> None:
        if self.steps_done == self.total_steps:
            return  # the bar has more steps than it announced, and they count as its last
        self.steps_done += 1
        if self.steps_done < self.total_steps:
            self._suspend()

    def _suspend(self) -> None:
        self._greenlet.parent.switch()


class _Bar(tqdm):
    """A progress bar that shows nothing, and reports each step."""

    def __init__(self, iterable: Iterable[object] | None, on_step: Callable[[], None]) -> None:
        super().__init__(iterable, disable=True)
        self._on_step = on_step

    def __iter__(self) -> Iterator[object]:
        for item in self.iterable:
            yield item
            self._on_step()

    def update(self, n: float | None = 1) -> None:
        self._on_step()
