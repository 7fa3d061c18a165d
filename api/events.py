"""What a request yields while it runs."""

from dataclasses import dataclass, field

from ..protos.v1.api_pb2 import Output, Preview, Progress


@dataclass(frozen=True)
class Finished:
    """One output, whole."""

    output: Output
    data: bytes = field(repr=False)


Event = Progress | Preview | Finished
