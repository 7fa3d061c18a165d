"""Rewrites the generated tables in models.md from the code. `reference.py` runs it."""

import re
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path

from quadtone.api.model_info import ModelInfo
from quadtone.loader.architectures import architecture_of
from quadtone.workers.families import recipes
from quadtone.workers.families.base import Family
from quadtone.workers.families.components import Role
from quadtone.workers.families.recipes import Recipe

PAGE = Path(__file__).parent / "models.md"
CONFIGS = runpy.run_path(str(Path(__file__).parent / "model_configs.py"))
INPUTS = ("image", "strength", "mask", "first_frame", "last_frame", "video", "audio", "control")

Row = Sequence[object]


def _inputs(family: Family, info: ModelInfo) -> str:
    """The options with which a request starts from files. Required ones are in bold."""
    counts = {}
    if info.image:
        counts["image"] = info.image.most
    if info.clips:
        counts["video"] = info.clips.videos
        counts["audio"] = info.clips.sounds
    names = []
    for option in INPUTS:
        if option not in info.fields:
            continue
        name = f"`{option}`"
        if option in info.required:
            name = f"**{name}**"
        if counts.get(option, 1) > 1:
            name += f"×{counts[option]}"
        names.append(name)
    if "controlnet" in family.addable():
        names.append("ControlNet")
    return ", ".join(names) or "None"


def _refused(family: Family, info: ModelInfo) -> str:
    """The kinds of parallelism and caching that the model does not have."""
    denoiser = family.named(Role.DENOISER)[0]
    architecture = architecture_of(family.folder.skeleton(denoiser))
    flags = []
    if architecture.sequence is None:
        flags.append("`--sp`")
    if not info.classifier_free:
        flags.append("`--cfg-parallel`")
    if architecture.cache is None:
        flags.append("`--cache`")
    return ", ".join(flags)


def _model_row(name: str, family: Family, info: ModelInfo) -> Row:
    prompt_limit = info.max_sequence_length or "Unlimited"
    return name, _inputs(family, info), info.size_step, prompt_limit, _refused(family, info)


def _grouped(values: dict[str, Row]) -> list[Row]:
    """One row for all models with equal values. The largest group is last, as "The others"."""
    groups: dict[Row, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(value, []).append(name)
    rows = []
    for value, names in sorted(groups.items(), key=lambda group: len(group[1])):
        rows.append(["; ".join(names), *value])
    rows[-1][0] = "The others"
    return rows


def _scheduler_rows(infos: dict[str, ModelInfo]) -> list[Row]:
    values: dict[str, Row] = {}
    for name, info in infos.items():
        values[name] = (", ".join(f"`{scheduler}`" for scheduler in info.schedulers),)
    return _grouped(values)


def _frame_rows(infos: dict[str, ModelInfo]) -> list[Row]:
    values: dict[str, Row] = {}
    for name, info in infos.items():
        if info.frame_rate:
            frames = info.frames
            values[name] = (info.frame_rate, f"{frames[0]}, {frames[1]}, … {frames[-1]}")
    return _grouped(values)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:g}"


def _picture_recipe_row(recipe: Recipe) -> Row:
    size = f"{recipe.width}×{recipe.height}"
    return recipe.model, size, recipe.steps, _number(recipe.guidance)


def _video_recipe_row(recipe: Recipe) -> Row:
    return *_picture_recipe_row(recipe), recipe.frames, _number(recipe.flow_shift)


def _with_table(page: str, heading: str, rows: Iterable[Row]) -> str:
    """The page, with these rows in the table that has this heading."""
    before, after = re.split(rf"(?m)^{re.escape(heading)}\n(?:\|.*\n)*", page)
    lines = [heading, re.sub(r"[^|]+", "---", heading)]
    for row in rows:
        lines.append(f"| {' | '.join(map(str, row))} |")
    return before + "\n".join(lines) + "\n" + after


def current() -> str:
    """What models.md should hold."""
    families = CONFIGS["described_families"]()
    infos = {name: family.describe() for name, family in families.items()}
    published = [recipe for recipe in vars(recipes).values() if isinstance(recipe, Recipe)]
    tables = {
        "| Model | Inputs | Sides divide by | Prompt tokens, at most | Refuses |": [
            _model_row(name, families[name], info) for name, info in infos.items()
        ],
        "| Video model | Frames a second | Frame counts |": _frame_rows(infos),
        "| Picture model | Size | Steps | Guidance |": [
            _picture_recipe_row(recipe) for recipe in published if not recipe.frames
        ],
        "| Video model | Size | Steps | Guidance | Frames | Shift |": [
            _video_recipe_row(recipe) for recipe in published if recipe.frames
        ],
        "| Model | `--scheduler` |": _scheduler_rows(infos),
    }
    page = PAGE.read_text()
    for heading, rows in tables.items():
        page = _with_table(page, heading, rows)
    return page


if __name__ == "__main__":
    PAGE.write_text(current())
