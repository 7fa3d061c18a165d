"""Reads a config file into nested settings, forgiving the ways in which people spell them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .config_errors import ConfigError
from .model_options import ModelOptions
from .options import STAGES
from .stage_config import SHORTHANDS
from .text import read_text
from .yaml_text import plain_key, read_yaml

LARGEST_FILE = 1 << 20


def read_settings(file: Path, encoding: str | None, keys: Iterable[str]) -> dict[str, Any]:
    """Return a file's settings, with its keys spelled as in `keys`."""
    try:
        values = read_yaml(read_text(file, LARGEST_FILE, encoding))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{file} must hold `key: value` lines")
    known = {plain_key(key): key for key in keys}
    try:
        tidy = _tidy(values or {}, known)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    version = tidy.pop("format_version", "1")
    if version != "1":
        raise ConfigError(f"{file} has format version {version!s:.40}; upgrade Quadtone to read it")
    return tidy


def expand(values: dict[str, Any]) -> dict[str, Any]:
    """Move each shorthand to its place under `stages`, here and in each entry of `models`."""
    expanded = _expand_shorthands(values)
    for key in ModelOptions.model_fields.keys() & expanded.keys():
        # As mappings, so that a flag for one component keeps the file's setting for another.
        if isinstance(ModelOptions.model_fields[key].default, dict):
            expanded[key] = getattr(ModelOptions(**{key: expanded[key]}), key)
    if "models" in expanded:
        entries = expanded["models"].items()
        expanded["models"] = {name: _expand_entry(name, entry) for name, entry in entries}
    return expanded


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge nested settings. Those in `over` win."""
    merged = base | over
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge(base[key], value)
    return merged


def _expand_entry(name: str, entry: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(entry, str):
        return {"model": entry}
    try:
        return _expand_shorthands(entry)
    except ConfigError as error:
        raise ConfigError(f"models.{name:.63}: {error}") from None


def _expand_shorthands(values: dict[str, Any]) -> dict[str, Any]:
    short: dict[str, dict[str, Any]] = {}
    for key, (stage, setting, _) in SHORTHANDS.items():
        if key in values:
            short.setdefault(stage, {})[setting] = values[key]
    rest = {key: value for key, value in values.items() if key not in SHORTHANDS}
    expanded = merge({"stages": short}, rest)
    if short and merge(rest, {"stages": short}) != expanded:
        names = ", ".join(key for key in SHORTHANDS if key in values)
        raise ConfigError(f"{names} and stages disagree; give each setting once")
    return expanded


def _tidy(values: dict[str, Any], known: Mapping[str, str]) -> dict[str, Any]:
    """Respell keys that are written as flags or in camel case, and drop empty values."""
    tidy = {}
    for written, value in values.items():
        key = known.get(plain_key(written), written)
        # An empty `models` is kept, so that it is not taken for a wish to serve the demo.
        if value is not None or key == "models":
            tidy[key] = _tidy_value(key, value, known)
    return tidy


def _tidy_value(key: str, value: object, known: Mapping[str, str]) -> object:
    """Accept the other ways in which people write a setting, and refuse the ambiguous ones."""
    if key in ("stages", *STAGES):
        if not isinstance(value, dict):
            raise ConfigError(f"{key} is {value!r:.80}; it should hold `key: value` lines")
        return _tidy(value, known)
    if key == "models":
        return _tidy_models(value, known)
    is_mapping = key in ("component", "quantization", "offload", "limits", "callbacks")
    if is_mapping and isinstance(value, dict):
        return {
            name.lower().replace("-", "_"): item for name, item in value.items() if item is not None
        }
    if not isinstance(value, str):
        return value
    is_off = value.lower() in ("none", "no", "off", "false")
    if key in ("quantization", "quantize_rest", "offload") and is_off:
        return ModelOptions.model_fields[key].default
    if key == "model" and value.lower() in ("demo", "demo-dense"):
        return value.lower()
    is_time = key.endswith(("_timeout", "_after", "_retention", "_lifetime"))
    if (key in ("gpu_share", "model_cache_gib") or is_time) and re.fullmatch(r"\d+,\d\d?", value):
        return value.replace(",", ".")
    if (key in ("max_queue", "model_cache_gib") or is_time) and re.fullmatch(
        r"[1-9]\d{0,2}[.,]\d{3}", value
    ):
        raise ConfigError(
            f"{key} is '{value}', which could be thousands or a decimal; write it another way"
        )
    return value


def _tidy_models(value: object, known: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Tidy each entry of `models`. The names are kept as they are written."""
    if value is None:
        return {}
    if isinstance(value, list):
        value = _by_name(value)
    if not isinstance(value, dict):
        raise ConfigError(f"models is {value!r:.80}; it should hold `NAME: MODEL` lines")
    models = {}
    for name, entry in value.items():
        if not isinstance(entry, dict):
            entry = {"model": entry}
        try:
            models[name] = _tidy(entry, known)
        except ConfigError as error:
            raise ConfigError(f"models.{name:.63}: {error}") from None
    return models


def _by_name(items: list[object]) -> dict[str, object]:
    """Turn a list of entries into a mapping. Each has a `name`, or is one `NAME: ...` line."""
    models: dict[str, object] = {}
    for number, item in enumerate(items, 1):
        if isinstance(item, dict) and isinstance(item.get("name"), str):
            entry = dict(item)
            name = entry.pop("name")
        elif isinstance(item, dict) and len(item) == 1 and "model" not in item:
            [(name, entry)] = item.items()
        else:
            raise ConfigError(f"item {number} of models has no name; write `NAME: MODEL` lines")
        if name in models:
            raise ConfigError(f"models has '{name:.63}' twice")
        models[name] = entry
    return models
