"""A stand-in for each published pipeline, which its family can describe with no files."""

import inspect
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch

from quadtone.api.model_options import ModelOptions
from quadtone.workers.families import family_of
from quadtone.workers.families.base import Family
from quadtone.workers.folder import PipelineFolder

# A component's class, and the settings in which it differs from that class's defaults.
Part = tuple[type, dict[str, Any]]

# No table depends on a model's depth, and shallow models are quicker to build.
DEPTHS = ("num_layers", "num_single_layers", "n_layers")


def part(class_name: str, **settings: Any) -> Part:
    return getattr(diffusers, class_name), settings


def pipeline(class_name: str, transformer: Part, vae: Part, **more: Any) -> dict[str, Any]:
    """A pipeline's index, with a `Part` for each component that its family looks at."""
    scheduler = part("FlowMatchEulerDiscreteScheduler")
    parts = {"transformer": transformer, "vae": vae, "scheduler": scheduler}
    return {"_class_name": class_name} | parts | more


def flux(class_name: str, **settings: Any) -> dict[str, Any]:
    transformer = part("FluxTransformer2DModel", guidance_embeds=True, out_channels=64, **settings)
    return pipeline(class_name, transformer, VAE)


def wan(class_name: str, **settings: Any) -> dict[str, Any]:
    transformer = part("WanTransformer3DModel", **settings)
    return pipeline(class_name, transformer, part("AutoencoderKLWan"), scheduler=UNIPC)


VAE = part(
    "AutoencoderKL",
    block_out_channels=[32] * 4,
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
)
UNIPC = part("UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True)
FLUX2 = part("Flux2Transformer2DModel")
FLUX2_VAE = part("AutoencoderKLFlux2")
QWEN = part("QwenImageTransformer2DModel")
QWEN_VAE = part("AutoencoderKLQwenImage")
KREA = part("Krea2Transformer2DModel")
H3 = part("MiniMaxH3Transformer3DModel")
WAN_I2V = wan("WanImageToVideoPipeline", in_channels=36)
WAN_CLIP = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
TI2V_VAE = part("AutoencoderKLWan", z_dim=48, patch_size=2, scale_factor_spatial=16)

PIPELINES = {
    "FLUX.1 dev, Krea, schnell": flux("FluxPipeline"),
    "FLUX.1 Kontext": flux("FluxKontextPipeline"),
    "FLUX.1 Fill": flux("FluxFillPipeline", in_channels=384),
    "FLUX.1 Depth, Canny": flux("FluxControlPipeline", in_channels=128),
    "FLUX.2 dev, klein": pipeline("Flux2Pipeline", FLUX2, FLUX2_VAE),
    "FLUX.2 klein base": pipeline("Flux2KleinPipeline", FLUX2, FLUX2_VAE, is_distilled=False),
    "FLUX 3 klein": pipeline(
        "Flux3ModularPipeline", part("Flux3Transformer2DModel", flow_map=True), FLUX2_VAE
    ),
    "FLUX 3 klein base": pipeline(
        "Flux3ModularPipeline", part("Flux3Transformer2DModel", flow_map=False), FLUX2_VAE
    ),
    "Krea 2 Turbo": pipeline("Krea2Pipeline", KREA, QWEN_VAE, is_distilled=True),
    "Krea 2 Raw": pipeline("Krea2Pipeline", KREA, QWEN_VAE),
    "Qwen-Image": pipeline("QwenImagePipeline", QWEN, QWEN_VAE),
    "Qwen-Image-Edit": pipeline("QwenImageEditPipeline", QWEN, QWEN_VAE),
    "Qwen-Image-Edit-2509, -2511": pipeline("QwenImageEditPlusPipeline", QWEN, QWEN_VAE),
    "Qwen-Image 2.1": pipeline(
        "QwenImage21Pipeline",
        part("QwenImage21Transformer2DModel"),
        part("AutoencoderKLQwenImage21"),
    ),
    "SDXL": {
        "_class_name": "StableDiffusionXLPipeline",
        "unet": part(
            "UNet2DConditionModel",
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        "vae": VAE,
        "scheduler": part("EulerDiscreteScheduler"),
    },
    "Z-Image": pipeline(
        "ZImagePipeline", part("ZImageTransformer2DModel", axes_lens=[1536, 512, 512]), VAE
    ),
    "LTX-2, 2.3, 2.5": pipeline(
        "LTX2Pipeline",
        part("LTX2VideoTransformer3DModel"),
        part("AutoencoderKLLTX2Video", spatial_compression_ratio=32, temporal_compression_ratio=8),
        connectors=part("LTX2TextConnectors"),
    ),
    "MiniMax-H3": pipeline(
        "MiniMaxH3ModularPipeline",
        H3,
        part("AutoencoderKLMiniMaxH3"),
        transformer_ref=H3,
        scheduler=part("MiniMaxH3Scheduler"),
    ),
    "Wan T2V": wan("WanPipeline"),
    "Wan 2.1 I2V": wan("WanImageToVideoPipeline", **WAN_CLIP),
    "Wan 2.1 FLF2V": wan("WanImageToVideoPipeline", pos_embed_seq_len=514, **WAN_CLIP),
    "Wan2.2 I2V": WAN_I2V | {"transformer_2": WAN_I2V["transformer"], "boundary_ratio": 0.9},
    "Wan2.2 TI2V-5B": wan("WanPipeline", in_channels=48)
    | {"vae": TI2V_VAE, "expand_timesteps": True},
    "Wan VACE": wan("WanVACEPipeline")
    | {"transformer": part("WanVACETransformer3DModel", vace_layers=[0])},
}


class DescribedFolder(PipelineFolder):
    """A pipeline folder whose components are built from an entry of `PIPELINES`."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        index = dict(entries)
        for name, entry in entries.items():
            if isinstance(entry, tuple):
                index[name] = ["diffusers", entry[0].__name__]
        named = {}
        if "transformer_ref" in entries:  # MiniMax-H3 loads both only if both are named
            named = {"transformer": "given", "transformer_ref": "given"}
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "model_index.json").write_text(json.dumps(index))
            super().__init__(ModelOptions(model=folder, component=named))

    def skeleton(self, name: str) -> Any:
        cls, settings = self.entries[name]
        return _shallow_model(cls, json.dumps(settings))

    def load_helper(self, name: str) -> Any:
        cls, settings = self.entries[name]
        return cls(**settings)


@cache
def _shallow_model(cls: type, settings: str) -> Any:
    parameters = inspect.signature(cls).parameters
    depths = {name: 1 for name in DEPTHS if name in parameters}
    with torch.device("meta"):
        return cls(**depths, **json.loads(settings))


def described_families() -> dict[str, Family]:
    """The family of each of `PIPELINES`, by the model's name."""
    families = {}
    for name, entries in PIPELINES.items():
        folder = DescribedFolder(entries)
        families[name] = family_of(name, folder.index)(folder)
    return families
