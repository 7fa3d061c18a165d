"""Describes the model that made a row, so that a later run can tell whether it has changed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...protos.v1.api_pb2 import InfoResponse

if TYPE_CHECKING:
    from ...api.model_options import ModelOptions

ModelIdentity = Mapping[str, Any]

# The settings of a worker that shape a result. Others, such as offloading, only change its cost.
RESULT_SETTINGS = (
    "dtype",
    "activations",
    "component",
    "lora",
    "attention",
    "compile",
    "tile_above",
)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def served_model(info: InfoResponse) -> ModelIdentity:
    """Describe a server's model: its name, and each stage's components and settings.

    It is plain data, not a digest, so that a later release can migrate it. It leaves out the
    request defaults, which an upgrade may change, and the numbers of replicas and ranks.

    Workers that switch between models describe only what they run now. For such a model, the server
    states a version.
    """
    for status in info.models:
        if status.name == info.model and status.version:
            return {"name": info.model, "version": status.version}
    stages = {}
    for worker in info.workers:
        if worker.rank == 0:
            settings = {
                name: worker.settings[name] for name in RESULT_SETTINGS if name in worker.settings
            }
            components = {
                name: summary
                for name, summary in sorted(worker.components.items())
                if not name.startswith("prompt_enhancer")  # an upgrade may add one
            }
            stages[worker.stage] = {"components": components, "settings": settings}
    return {"name": info.model, "served": stages}


def own_model(options: "ModelOptions") -> ModelIdentity:
    """Describe a model that the batch loads: its name, and a digest of its options."""
    name = options.model
    if Path(name).is_absolute():
        name = Path(name).resolve().name
    return {"name": name, "options": digest(options.chosen())}


def with_signing(model: ModelIdentity, signs_outputs: bool) -> ModelIdentity:
    """Note that a model's outputs are signed, so that a row that was not is made again."""
    if signs_outputs:
        return {**model, "signed": True}
    return model


def same_model(first: ModelIdentity, second: ModelIdentity) -> bool:
    """Compare the facts that both have. A served model and a loaded one share only the name."""
    return all(first[fact] == second[fact] for fact in first.keys() & second.keys())
