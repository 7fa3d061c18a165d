"""Finds a checkpoint's files and gathers their headers. It gives the bytes no meaning."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, listing
from .gguf import BLOCKS, read_gguf
from .header import File, LocalFile, read_header
from .lazy import Lazy
from .limits import DEEPEST_JSON, LARGEST_JSON, MOST_JSON_VALUES, MOST_TENSORS, check_limit

GGUF = ".gguf"
WEIGHTS = (".safetensors", GGUF)  # how the names of files of weights end
# A second copy of the same weights, such as model.fp16.safetensors.
VARIANT = re.compile(r"\.(fp16|fp32|bf16|non_ema|ema)[.-]")


@dataclass(frozen=True)
class Checkpoint:
    """One model's files, opened: its config, and every tensor's name and shape, with no weights read yet."""

    path: Path
    config: dict[str, Any]  # config.json, or the one that the header carries, or empty
    metadata: dict[str, str]  # from the safetensors headers
    tensors: dict[str, Lazy]
    files: dict[str, list[str]]  # the keys that each file holds, by its name
    folder: Path | None  # where the JSON files that describe it are, if any do
    fetch: Callable[[], object] | None = None  # downloads the weights, where only their headers are here

    def side_file(self, name: str) -> dict[str, Any]:
        return _side_file(self.folder, name)

    def header_json(self, key: str) -> dict[str, Any]:
        return parse_json(self.metadata.get(key, "{}"), f"{key} in the header of {self.path}")


def open_checkpoint(path: Path, remote: Mapping[Path, File] | None = None) -> Checkpoint:
    """`path` is a folder of files of weights, or one such file. `remote` stands in for files not yet downloaded."""
    remote = remote or {}
    if not path.exists() and path not in remote:
        raise CheckpointError(f"{path} does not exist")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise CheckpointError(f"{path} is a pipe or a device, not a file")
    paths, indexed = weight_files(path, remote) if path.is_dir() else ([path], set())
    tensors: dict[str, Lazy] = {}
    metadata: dict[str, str] = {}
    files = {}
    for file in paths:
        found, notes = (read_gguf if file.suffix == GGUF else read_header)(remote.get(file) or LocalFile(file))
        if twice := found.keys() & tensors.keys():
            raise CheckpointError(f"{file} repeats tensors that another file holds: {listing(twice)}")
        if file.suffix != GGUF:
            notes.pop(BLOCKS, None)  # it would pass the file off as GGUF
        tensors |= found
        check_limit(path, len(tensors), MOST_TENSORS, "tensors")
        metadata |= notes
        files[file.name] = list(found)
    if absent := indexed - tensors.keys():
        raise CheckpointError(f"the index in {path} names tensors that no file holds: {listing(absent)}")
    # Beside several files, a config may describe any one of them.
    folder = path if path.is_dir() else path.parent if _names_in(path.parent, remote) == {path.name} else None
    carried, beside = _carried_config(metadata), _side_file(folder, "config.json")
    config = (beside or carried) if path.is_dir() else (carried or beside)
    return Checkpoint(path, config, metadata, tensors, files, folder)


def check_size(path: Path) -> None:
    """Of a config or a vocabulary, which is read whole."""
    if not path.is_file():  # a pipe or a device has no size, and may have no end
        raise CheckpointError(f"{path} is not a file" if path.exists() else f"cannot read {path}: it does not exist")
    if path.stat().st_size > LARGEST_JSON:
        raise CheckpointError(f"{path} is larger than the limit of {LARGEST_JSON >> 20} MiB")


def read_json(path: Path) -> dict[str, Any]:
    try:
        check_size(path)
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    too_deep = CheckpointError(f"{origin} is nested deeper than the limit of {DEEPEST_JSON}")
    # Each value takes many times its length in memory, so they are counted first, by what stands before each.
    data = text.encode(errors="replace") if isinstance(text, str) else text
    check_limit(origin, sum(map(data.count, b",[{")), MOST_JSON_VALUES, "values")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"cannot read {origin}: {error}") from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} does not hold a JSON object")
    level: list[Any] = [value]
    for _ in range(DEEPEST_JSON):
        members = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in members if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def main_copies(names: Iterable[str]) -> list[str]:
    """Without variants. Where variants are all there is, those of one kind."""
    kinds = {name: found[1] if (found := VARIANT.search(name)) else "" for name in sorted(names)}
    return [name for name, kind in kinds.items() if kind == min(kinds.values())]


def folder_weights(folder: object, names: Collection[str]) -> list[str]:
    """Which of a folder's files of weights it stands for: its safetensors files, or else its only GGUF file."""
    if (chosen := main_copies(name for name in names if not name.endswith(GGUF))) or len(names) <= 1:
        return chosen or list(names)
    raise CheckpointError(f"{folder} has several GGUF files; name one of {listing(names, most=20)}")


def _names_in(folder: Path, remote: Collection[Path]) -> set[str]:
    return {file.name for file in (*folder.glob("[!.]*"), *remote) if file.parent == folder and file.suffix in WEIGHTS}


def weight_files(folder: Path, remote: Collection[Path] = ()) -> tuple[list[Path], set[str]]:
    """The files of weights that a folder stands for, and the keys that its index promises."""
    names = set(folder_weights(folder, _names_in(folder, remote)))
    indexed: set[str] = set()
    for index in main_copies(file.name for file in folder.glob("[!.]*.safetensors.index*.json")):
        if VARIANT.search(index) and not any(VARIANT.search(name) for name in names):
            continue
        weight_map = read_json(folder / index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{folder / index} has no weight_map")
        if weight_map:  # model.safetensors beside its own index is a second copy, unless the index names it
            names.discard(index.replace(".safetensors.index", "").removesuffix(".json") + ".safetensors")
        check_limit(folder / index, len(weight_map), MOST_TENSORS, "tensors")
        for name in set(map(str, weight_map.values())):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(f"{folder / index} names {name}, which is outside its folder")
            if not os.path.isfile(folder / name) and folder / name not in remote:  # Path's raises on a long name
                raise CheckpointError(f"{folder / index} names {name:.200}, which does not exist")
            names.add(str(Path(name)))
        indexed |= weight_map.keys()
    if not names:
        raise CheckpointError(
            f"{folder} has no .safetensors or .gguf file (pickled .bin, .pt and .ckpt files are never opened)"
        )
    if broken := [name for name in names if not (folder / name).is_file() and folder / name not in remote]:
        raise CheckpointError(f"in {folder}, these are broken links or not files: {listing(broken)}")
    return [folder / name for name in sorted(names)], indexed


def _side_file(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).exists() else {}


def _carried_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """A diffusers config in the header. Other tools keep other things under the same key."""
    text = metadata.get("config", "")
    config = parse_json(text, "the config in the safetensors header") if '"_class_name"' in text else {}
    return config if "_class_name" in config else {}
