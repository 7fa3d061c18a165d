"""Serves two fake models to litellm_calls.py: python -m support.litellm_gateway PYTHON FOLDER

It then writes what gRPC gives for the same requests, as FOLDER/expected-*.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from quadtone.api.model_info import ImageInput
from quadtone.api.pictures import blank_picture
from support.fake_stage import INFO, VIDEO_INFO
from support.http import serving_http
from support.serving import fake_model

TOKEN = "a-token-for-litellm"
# LiteLLM would otherwise fetch its price list and other catalogues, and read any .env file.
OFFLINE = {
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",
    "HF_HUB_OFFLINE": "1",
}


def main(litellm_python, folder):
    source = blank_picture(11)
    (folder / "source.png").write_bytes(source)
    (folder / "token").write_text(TOKEN)
    models = [
        fake_model("pictures", info=replace(INFO, image=ImageInput())),
        fake_model("videos", info=VIDEO_INFO),
    ]
    with serving_http(models=models, token=TOKEN, token_file=folder / "token") as service:
        # With -I, this folder's http.py does not hide the standard library's.
        script = Path(__file__).with_name("litellm_calls.py")
        command = [litellm_python, "-I", script, service.url, TOKEN, folder]
        subprocess.run(command, env=OFFLINE | {"HOME": str(folder)}, check=True, timeout=600)

        picture = {"model": "pictures", "width": 48, "height": 32}
        requests = {
            "generated.png": picture,
            "edited.png": picture | {"image": source},
            "video.mp4": {"model": "videos", "frames": 17},
        }
        for name, options in requests.items():
            result = service.grpc.generate("a heron", seed=1, **options)
            (folder / f"expected-{name}").write_bytes(result.data)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
