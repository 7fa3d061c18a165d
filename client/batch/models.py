"""The models that a batch's rows ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from grpc import StatusCode

from ...api.object_path import AnyPath
from ...protos.v1.api_pb2 import InfoResponse
from ..client import Client
from ..exchange import RequestError
from .identity import ModelIdentity, served_model, with_signing
from .rows import BadLine, Problems, Row


@dataclass(frozen=True)
class RowModel:
    """All about a row's model that decides whether the row must be done again."""

    identity: ModelIdentity
    lora_versions: Mapping[str, str] = field(default_factory=dict)  # of its added LoRAs, by name


# By the text of a row's `model` cell. The rows that have none are under "".
RowModels = Mapping[str, RowModel]


def models_on_server(client: Client, rows: Sequence[Row], default: str, path: AnyPath) -> RowModels:
    """Describe each model that the rows need. `default` is for the rows that name none."""
    models = {}
    for name, info in ask_about_models(client, rows, default, path).items():
        loras = client.loras(model=name or default)
        versions = {lora.name: lora.version for lora in loras if lora.version}
        models[name] = RowModel(with_signing(served_model(info), info.signs_outputs), versions)
    return models


def ask_about_models(
    client: Client, rows: Sequence[Row], default: str, path: AnyPath
) -> dict[str, InfoResponse]:
    """Return the server's Info for each `model` cell, or name the lines whose model it lacks."""
    first_lines: dict[str, int] = {}
    for row in rows:
        first_lines.setdefault(row.model, row.line)
    answers = {}
    problems = Problems(path)
    for name, line in first_lines.items():
        try:
            info = client.info(model=name or default)
        except RequestError as error:
            if not name or error.code() != StatusCode.NOT_FOUND:
                raise
            problems.add(BadLine(line, str(error)))
            continue
        # Every answer lists all models, which would add up on a server with hundreds.
        own_status = [status for status in info.models if status.name == info.model]
        answers[name] = InfoResponse(model=info.model, workers=info.workers, models=own_status)
        answers[name].signs_outputs = info.signs_outputs
    problems.raise_any()
    return answers


def refuse_model_column(rows: Sequence[Row], path: AnyPath) -> None:
    """For a command that loads one model itself."""
    for row in rows:
        if row.model:
            raise ValueError(
                f"{path}: line {row.line}: a model column chooses among named models, "
                "so only a batch with --server, or a --config with `models`, can have one. "
                "Name it #model to keep it as your own"
            )
