"""Identifies an adapter by its content."""

import hashlib
from pathlib import Path

from ..files.hub import Source
from .configs import PEFT_CONFIG
from .file import open_adapter


def adapter_digests(source: Source) -> dict[str, str]:
    """The SHA-256 of an adapter's file, and that of the config beside it if there is one."""
    checkpoint = open_adapter(source)
    path = checkpoint.path
    if path.is_dir():
        [file_name] = checkpoint.files
        path /= file_name
    digests = {"sha256": _sha256(path)}
    config = path.with_name(PEFT_CONFIG)
    if config.is_file():
        digests["config_sha256"] = _sha256(config)
    return digests


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
