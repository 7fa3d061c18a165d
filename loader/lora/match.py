"""Finds the layer that each pair of a LoRA belongs to. Names go through the same maps as a checkpoint's do."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..architectures import flux_names, minimax_h3, wan_names
from ..errors import CheckpointError, listing
from ..files.lazy import Lazy
from ..names import join
from ..planning.plan import Plan
from ..stored import StoredModel
from .file import Pair

# kohya writes dots as underscores. These parts of the model authors' names have underscores of their own.
_AUTHORS = (*flux_names.AUTHOR, *wan_names.AUTHOR, *minimax_h3.AUTHOR, "qkv_proj", "adaln_proj")
_COMPOUND = sorted({part for name in _AUTHORS for part in name.split(".") if "_" in part}, key=len, reverse=True)
_PART = re.compile(rf"(?:{'|'.join(_COMPOUND)})(?=_|$)|[^_]+")


def match_pairs(pairs: Iterable[Pair], plan: Plan) -> dict[str, Pair]:
    """By the name of a layer of the plan. A pair for a fused layer becomes one for each of its parts."""
    terms: dict[str, list[str]] = defaultdict(list)  # each linear of the model, and the layers that it is the sum of
    for name, layer in plan.layers.items():
        terms[layer.parent or name].append(name)
    flattened = {name.replace(".", "_"): name for name in terms}
    by_key = {pair.up.key: pair for pair in pairs}

    # `up` has the rows of the weight, so whatever splits or reorders a weight does the same to it. Only DiffSynth,
    # which leaves PEFT's `default` in its keys, trains on the authors' row order and not on that of a single file.
    contents = StoredModel("lora", {}, single_file=not any(".default." in key for key in by_key))
    for key, pair in by_key.items():
        if contents.tensors.setdefault(join(_dotted(pair.module, flattened), "weight"), pair.up) is not pair.up:
            raise CheckpointError(f"{key} adapts a layer that another of its keys adapts too")
    plan.architecture.adopt(contents)
    ups = {key.removesuffix(".weight"): up for key, up in contents.tensors.items()}
    if lost := {up.key for name, up in ups.items() if name not in terms} | contents.unused.keys():
        raise CheckpointError(f"these keys match no linear layer of {type(plan.model).__name__}: {listing(lost)}")

    matched = {}
    for name, up in ups.items():
        pair, layers = by_key[up.key], [plan.layers[term].stored for term in terms[name]]
        shape = layers[0].out_features, sum(layer.in_features for layer in layers)
        if (up.shape[0], pair.down.shape[1]) != shape:
            raise CheckpointError(
                f"{up.key} is for a layer of {up.shape[0]} outputs by {pair.down.shape[1]} inputs, and {name} has "
                f"{shape[0]} by {shape[1]}. Was it trained on another model?"
            )
        start = 0
        for term, stored in zip(terms[name], layers, strict=True):
            matched[term] = replace(pair, up=up, down=_columns(pair.down, range(start, start + stored.in_features)))
            start += stored.in_features
    return matched


def _dotted(module: str, flattened: dict[str, str]) -> str:
    if "." in module:
        return module
    own = flattened.get(module) or flattened.get(module.removeprefix("text_model_"))  # CLIP has dropped that level
    return own or flattened.get(f"text_model_{module}") or ".".join(_PART.findall(module))


def _columns(matrix: Lazy, run: range) -> Lazy:
    return matrix.transposed().rows([run]).transposed()
