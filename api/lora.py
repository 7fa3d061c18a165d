"""What one `--lora` means: `[NAME=]SOURCE[:WEIGHT][:EXPERT]`."""

import os
import re
from typing import NamedTuple, Self

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
LARGEST_PEFT_CONFIG = 256 << 10  # bytes, in an upload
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


def versioned(name: str, version: str) -> str:
    """The stages' name for an adapter added to a running server. No caller's name has an @."""
    return f"{name}@{version}"


def unversioned(item: str) -> str:
    """An item of `use_lora`, as its caller gave it."""
    return re.sub(r"@\w+", "", item)
