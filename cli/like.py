"""`generate --like FILE`: takes an earlier output's settings, and compares the result with it.

The metadata is untrusted. Only numbers, prompts and words are taken from it, and never a path, a
model, a revision or a component.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..api.object_path import AnyPath
from ..api.options import FILES, OPTIONS, Kind, Option
from ..api.output_files import OutputFile
from ..client.differences import Comparison, compare, shown
from .connect import ModelSource
from .display import say
from .flags import ModelFlags

# The model options that say how to compute, and not what to load.
COMPUTE_OPTIONS = (
    "quantization",
    "quantize_rest",
    "ignore",
    "activations",
    "backend",
    "tile_above",
    "attention",
    "compile",
    "expand_weights",
    "dtype",
)
# By option: the other settings of the file that would contradict it.
REPLACES = {
    "aspect_ratio": ("width", "height", "output_width", "output_height"),
    "width": ("output_width", "output_height"),
    "guidance": ("guidance_2",),
    "max_sequence_length": ("long_prompt",),
}
VALUE_TYPES = {Kind.INTEGER: (int,), Kind.NUMBER: (int, float), Kind.SWITCH: (bool,)}
DIFFERENCES_SHOWN = 40


@dataclass(frozen=True)
class Like:
    """The earlier output."""

    path: AnyPath
    file: OutputFile

    @classmethod
    def read(cls, path: AnyPath) -> Self:
        if isinstance(path, Path) and not path.is_file():
            raise ValueError(f"--like {path} is not a file")
        data = path.read_bytes()
        try:
            file = OutputFile.parse(data)
        except ValueError as error:
            raise ValueError(f"--like {path} {error}") from None
        if "seed" not in file.metadata:
            raise ValueError(
                f"--like {path} holds no settings. Quadtone did not make it, "
                "it was made with --no-metadata, or another program has removed them"
            )
        return cls(path, file)

    def request(self, prompt: str | None, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The file's prompt and options. Those that the user gave win."""
        metadata = self.file.metadata
        options: dict[str, Any] = {"embed_prompt": "prompt" in metadata}
        replaced = {other for name in given for other in REPLACES.get(name, ())}
        for name, option in OPTIONS.items():
            if not option.recorded or name not in metadata or name in replaced:
                continue
            if not _is_valid(option, metadata[name]):
                raise ValueError(f"--like {self.path} has a bad {name}: {shown(metadata[name])}")
            options[name] = metadata[name]
        options.update(given)
        if prompt is not None:
            options["prompt"] = prompt
        self._ask_for_missing(options)
        return options.pop("prompt"), options

    def configure(self, source: ModelSource, given: Mapping[str, Any]) -> None:
        """Give a model of our own the file's options. Flags and the config win over them."""
        metadata = self.file.metadata
        say(f"Using the settings of {self.path}, made by the model {shown(metadata.get('model'))}")
        if source.is_remote:
            return
        self._ask_what_to_load(source, given)
        already_set = source.config.model_fields_set
        taken = {
            name: metadata[name]
            for name in COMPUTE_OPTIONS
            if name in metadata and name not in already_set
        }
        # The options' own errors quote their values.
        if not _is_printable(taken):
            raise ValueError(f"--like {self.path} has bad model options: {shown(taken)}")
        flags = ModelFlags(**taken, **source.model_flags.values)
        try:
            source.config = flags.to_config(model=source.model)
        except ValueError as error:
            raise ValueError(f"--like {self.path}: {error}") from None

    def default_output(self) -> Path:
        """The usual name, unless writing to that could replace the earlier output."""
        usual = Path(f"out.{self.file.format}")
        if not isinstance(self.path, Path):
            return usual
        # Several outputs are numbered.
        has_usual_name = re.fullmatch(rf"out(-\d+)?\.{self.file.format}", self.path.name)
        if has_usual_name and self.path.parent.samefile("."):
            return usual.with_stem("out-again")
        return usual

    def report(self, data: bytes) -> dict[str, Any]:
        """Say how a new output compares with the file, and return that for --json."""
        new = OutputFile.parse(data)
        comparison = compare(self.file, new)
        say(self._verdict(comparison, new))
        for line in comparison.differences[:DIFFERENCES_SHOWN]:
            say(f"  {line}")
        if len(comparison.differences) > DIFFERENCES_SHOWN:
            say(f"  and {len(comparison.differences) - DIFFERENCES_SHOWN} more")
        if comparison.same_content is False:
            self._say_what_is_unknown(comparison)
        return asdict(comparison)

    def _verdict(self, comparison: Comparison, new: OutputFile) -> str:
        if comparison.same_bytes:
            return f"The output has the same bytes as {self.path}"
        if not comparison.same_content:
            return f"The output differs from {self.path}"
        if comparison.differences:
            return f"The output has the same content as {self.path}, and differs only in:"
        verdict = f"The output has the same content and settings as {self.path}"
        if new.is_signed:
            return f"{verdict}. Each has its own content credentials"
        return f"{verdict}, which is encoded differently"

    def _say_what_is_unknown(self, comparison: Comparison) -> None:
        metadata = self.file.metadata
        if "prompt" not in metadata:
            say("The file does not hold its prompts, so the prompt or negative prompt may differ")
        if metadata["format_version"] == 1:
            say(
                "The file is from a version that did not identify the weights, LoRAs, input files, "
                "device or software, so any of those may differ"
            )
        elif not comparison.differences:
            say(
                "Nothing that the files record differs. The file may have been edited, or made "
                "with another --tp, --sp, --cfg-parallel, or number of CPU threads"
            )

    def _ask_for_missing(self, options: Mapping[str, Any]) -> None:
        missing = []
        if "prompt" not in options:
            missing.append("its prompt")
        inputs = self.file.metadata.get("inputs")
        for name in FILES:
            if isinstance(inputs, dict) and name in inputs and name not in options:
                missing.append(f"--{name.replace('_', '-')} (SHA-256 {shown(inputs[name])})")
        if missing:
            raise ValueError(
                f"--like {self.path} does not hold all that it was made from. "
                f"Give {' and '.join(missing)}"
            )

    def _ask_what_to_load(self, source: ModelSource, given: Mapping[str, Any]) -> None:
        config = source.config
        metadata = self.file.metadata
        model = metadata.get("model")
        if "model" not in config.model_fields_set and model != config.model:
            raise ValueError(
                f"--like {self.path} was made by the model {shown(model)}, and a file cannot "
                "choose what is loaded. Name the model with --model, or use --server"
            )
        # An enhancer may be a download of its own.
        if metadata.get("enhance") and "enhance" not in given and not config.load_enhancer:
            raise ValueError(
                f"--like {self.path} was made with a prompt enhancer. Give --enhance to load it"
            )
        if "use_lora" in given:
            return
        loaded = {adapter.name for adapter in config.adapters}
        for item in metadata.get("use_lora", ()):
            name = item.partition(":")[0]
            if name not in loaded:
                raise ValueError(
                    f"--like {self.path} needs the LoRA {shown(name)}. "
                    "Give it as --lora NAME=FILE, or use --server"
                )


def _is_valid(option: Option, value: object) -> bool:
    if option.kind is Kind.TEXT:
        return isinstance(value, str)
    if option.kind in VALUE_TYPES:
        return type(value) in VALUE_TYPES[option.kind]
    if not option.repeated:
        return isinstance(value, str) and value.isprintable()
    if not isinstance(value, list):
        return False
    return all(isinstance(item, str) and item.isprintable() for item in value)


def _is_printable(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_printable, [*value, *value.values()]))
    if isinstance(value, list):
        return all(map(_is_printable, value))
    return str(value).isprintable()
