"""How adapters are named, and what one `--lora` means: `[NAME=]SOURCE[:WEIGHT][:EXPERT]`."""

import difflib
import heapq
import os
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
LARGEST_PEFT_CONFIG = 256 << 10  # bytes, in an upload
FILE_NAME = re.compile(r"[^/\\\x00-\x1f]+\.safetensors")
MAX_FILE_NAME_BYTES = 255
EVERY_OWNER = "*"  # in a list of adapters
NAMES_SHOWN = 8
NAMED = re.compile(r"(?:([\w.-]+)=)?(.*)", re.DOTALL)
SUFFIX = re.compile(
    r"(?P<rest>.+):(?:"
    r"(?P<expert>high|low|both|transformer(?:_2|_ref)?)|"
    r"(?P<weight>[-+]?(?:\d{1,6}\.?\d*|\.\d+)))",
    re.DOTALL,
)


class LoraOption(NamedTuple):
    name: str | None  # None: it applies to every request
    source: str
    weight: float = 1.0  # a request's own weight multiplies it
    # Which of a model's two transformers takes it. None: as the file says.
    expert: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """A path that exists is taken as it is, whatever `=` or `:` it holds."""
        weight = None
        expert = None
        while not _exists(text):
            name, source = NAMED.findall(text)[0]
            suffix = SUFFIX.fullmatch(text)
            is_repeated = suffix and (
                (suffix["expert"] and expert) or (suffix["weight"] and weight)
            )
            if not suffix or is_repeated or _exists(source):
                return cls(name or None, source, float(weight or 1), expert)
            text = suffix["rest"]
            expert = suffix["expert"] or expert
            weight = suffix["weight"] or weight
        return cls(None, text, float(weight or 1), expert)

    @property
    def file_name(self) -> str:
        return os.path.basename(self.source.rstrip("/"))

    @property
    def label(self) -> str:
        """The file's name and how it is applied, without this machine's paths."""
        return str(self._replace(name=None, source=self.file_name))

    def __str__(self) -> str:
        text = self.source
        if self.name:
            text = f"{self.name}={text}"
        if self.weight != 1:
            text += f":{self.weight:.12f}".rstrip("0").rstrip(".")
        if self.expert:
            text += f":{self.expert}"
        return text


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def is_lora_file_name(name: str) -> bool:
    """Whether this can name a file of an added adapter: NAME.safetensors, with no folder."""
    return bool(FILE_NAME.fullmatch(name)) and len(name.encode()) <= MAX_FILE_NAME_BYTES


def describe_choices(wanted: str, names: Sequence[str]) -> str:
    """For an error about an unknown name: a few adapters, or the number and the nearest ones."""
    if len(names) <= NAMES_SHOWN:
        return f"the adapters loaded are: {', '.join(names) or 'none'}"
    wanted = wanted[:64]
    pairs = {wanted[start : start + 2] for start in range(len(wanted) - 1)}

    def distance(name: str) -> int:
        return len(pairs ^ {name[start : start + 2] for start in range(len(name) - 1)})

    # difflib alone could take a second over a thousand names, and hold up the gateway.
    candidates = heapq.nsmallest(NAMES_SHOWN, names, key=distance)
    nearest = difflib.get_close_matches(wanted, candidates, cutoff=0)
    return f"of {len(names)} adapters, the nearest are {', '.join(nearest)}"


def versioned(name: str, version: str) -> str:
    """The stages' name for an adapter added to a running server. No caller's name has an @."""
    return f"{name}@{version}"


def unversioned(name: str) -> str:
    """The name of an adapter, as its caller gave it."""
    return re.sub(r"@\w+", "", name)
