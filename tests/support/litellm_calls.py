"""Calls a gateway through LiteLLM, and writes what it got: litellm_calls.py URL TOKEN FOLDER

It runs in LiteLLM's own environment, and so imports nothing of Quadtone's.
"""

import asyncio
import base64
import json
import sys
import time
from pathlib import Path

import litellm


def make_pictures(server, folder):
    options = {"model": "openai/pictures", "prompt": "a heron", "size": "48x32", **server}
    generated = litellm.image_generation(seed=1, **options)
    (folder / "generated.png").write_bytes(base64.b64decode(generated.data[0].b64_json))
    with (folder / "source.png").open("rb") as source:
        edited = litellm.image_edit(image=source, extra_body={"seed": 1}, **options)
    (folder / "edited.png").write_bytes(base64.b64decode(edited.data[0].b64_json))


def make_video(server, folder):
    video = litellm.video_generation(
        model="openai/videos", prompt="a heron", seconds="2", extra_body={"seed": 1}, **server
    )
    while video.status in ("queued", "in_progress"):
        time.sleep(0.05)
        video = litellm.video_status(video_id=video.id, **server)
    (folder / "video.mp4").write_bytes(litellm.video_content(video_id=video.id, **server))


async def check_health(server):
    """Return the error, or None, of each check that LiteLLM's proxy would make."""
    errors = {}
    for model, mode in (
        ("pictures", "image_generation"),
        ("pictures", "image_edit"),
        ("videos", "video_generation"),
        ("absent", "image_generation"),
    ):
        parameters = {"model": f"openai/{model}", **server}
        report = await litellm.ahealth_check(parameters, mode=mode, prompt="a heron")
        errors[f"{model} {mode}"] = report.get("error")
    return errors


def main(url, token, folder):
    server = {"api_base": f"{url}/v1", "api_key": token, "extra_headers": {"x-team": "design"}}
    make_pictures(server, folder)
    make_video(server, folder)
    (folder / "health.json").write_text(json.dumps(asyncio.run(check_health(server))))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
