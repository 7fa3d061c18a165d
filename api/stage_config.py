"""The settings of each stage, and the top-level keys that are short for them."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from .mesh import Mesh
from .model_options import Flag, ModelOptions
from .options import STAGES

MOST_REPLICAS = 4096

Count = Annotated[int, Field(ge=1, le=MOST_REPLICAS)]


class Shorthand(NamedTuple):
    """A top-level key, and a flag, that is short for one stage's setting."""

    stage: str
    setting: str
    flag: Flag


SHORTHANDS = {
    "tp": Shorthand("denoise", "tp", Flag("Tensor-parallel degree of the denoiser.", "N")),
    "sp": Shorthand("denoise", "sp", Flag("Sequence-parallel degree of the denoiser.", "N")),
    "cfg_parallel": Shorthand(
        "denoise", "cfg_parallel", Flag("Run the two branches of guidance on separate ranks.")
    ),
    "encoder_tp": Shorthand(
        "encode", "tp", Flag("Tensor-parallel degree of the text encoders.", "N")
    ),
    "decoder_tp": Shorthand("decode", "tp", Flag("Ranks that share the tiles of a decode.", "N")),
    "replicas": Shorthand(
        "denoise", "replicas", Flag("Denoiser replicas. With 0, workers start on demand.", "N")
    ),
}


class StageConfig(BaseModel):
    """How many replicas a stage has, and what each one takes."""

    model_config = ModelOptions.model_config

    replicas: Annotated[
        int, Field(ge=0, le=MOST_REPLICAS, description="The number of replicas.")
    ] = 1
    tp: Annotated[Count, Field(description="Tensor-parallel degree.")] = 1
    sp: Annotated[Count, Field(description="Sequence-parallel degree, for denoise only.")] = 1
    cfg_parallel: Annotated[
        bool, Field(description="Split guidance over two ranks, for denoise only.")
    ] = False
    gpu_share: Annotated[
        Annotated[float, Field(ge=0.01, le=1)] | None,
        Field(description="The part of a GPU that each rank books. It does not cap memory."),
    ] = None
    cpus: Annotated[Count | None, Field(description="Each rank's reserved cores and threads.")] = (
        None
    )
    node_group: Annotated[
        str | None, Field(description="Run only on nodes with this ray.io/node-group label.")
    ] = None

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.tp, self.sp, 2 if self.cfg_parallel else 1)

    @property
    def given_replicas(self) -> int | None:
        """The number of replicas, or None if the user has not set it."""
        if "replicas" in self.model_fields_set:
            return self.replicas
        return None


class Stages(BaseModel):
    model_config = ModelOptions.model_config

    encode: StageConfig = StageConfig()
    denoise: StageConfig = StageConfig()
    decode: StageConfig = StageConfig()

    def items(self) -> list[tuple[str, StageConfig]]:
        return [(name, getattr(self, name)) for name in STAGES]
