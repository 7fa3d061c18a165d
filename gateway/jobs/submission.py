"""What a caller says about a job, beside its request."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...api.errors import InvalidRequest
from ...api.logs import one_line
from ...protos.v1.api_pb2 import Job

LONGEST_IDEMPOTENCY_KEY = 255
# These three are OpenAI's limits.
MOST_METADATA_ENTRIES = 16
LONGEST_METADATA_NAME = 64
LONGEST_METADATA_VALUE = 512


@dataclass(frozen=True)
class Submission:
    """The parts of a submission that have no effect on the job's outputs."""

    idempotency_key: str = ""
    callback_url: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def check_sizes(self) -> None:
        _check_length("idempotency_key", self.idempotency_key, LONGEST_IDEMPOTENCY_KEY)
        if len(self.metadata) > MOST_METADATA_ENTRIES:
            raise InvalidRequest(
                f"metadata has {len(self.metadata)} entries; the limit is {MOST_METADATA_ENTRIES}"
            )
        for name, value in self.metadata.items():
            _check_length("a name in metadata", name, LONGEST_METADATA_NAME)
            _check_length(f"metadata '{one_line(name, 80)}'", value, LONGEST_METADATA_VALUE)

    def agrees_with(self, job: Job) -> bool:
        return job.callback_url == self.callback_url and dict(job.metadata) == dict(self.metadata)


def _check_length(subject: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InvalidRequest(f"{subject} has {len(text)} characters; the limit is {limit}")
