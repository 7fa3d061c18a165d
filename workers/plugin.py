"""The names that a plug-in may import. docs/plugins.md says how to use them."""

from ..api.errors import InvalidRequest
from ..api.model_info import ImageInput, ModelInfo
from ..loader.architectures.base import Architecture
from ..loader.architectures.language_models import LanguageModel as LanguageModelArchitecture
from ..loader.architectures.tokens import CachePlan, SequencePlan
from ..loader.errors import CheckpointError
from ..loader.shard import COLUMN, GATHER, ROW, Ranks
from ..loader.stored import StoredModel
from ..protos.v1.api_pb2 import GenerateRequest
from .engine.context import RequestContext
from .families.base import Family
from .families.components import USUAL, Component, LanguageModel, Role
from .families.picture import PictureFamily
from .families.recipes import Recipe
from .media.output import Media

__all__ = [
    "COLUMN",
    "GATHER",
    "ROW",
    "USUAL",
    "Architecture",
    "CachePlan",
    "CheckpointError",
    "Component",
    "Family",
    "GenerateRequest",
    "ImageInput",
    "InvalidRequest",
    "LanguageModel",
    "LanguageModelArchitecture",
    "Media",
    "ModelInfo",
    "PictureFamily",
    "Ranks",
    "Recipe",
    "RequestContext",
    "Role",
    "SequencePlan",
    "StoredModel",
]
