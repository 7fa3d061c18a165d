"""Rewrites the generated tables in models.md from the code. `reference.py` runs it."""

import re
from collections.abc import Iterable
from pathlib import Path

from quadtone.workers.families import recipes
from quadtone.workers.families.recipes import Recipe

PAGE = Path(__file__).parent / "models.md"
RECIPES_HEADING = (
    "| Model | Size | Frames | Steps | Guidance | Second expert | Shift | Negative prompt "
    "| Prompt tokens | Source |"
)
NEGATIVE_PROMPTS = {
    None: "",
    "": "Empty",
    " ": "A space",
    recipes.LTX_NEGATIVE_PROMPT: "LTX's",
    recipes.WAN_NEGATIVE_PROMPT: "Wan's",
}


def _recipe(recipe: Recipe) -> str:
    cells = [recipe.model, f"{recipe.width}×{recipe.height}"]
    for number in (
        recipe.frames,
        recipe.steps,
        recipe.guidance,
        recipe.guidance_2,
        recipe.flow_shift,
    ):
        cells.append("" if number is None else f"{number:g}")
    cells.append(NEGATIVE_PROMPTS[recipe.negative_prompt])
    cells.append(str(recipe.max_sequence_length or "All"))
    cells.append(recipe.source)
    return f"| {' | '.join(cells)} |\n"


def _with_table(page: str, heading: str, rows: Iterable[str]) -> str:
    before, after = re.split(rf"(?m)^{re.escape(heading)}\n(?:\|.*\n)*", page)
    return f"{before}{heading}\n{re.sub(r'[^|]+', '---', heading)}\n{''.join(rows)}{after}"


def current() -> str:
    """What models.md should hold."""
    rows = [_recipe(recipe) for recipe in vars(recipes).values() if isinstance(recipe, Recipe)]
    return _with_table(PAGE.read_text(), RECIPES_HEADING, rows)


if __name__ == "__main__":
    PAGE.write_text(current())
