"""What a request returns, and writing it to files."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from ..api.files import refuse_url, whole_file
from ..api.object_path import AnyPath, ObjectPath

PathT = TypeVar("PathT", bound=AnyPath)

# The format to ask the server for, by file extension.
FORMATS = {
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".webp": "webp",
    ".mp4": "mp4",
    ".safetensors": "safetensors",
}


def format_for(path: AnyPath) -> str:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"cannot write {path}: the extension must be one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def numbered(path: PathT, count: int) -> list[PathT]:
    """The paths for `count` outputs: `path` itself for one, and numbered copies of it for more."""
    if count == 1:
        return [path]
    return [cast(PathT, path.with_stem(f"{path.stem}-{index}")) for index in range(count)]


@dataclass(frozen=True)
class Output:
    data: bytes = field(repr=False)  # the contents of a file
    format: str
    seed: int
    timings: dict[str, float]
    request_id: str  # as in the server's log
    cached_steps: int = 0  # that the request's `cache` skipped
    model: str = ""  # the name of the model that made it
    revised_prompt: str | None = None  # as the model's enhancer rewrote it, with `enhance`

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The extension chooses the kind of file."""
        refuse_url(path)
        path = Path(path)
        data = self._convert(path)
        with whole_file(path) as unfinished:
            unfinished.write_bytes(data)
        return path

    def _convert(self, path: AnyPath) -> bytes:
        """A PNG is lossless, so the other kinds of picture can be made from it."""
        wanted = format_for(path)
        if wanted == self.format:
            return self.data
        if self.format != "png" or wanted == "mp4":
            raise ValueError(
                f"cannot write {path} from a {self.format} result; "
                f"generate it with format='{wanted}'"
            )
        from PIL import Image

        from ..api.output_files import is_signed
        from ..api.picture_files import picture_file

        if is_signed(self.data):
            raise ValueError(
                f"cannot write {path} from a signed png result, which would lose its content "
                f"credentials; generate it with format='{wanted}'"
            )
        picture = Image.open(io.BytesIO(self.data))
        notes = picture.info.get("quadtone", "")
        if wanted == "safetensors":
            import numpy
            from safetensors.numpy import save

            return save({"frames": numpy.asarray(picture)[None]}, {"quadtone": notes})
        return picture_file(picture, wanted, notes)


def write_output(output: Output, path: AnyPath) -> None:
    """Save an output, locally or in a bucket."""
    if isinstance(path, ObjectPath):
        path.write_bytes(output._convert(path))
    else:
        output.save(path)


@dataclass(frozen=True)
class Result:
    """A request's outputs. Its other properties are those of the first output."""

    outputs: tuple[Output, ...]

    @property
    def data(self) -> bytes:
        return self.outputs[0].data

    @property
    def seed(self) -> int:
        return self.outputs[0].seed

    @property
    def timings(self) -> dict[str, float]:
        return self.outputs[0].timings

    @property
    def cached_steps(self) -> int:
        return self.outputs[0].cached_steps

    @property
    def model(self) -> str:
        return self.outputs[0].model

    @property
    def revised_prompt(self) -> str | None:
        return self.outputs[0].revised_prompt

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Several outputs go to out-0.png, out-1.png and so on."""
        refuse_url(path)
        paths = numbered(Path(path), len(self.outputs))
        return [output.save(target) for output, target in zip(self.outputs, paths, strict=True)]
