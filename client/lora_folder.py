"""Finds the adapters in a folder, and gives each a name."""

import re
from pathlib import Path

from ..api.lora import PEFT_WEIGHTS

# A folder that has one of these is one adapter, as PEFT or diffusers saved it.
SAVED_WEIGHTS = (PEFT_WEIGHTS, "pytorch_lora_weights.safetensors")


def find_loras(path: Path) -> list[tuple[str, Path]]:
    """Return the name and the file or folder of each adapter at a path, or raise ValueError.

    A file is one adapter, and so is a folder that PEFT or diffusers saved. In any other folder,
    each safetensors file is one, and so is each subfolder that has such a file.
    """
    if path.is_file():
        return [(_as_name(path.stem), path)]
    if not path.is_dir():
        raise ValueError(f"{path!s:.400} is not a file or a folder; give FOLDER, or NAME FILE")
    saved = _saved_weights(path)
    if saved is not None:
        return [(_as_name(path.resolve().name), saved)]

    found = []
    for child in sorted(path.iterdir()):
        if child.name.startswith("."):
            continue
        if child.is_dir():
            if any(child.glob("*.safetensors")):
                found.append((_as_name(child.name), _saved_weights(child) or child))
        elif child.suffix == ".safetensors":
            found.append((_as_name(child.stem), child))
    if not found:
        raise ValueError(f"{path} has no .safetensors file, and no subfolder with one")
    return found


def _saved_weights(folder: Path) -> Path | None:
    for name in SAVED_WEIGHTS:
        if (folder / name).exists():
            return folder / name
    return None


def _as_name(text: str) -> str:
    """Put a hyphen in place of what a name cannot have, such as spaces and brackets."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-")
