"""What spans say about a request, and about a stage's run."""

from collections.abc import Sequence

from ...api.seeds import seed_from_field
from ...protos.v1.api_pb2 import GenerateRequest
from ..scheduling.lease import Lease
from .spans import Attributes, AttributeValue

LONGEST_PROMPT = 4000  # characters. A collector refuses a whole batch of spans that is too large


def request_attributes(
    request: GenerateRequest, loras: Sequence[str], with_prompt: bool
) -> Attributes:
    """The settings of a request that has passed its checks."""
    attributes: dict[str, AttributeValue] = {
        "quadtone.count": request.count,
        "quadtone.size": f"{request.width}x{request.height}",
        "quadtone.steps": request.steps,
        "quadtone.seed": str(seed_from_field(request.seed)),  # OTLP's integers end at 2⁶³
    }
    if request.frames:
        attributes["quadtone.frames"] = request.frames
    if loras:
        attributes["quadtone.loras"] = loras
    if with_prompt:
        attributes["quadtone.prompt"] = request.prompt[:LONGEST_PROMPT]
    return attributes


def run_attributes(lease: Lease) -> Attributes:
    """Where a stage runs, and how often it has run for this output."""
    task = lease.task
    attributes: dict[str, AttributeValue] = {
        "quadtone.model": task.model.name,
        "quadtone.replica": lease.handle.replica.number,
        "quadtone.run": task.runs[lease.stage],
    }
    if task.parent is not None:
        attributes["quadtone.preview"] = True
    return attributes
