"""The table of request options.

Flags, prompt-file columns, checks, cache keys and the reference all follow from it. To add an
option, add a row here and a field to `GenerateRequest`, and list it in the families that take it.
"""

from dataclasses import dataclass
from enum import Enum

STAGES = ("encode", "denoise", "decode")
DENOISE = "denoise"  # the stage that has steps, and so can be paused
DECODE = "decode"  # the stage that draws previews
# The stages that an option concerns.
IN_ENCODE = ("encode",)
IN_DENOISE = ("denoise",)
IN_DECODE = ("decode",)

MAX_PROMPT_CHARACTERS = 32_000
MAX_SIDE = 8192
MAX_OUTPUT_SIDE = 65_500  # the most that a JPEG file holds
MAX_FRAMES = 1024
MAX_SEED = (1 << 64) - 1
STILL_FORMATS = ("png", "jpeg", "webp")
LONG_PROMPT_CHOICES = ("whole", "cut")
BACKGROUNDS = ("auto", "opaque", "transparent")
PRIORITIES = ("high", "normal", "low")
PREVIEW = "preview"  # the format that the gateway asks of the decode stage for one. No caller can


class Kind(Enum):
    """Each value is how a flag's help shows it."""

    TEXT = "TEXT"  # prose, kept as it is written
    NAME = "NAME"  # a word from a list
    INTEGER = "N"
    NUMBER = "X"
    SWITCH = "true or false"  # its flag takes no value, and has a twin that begins with --no-
    PICTURE = "FILE"  # the contents of a file, as are the next two
    VIDEO = "VIDEO"
    SOUND = "SOUND"
    ADAPTER = "NAME[:WEIGHT]"


FILE_KINDS = (Kind.PICTURE, Kind.VIDEO, Kind.SOUND)


@dataclass(frozen=True)
class Option:
    """One field of a request."""

    name: str
    kind: Kind
    help: str
    stages: tuple[str, ...]  # those that read it. A stage's result depends on no other option
    bounds: tuple[float, float] | None = None  # inclusive; a model may narrow them
    repeated: bool = False
    universal: bool = False  # every model takes it. Otherwise a model must list it
    sizes_pictures: bool = False  # the encode stage also reads it, when the request has a file
    flag: bool = True  # False where the commands give it another way
    column: bool = True  # whether a prompt file may set it
    recorded: bool = True  # in the output's metadata
    # Whether two results that differ only in this can still be compared pixel by pixel.
    comparable: bool = False

    @property
    def has_default(self) -> bool:
        """Whether a model's config or folder may state a default for it."""
        if self.universal or self.kind in FILE_KINDS:
            return False
        return self.stages != IN_DECODE  # a repaint's size comes from its picture


def _side(name: str) -> Option:
    help = "A multiple of the model's step. Never rounded."
    return Option(
        name,
        Kind.INTEGER,
        help,
        IN_DENOISE + IN_DECODE,
        bounds=(1, MAX_SIDE),
        sizes_pictures=True,
        flag=False,
    )


_ROWS = (
    Option("prompt", Kind.TEXT, "What to draw.", IN_ENCODE, universal=True, flag=False),
    # The gateway takes it out of the request, so no worker sees it.
    Option(
        "model",
        Kind.NAME,
        "Which of a server's models, by its name or an alias. Default: the first.",
        (),
        universal=True,
        flag=False,
        recorded=False,
    ),
    # The encode stage reads it too where a family samples its VAE, and keeps no such result.
    Option(
        "seed",
        Kind.INTEGER,
        "Default: random and reported; in quantize and compare, 0.",
        IN_DENOISE,
        bounds=(0, MAX_SEED),
        universal=True,
    ),
    Option(
        "steps", Kind.INTEGER, "Denoising steps.", IN_DENOISE, bounds=(1, 1000), comparable=True
    ),
    _side("width"),
    _side("height"),
    # The gateway turns it into a width and a height, so no worker sees it.
    Option(
        "aspect_ratio",
        Kind.NAME,
        "The shape as W:H, such as 16:9. The model chooses a size of that shape.",
        (),
        universal=True,
        recorded=False,
    ),
    Option("frames", Kind.INTEGER, "Video frames.", IN_DENOISE + IN_DECODE, sizes_pictures=True),
    Option("negative_prompt", Kind.TEXT, "What to steer away from.", IN_ENCODE, comparable=True),
    Option(
        "guidance",
        Kind.NUMBER,
        "The family's usual guidance scale.",
        IN_DENOISE,
        bounds=(0, 1000.0),
        comparable=True,
    ),
    Option(
        "guidance_2",
        Kind.NUMBER,
        "Guidance of the second expert. Without it, guidance sets both.",
        IN_DENOISE,
        bounds=(0, 1000.0),
        comparable=True,
    ),
    Option(
        "boundary_ratio",
        Kind.NUMBER,
        "The level of noise below which the second expert takes over. Default: the model's own.",
        IN_DENOISE,
        bounds=(0, 1),
        comparable=True,
    ),
    Option(
        "stg_scale",
        Kind.NUMBER,
        "The strength of LTX-2's spatio-temporal guidance. 0 turns it off.",
        IN_DENOISE,
        bounds=(0, 1000.0),
        comparable=True,
    ),
    Option(
        "flow_shift",
        Kind.NUMBER,
        "A fixed shift of the noise schedule, in place of the model's own.",
        IN_DENOISE,
        bounds=(0.01, 1000),
        comparable=True,
    ),
    Option(
        "cache",
        Kind.NAME,
        "Skip steps: spectrum, sea or first-block, with an optional :THRESHOLD, or none.",
        IN_DENOISE,
        comparable=True,
    ),
    Option(
        "precise_steps",
        Kind.NAME,
        "FIRST,LAST: so many steps at each end leave activations unrounded, and are never cached.",
        IN_DENOISE,
        comparable=True,
    ),
    Option(
        "max_sequence_length",
        Kind.INTEGER,
        "Prompt tokens that are read. Setting it cuts a longer prompt.",
        IN_ENCODE,
        comparable=True,
    ),
    Option(
        "long_prompt",
        Kind.NAME,
        "whole or cut. Default: cut if max_sequence_length is set, and otherwise whole.",
        IN_ENCODE,
        comparable=True,
    ),
    Option(
        "first_frame", Kind.PICTURE, "A picture to start the video with.", IN_ENCODE, recorded=False
    ),
    Option(
        "last_frame", Kind.PICTURE, "A picture to end the video with.", IN_ENCODE, recorded=False
    ),
    Option(
        "image",
        Kind.PICTURE,
        "A reference for an editing model; otherwise the picture to start from.",
        IN_ENCODE + IN_DECODE,
        repeated=True,
        recorded=False,
    ),
    Option(
        "video",
        Kind.VIDEO,
        "A reference, or the video to edit or continue.",
        IN_ENCODE,
        repeated=True,
        recorded=False,
    ),
    Option(
        "audio",
        Kind.SOUND,
        "A reference, or the sound to make a video for.",
        IN_ENCODE + IN_DECODE,
        repeated=True,
        recorded=False,
    ),
    Option(
        "mask",
        Kind.PICTURE,
        "Where to repaint the picture or video: what is white, or transparent.",
        IN_ENCODE + IN_DECODE,
        recorded=False,
    ),
    Option(
        "output_width",
        Kind.INTEGER,
        "The width of a repaint's file. Default: the size given, or the picture's.",
        IN_DECODE,
        bounds=(1, MAX_OUTPUT_SIDE),
    ),
    Option(
        "output_height",
        Kind.INTEGER,
        "The height of a repaint's file. It is given with the width.",
        IN_DECODE,
        bounds=(1, MAX_OUTPUT_SIDE),
    ),
    Option(
        "strength",
        Kind.NUMBER,
        "How far to stray from the picture: the share of the steps that are run.",
        IN_DENOISE,
        bounds=(0.001, 1),
        comparable=True,
    ),
    Option(
        "control",
        Kind.PICTURE,
        "A pose, depth or edge map for the result to follow, or a video of them.",
        IN_ENCODE,
        recorded=False,
    ),
    Option(
        "control_strength",
        Kind.NUMBER,
        "How closely the result follows the map.",
        IN_DENOISE,
        bounds=(0, 10),
        comparable=True,
    ),
    Option(
        "control_mode",
        Kind.NAME,
        "The kind of map, such as depth or pose, for a union ControlNet that must be told.",
        IN_DENOISE,
        comparable=True,
    ),
    Option(
        "upsample",
        Kind.SWITCH,
        "Denoise at half the size, enlarge the latents, and refine them in a second pass.",
        IN_ENCODE + IN_DENOISE,
    ),
    Option(
        "enhance",
        Kind.SWITCH,
        "Have the model's own enhancer rewrite the prompt first.",
        IN_ENCODE,
    ),
    Option(
        "background",
        Kind.NAME,
        "auto, opaque or transparent. Only a model with an alpha channel can make it transparent.",
        IN_ENCODE + IN_DECODE,
    ),
    Option(
        "generate_sound",
        Kind.SWITCH,
        "Give a video its sound track. Default: yes, if the model makes sound.",
        IN_DECODE,
    ),
    Option(
        "output_compression",
        Kind.INTEGER,
        "The quality of a JPEG or WebP file, where 100 is the best. Default: 95.",
        IN_DECODE,
        bounds=(0, 100),
        universal=True,
        column=False,
    ),
    Option(
        "scheduler",
        Kind.NAME,
        "The solver that takes the steps, in place of the model's own.",
        IN_DENOISE,
        comparable=True,
    ),
    Option(
        "previews",
        Kind.INTEGER,
        "Pictures of the work in progress, at most. They never change the result.",
        (),
        bounds=(0, 16),
        universal=True,
        column=False,
        recorded=False,
        comparable=True,
    ),
    Option(
        "count",
        Kind.INTEGER,
        "Results, from consecutive seeds.",
        (),
        bounds=(1, 256),
        universal=True,
        recorded=False,
    ),
    Option(
        "priority",
        Kind.NAME,
        "high, normal or low. Default: normal; for a batch on a server, low.",
        (),
        universal=True,
        column=False,
        recorded=False,
        comparable=True,
    ),
    Option(
        "use_lora",
        Kind.ADAPTER,
        "Apply an adapter that the server has.",
        STAGES,
        repeated=True,
        universal=True,
        comparable=True,
    ),
    Option(
        "embed_prompt",
        Kind.SWITCH,
        "Write the prompts into the file. Default: no; in generate and batch, yes.",
        IN_DECODE,
        universal=True,
        column=False,
        recorded=False,
    ),
    Option(
        "format",
        Kind.NAME,
        "The kind of file. The commands choose it from the extension.",
        IN_DECODE,
        universal=True,
        flag=False,
        column=False,
        recorded=False,
    ),
)

OPTIONS = {option.name: option for option in _ROWS}
SWITCHES = tuple(option.name for option in _ROWS if option.kind is Kind.SWITCH)
PICTURES = tuple(option.name for option in _ROWS if option.kind is Kind.PICTURE)
FILES = tuple(option.name for option in _ROWS if option.kind in FILE_KINDS)


def media_type(format: str) -> str:
    """The Content-Type of an output in one of our formats."""
    if format in STILL_FORMATS:
        return f"image/{format}"
    if format == "mp4":
        return "video/mp4"
    return "application/octet-stream"
