"""Puts the mistakes in a config in the user's terms."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from .model_entry import ModelEntry
from .options import STAGES
from .stage_config import SHORTHANDS, StageConfig

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MISTAKES_SHOWN = 5
STAGE_KEYS = list(StageConfig.model_fields)
ENTRY_KEYS = [*ModelEntry.model_fields, *SHORTHANDS]


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Explainer:
    """Explains pydantic's errors in the settings that came from one file and some flags."""

    file: Path | None
    flags: Collection[str]
    top_keys: Sequence[str]
    section_keys: Mapping[str, Sequence[str]]  # of `limits` and `callbacks`

    def explain(self, error: ValidationError, within: Sequence[str] = ()) -> str:
        """Explain the first few mistakes. `within` is the path of the settings that were read."""
        shown = error.errors()[:MISTAKES_SHOWN]
        mistakes = [self._explain_one(mistake, within) for mistake in shown]
        if error.error_count() > MISTAKES_SHOWN:
            mistakes.append(f"and {error.error_count() - MISTAKES_SHOWN} more")
        return "; ".join(mistakes)

    def _explain_one(self, error: "ErrorDetails", within: Sequence[str]) -> str:
        path = [str(part)[:63] for part in (*within, *error["loc"])]
        entry = []
        if path[:1] == ["models"]:
            entry = path[:2]
        inner = path[len(entry) :]
        name = ".".join([*entry, *_as_shorthand(inner)])
        origin = ""
        if self.file and path and name not in self.flags and path[0] not in self.flags:
            origin = f"{self.file}: "

        if error["type"] == "extra_forbidden":
            return f"{origin}unknown key '{name}'{self._advice(inner, bool(entry))}"
        if error["type"] == "value_error":
            cause = f"{error['ctx']['error']!s:.400}"
            if not name:
                return origin + cause
            return f"{origin}{name}: {cause}"
        return f"{origin}{name} is {error['input']!r:.80}; it {error['msg'].removeprefix('Input ')}"

    def _advice(self, path: list[str], in_entry: bool) -> str:
        key = path[-1]
        if in_entry and key in self.top_keys and key not in ENTRY_KEYS:
            return f"; {key} applies to the whole server, so it belongs at the top level"
        suggestion = self._suggest_key(path, ENTRY_KEYS if in_entry else self.top_keys)
        if suggestion:
            return f"; did you mean '{suggestion}'?"
        return ""

    def _suggest_key(self, path: list[str], outer_keys: Sequence[str]) -> str | None:
        """Where a known key that is misplaced belongs, or else the closest key at its depth."""
        key = path[-1]
        if path[0] in self.section_keys and len(path) == 2:
            candidates = self.section_keys[path[0]]
        elif key in outer_keys:
            return key
        elif key in STAGES:
            return f"stages.{key}"
        elif key in STAGE_KEYS:
            stage = path[1] if len(path) > 2 else "denoise"
            return f"stages.{stage}.{key}"
        else:
            candidates = (outer_keys, STAGES, STAGE_KEYS)[len(path) - 1]
        matches = difflib.get_close_matches(key.lower(), candidates, 1)
        return matches[0] if matches else None


def _as_shorthand(path: list[str]) -> list[str]:
    for key, shorthand in SHORTHANDS.items():
        if path == ["stages", shorthand.stage, shorthand.setting]:
            return [key]
    return path
