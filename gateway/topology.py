"""What the controller knows of the workers, as plain data for the gateway."""

from dataclasses import dataclass, field

from ..protos.v1.api_pb2 import Worker


@dataclass(frozen=True)
class Replica:
    stage: str
    address: str
    workers: tuple[Worker, ...] = ()


@dataclass(frozen=True)
class StartFailure:
    message: str
    bad_input: bool = False


@dataclass(frozen=True)
class Topology:
    replicas: tuple[Replica, ...] = ()  # those that are loaded
    complete: bool = False  # whether that is all of them
    notices: tuple[str, ...] = ()
    failures: dict[str, StartFailure] = field(default_factory=dict)  # by stage: why a replica does not start
    restarts: dict[str, int] = field(default_factory=dict)
    last_faults: dict[str, str] = field(default_factory=dict)  # by stage


@dataclass(frozen=True)
class Readiness:
    """What the gateway knows in return."""

    serving: bool = False
    warm: int = 0  # replicas
    failure: str | None = None  # of a warm-up
