"""Digests of a model's weights by their content, so that a stored job runs on no others.

Jobs keep these across upgrades, so they follow only from the files and from the user's options, and
never from what a library makes of them. Changing how they are made would fail every waiting job.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ..api.lora import LoraOption
from ..api.weights import FIXED_LORAS, SECOND_PASS_LORA, named_lora
from ..loader.errors import CheckpointError
from ..loader.files.checkpoint import read_json
from ..loader.files.choice import WEIGHTS, is_index
from ..loader.files.contents import FileContent
from ..loader.files.hub import Source
from ..loader.files.wrapped import unwrap
from .families.components import Role
from .lora import experts_named
from .model import Model
from .pipeline_index import SETTINGS_FILE


def weight_digests(model: Model) -> dict[str, str]:
    """A digest for each component and adapter of a pinned model, as api/weights.py names them."""
    contents: dict[str, list[object]] = {FIXED_LORAS: []}
    for name, component in model.components.items():
        if component.has_weights:
            contents[name] = _component(model, name)
        else:
            contents[name] = _files(model.sources[name])
    for option in model.options.adapters:
        name = FIXED_LORAS
        if option.name:
            name = named_lora(option.name)
        contents.setdefault(name, []).append(_adapter(model, option))
    second_pass_lora = model.family.second_pass_lora()
    if second_pass_lora is not None:
        contents[SECOND_PASS_LORA] = _adapter(model, second_pass_lora)
    return {name: _digest(content) for name, content in contents.items()}


def lineage_of(model: Model) -> tuple[str, ...]:
    """Digests that say which model this is, whatever its quantization, VAE and encoders are.

    One is of the denoisers' weights as they are loaded. The other is of the pipeline's own
    denoisers, so it stays the same when `--component` swaps in a quantized file.
    """
    denoisers = model.family.named(Role.DENOISER)
    loaded = [_weight_files(model.sources[name]) for name in denoisers]
    own = [_own_denoiser(model, name) for name in denoisers]
    return tuple(dict.fromkeys([_digest(loaded), _digest(own)]))


def _own_denoiser(model: Model, name: str) -> object:
    """The weights of a pipeline's own denoiser, or their place if they are not at hand."""
    source = model.own_source(name)
    if source.repo is None and source.exists():
        with suppress(CheckpointError, OSError):  # a copy that is replaced need not be sound
            weights = _weight_files(source)
            if weights:
                return weights
    return str(source)


def _weight_files(source: Source) -> list[str]:
    inner, _ = unwrap(source)
    paths = [path for path in inner.files() if path.suffix in WEIGHTS]
    return [FileContent.of(inner, path).quick_digest() for path in paths]


def _component(model: Model, name: str) -> list[object]:
    options = model.load_options(name)
    content: list[object] = [options.quantization, options.quantize_rest, sorted(options.ignore)]
    for source in model.weight_sources(name):
        content += _files(source)
    projector = model.sources[name].projector()
    if projector is not None:
        content += _files(projector)
    return content


def _adapter(model: Model, option: LoraOption) -> list[object]:
    source = model.adapter_source(option)
    experts = []
    if option.expert:
        experts = [option.expert]
    elif "transformer_2" in model.components:
        experts = sorted(experts_named(source.location.name))
    return [option.weight, experts, *_files(source)]


def _files(source: Source) -> list[object]:
    """What each of a source's files holds. Their names and their place do not count."""
    source.fetch(weights=False)
    content: list[object] = []
    for path in source.files():
        if path.suffix in WEIGHTS:
            content.append(FileContent.of(source, path).quick_digest())
        elif path.name != SETTINGS_FILE and not is_index(path.name) and path.is_file():
            content.append(_small_file(path))
    return content


def _small_file(path: Path) -> object:
    if not path.name.endswith("config.json"):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    config = read_json(path)
    for note in ("_name_or_path", "_diffusers_version", "transformers_version"):
        config.pop(note, None)
    return config


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
