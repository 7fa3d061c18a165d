"""Where the commands write their results: local files, or objects in a bucket."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .display import say

if TYPE_CHECKING:
    from ..api.object_path import AnyPath
    from ..client import Preview, Result


def parse_destination(text: str) -> "AnyPath":
    """Return the place that a user named to write to. Only a bucket's URL is a valid URL."""
    from ..api.files import URL
    from ..api.object_path import parse_path

    path = parse_path(text)
    url = URL.match(text)
    if url and isinstance(path, Path):
        raise ValueError(
            f"cannot write to a URL that starts with {url[0]}. "
            "Give a local path, or a URL that starts with s3://, gs:// or az://"
        )
    return path


def check_writable(output: "AnyPath | None", count: int) -> None:
    """Refuse an output that could not be written, before the work is done."""
    from ..api.object_path import ObjectPath
    from ..client.result import numbered

    if isinstance(output, ObjectPath):
        output.parent.check_writable()
        return
    path = numbered(output or Path("out.png"), min(max(count, 1), 2))[0]
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write {path}: {folder} is not a folder that can be written to")


def save_result(result: "Result", output: "AnyPath | None") -> dict[str, Any]:
    """Writes the files, and gives what --json prints of them."""
    from ..client.result import numbered

    paths = numbered(output or Path(f"out.{result.outputs[0].format}"), len(result.outputs))
    _write_outputs(result, paths)
    for path, saved in zip(paths, result.outputs, strict=True):
        facts = f"seed {saved.seed}, {saved.timings['total']:.2f} s"
        if saved.cached_steps:
            facts += f", {saved.cached_steps} steps cached"
        say(f"Wrote {path} ({facts})")
        if saved.revised_prompt:
            say(f"Revised prompt: {saved.revised_prompt}")
    outputs = list(map(str, paths))
    report = {
        "model": result.model,
        "seed": result.seed,
        "outputs": outputs,
        "timings": result.timings,
        "cached_steps": result.cached_steps,
    }
    if result.revised_prompt:
        report["revised_prompt"] = result.revised_prompt
        report["revised_prompts"] = [saved.revised_prompt for saved in result.outputs]
    return report


def save_preview(path: "AnyPath", preview: "Preview") -> None:
    from ..api.files import whole_file
    from ..api.object_path import ObjectPath
    from ..api.object_store import StoreError

    if isinstance(path, ObjectPath):
        try:
            path.write_without_waiting(preview.data)
        except StoreError as error:  # the request must not wait or fail for a preview
            say(f"Skipped a preview: {error}")
            return
    else:
        with whole_file(path) as unfinished:
            unfinished.write_bytes(preview.data)
    say(f"Wrote {path} (step {preview.step} of {preview.steps})")


def _write_outputs(result: "Result", paths: Sequence["AnyPath"]) -> None:
    """Write each output. If a bucket fails, keep them all in a temporary folder."""
    from ..api.object_store import StoreError
    from ..client.result import write_output

    try:
        for path, output in zip(paths, result.outputs, strict=True):
            write_output(output, path)
    except StoreError as error:
        folder = Path(tempfile.mkdtemp(prefix="quadtone-"))
        for path, output in zip(paths, result.outputs, strict=True):
            output.save(folder / path.name)
        raise RuntimeError(f"{error}. The result is in {folder}") from None
