"""Decides which rows of a batch need doing, and gives each its number and its seed."""

import functools
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ...api.object_path import AnyPath, ObjectPath
from ...api.options import FILES
from ...api.request import lora_weights
from ...protos.transport import MAX_REQUEST_BYTES
from ..exchange import build_request
from .identity import ModelIdentity, digest, same_model
from .manifest import OUTPUT_NAME, Entry, Manifest, identity
from .models import RowModels
from .rows import Row


@dataclass(frozen=True, slots=True)
class Task:
    """A row that is to be done."""

    row: Row
    number: int  # names its files
    key: str  # a digest of its request
    seed: int
    random_seed: bool
    name: str | None = None  # for its files, in place of the number


def pending_tasks(
    rows: Sequence[Row],
    defaults: Mapping[str, Any],
    models: RowModels,
    manifest: Manifest,
    names: Sequence[str | None] | None = None,
) -> list[Task]:
    """The rows that are not done yet, or whose request, model, name or added LoRAs have changed."""
    keys = _keys(rows, defaults, models)
    names = names or [None] * len(rows)
    identities = [identity(key, name) for key, name in zip(keys, names, strict=True)]
    numbers = _assign_numbers(identities, manifest)
    tasks = []
    for row, key, name, number in zip(rows, keys, names, numbers, strict=True):
        entry = manifest.entries.get(number)
        if entry and _is_done(entry, key, name, models[row.model].identity):
            manifest.annotate(number, row.extra)
            manifest.move(number, row.line)
            continue
        options = {**defaults, **row.options}
        if "seed" in options:
            seed = options["seed"]
        elif entry and entry.seed is not None:
            seed = entry.seed
        else:
            seed = secrets.randbelow(1 << 32)
        tasks.append(Task(row, number, key, seed, random_seed="seed" not in options, name=name))
    return tasks


def _is_done(entry: Entry, key: str, name: str | None, model: ModelIdentity) -> bool:
    if entry.key != key or entry.name != name or not entry.model:
        return False
    if model.get("signed") and not entry.model.get("signed"):
        return False
    return same_model(entry.model, model)


def _keys(rows: Sequence[Row], defaults: Mapping[str, Any], models: RowModels) -> list[str]:
    """Digest each row's request, with its files' contents and its added LoRAs' versions."""
    file_digest = functools.cache(_file_digest)
    keys = []
    for row in rows:
        options = {**defaults, **row.options}
        options.pop("priority", None)
        if options.get("embed_prompt"):  # a row of a release without this option has its prompt
            del options["embed_prompt"]
        if not row.model:  # the flag counts through the model's identity, as it does with no server
            options.pop("model", None)
        for name in options.keys() & FILES:
            if isinstance(options[name], AnyPath):
                options[name] = file_digest(options[name])
            else:
                options[name] = [file_digest(path) for path in options[name]]
        versions = []
        loras = models[row.model].lora_versions
        if loras:
            used = lora_weights(build_request("", {"use_lora": options.get("use_lora")}))
            versions = [loras[name] for name in used if name in loras]
        keys.append(digest([row.prompt, options, *versions]))
    return keys


def _file_digest(path: AnyPath) -> str:
    if isinstance(path, ObjectPath):
        return hashlib.sha256(path.read_input(MAX_REQUEST_BYTES)).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _assign_numbers(identities: Sequence[str], manifest: Manifest) -> list[int]:
    """Number the rows, for their files.

    A row keeps its number wherever it has moved. A new or edited row takes its position, if that
    number is free, and otherwise the lowest that is.
    """
    kept = _kept_numbers(identities, manifest)
    on_disk = _numbers_on_disk(manifest)
    # A file that looks like an output, but is not in the manifest, is somebody else's.
    taken = (on_disk - manifest.entries.keys()).union(kept.values())
    positions = range(1, len(identities) + 1)
    new_positions = set(positions) - kept.keys()
    reserved = on_disk | manifest.entries.keys() | new_positions
    free_numbers = (number for number in count(1) if number not in reserved)

    numbers = []
    for position in positions:
        if position in kept:
            numbers.append(kept[position])
        elif position in taken:
            numbers.append(next(free_numbers))
        else:
            numbers.append(position)
    return numbers


def _kept_numbers(identities: Sequence[str], manifest: Manifest) -> dict[int, int]:
    """The number that each row has in the manifest, by the row's position from 1."""
    kept = {}
    for position, row_identity in enumerate(identities, 1):
        entry = manifest.entries.get(position)
        if entry and entry.identity == row_identity:
            kept[position] = position

    # Equal rows that have moved take their old numbers in order, so the lowest is popped first.
    moved: dict[str, list[int]] = {}
    for number in sorted(manifest.entries.keys() - kept.keys(), reverse=True):
        moved.setdefault(manifest.entries[number].identity, []).append(number)
    for position, row_identity in enumerate(identities, 1):
        if position not in kept and moved.get(row_identity):
            kept[position] = moved[row_identity].pop()
    return kept


def _numbers_on_disk(manifest: Manifest) -> set[int]:
    numbers = set()
    for name in manifest.file_names():
        match = OUTPUT_NAME.fullmatch(name)
        if match:
            numbers.add(int(match[1]))
    return numbers
