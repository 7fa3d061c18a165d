"""A batch's results as one page beside them. It has no script and fetches nothing."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any
from urllib.parse import quote

from ...api.object_path import AnyPath
from .manifest import Manifest

PAGE = "gallery.html"
# It says that the page is ours, and gives its format's version.
MARK = '<!doctype html>\n<meta name="quadtone-gallery" content="1">\n'
HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<title>Batch results</title>
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { margin: 1.5rem; display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)) }
figure { margin: 0; overflow-wrap: anywhere; content-visibility: auto }
img, video { width: 100%; border: 1px solid #8886; border-radius: 6px; box-sizing: border-box }
small { display: block; opacity: .7 }
.failed { color: light-dark(#b11, #f88) }
</style>
"""


def write_gallery(manifest: Manifest) -> AnyPath | None:
    """Write the page, unless there are no rows or somebody else's file has its name."""
    path = manifest.folder / PAGE
    if not manifest.entries or (path.exists() and not path.read_bytes().startswith(MARK.encode())):
        return None
    done = [entry.model for entry in manifest.entries.values() if entry.model]
    model_names = {str(model.get("name")) for model in done}
    with manifest.replace_file(PAGE) as page:
        page.write((MARK + HEAD).encode())
        for number in sorted(manifest.entries):
            for figure in _figures(manifest.record(number), show_model=len(model_names) > 1):
                page.write(figure.encode(errors="replace"))
    return path


def _figures(record: Mapping[str, Any], show_model: bool) -> Iterator[str]:
    prompt = escape(str(record.get("prompt", "")))
    extra = [f"{name}: {value}" for name, value in record.get("extra", {}).items()]
    if show_model:
        extra.insert(0, str(record.get("model", {}).get("name", "")))
    if record["status"] != "done":
        error = escape(str(record.get("error", "not finished")))
        caption = f'<figcaption>{prompt}<small class="failed">{error}</small></figcaption>'
        yield f"<figure>{caption}</figure>\n"
        return
    for index, name in enumerate(record["files"]):
        link = quote(name)
        notes = escape(" · ".join([name, f"seed {record['seed'] + index}", *extra]))
        if name.endswith(".mp4"):
            media = f'<video controls loop preload="none" src="{link}"></video>'
        else:
            media = f'<a href="{link}"><img loading="lazy" alt="" src="{link}"></a>'
        yield f"<figure>{media}<figcaption>{prompt}<small>{notes}</small></figcaption></figure>\n"
