"""Reads the form of `PUT /v1/loras/NAME`, whose files go to the disk as they arrive."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from ...api.errors import InvalidRequest
from ...api.lora import PEFT_CONFIG, PEFT_WEIGHTS
from ...protos.v1.api_pb2 import LoraFile
from ..loras.upload import Upload, check_files
from ..uploads import SMALL_REQUEST_BYTES
from .body import refuse_compression

TEXT_FIELDS = ("weight", "expert")
MAX_PARTS = 32


@dataclass
class _Part:
    """A part of the form that is kept in memory: a text field, or the config."""

    name: str
    data: bytearray = field(default_factory=bytearray)


async def receive_form(http: Request, upload: Upload) -> Sequence[LoraFile]:
    """Write the form's safetensors files to the upload, and return their descriptions."""
    refuse_compression(http)
    media_type, options = parse_options_header(http.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest("the body must be multipart/form-data, with one or more `file`")
    # Refuse at once a body that is sure to be too large.
    upload.reserve(int(http.headers.get("content-length", 0)) - SMALL_REQUEST_BYTES)

    received_bytes = 0
    try:
        form = _LoraForm(options[b"boundary"])
        async for chunk in http.stream():
            await upload.write(form.feed(chunk))
            received_bytes += len(chunk)
            if received_bytes - upload.size > SMALL_REQUEST_BYTES:
                raise InvalidRequest(
                    f"the form has more than {SMALL_REQUEST_BYTES >> 10} KiB "
                    "beside its safetensors files"
                )
    except FormParserError as error:
        raise InvalidRequest(f"the form cannot be read: {error}") from None
    return form.described_files()


class _LoraForm:
    """Parses the form piece by piece."""

    def __init__(self, boundary: bytes) -> None:
        self._files: list[LoraFile] = []
        self._parts: list[_Part] = []
        self._current: LoraFile | _Part = _Part("")
        self._file_bytes: list[bytes] = []  # those in the piece that is being parsed
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self._has_ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def feed(self, chunk: bytes) -> bytes:
        """Parse the next piece of the body, and return the safetensors files' bytes in it."""
        self._file_bytes = []
        self._parser.write(chunk)
        return b"".join(self._file_bytes)

    def described_files(self) -> list[LoraFile]:
        """The files of the whole form, each with its weight, expert and config."""
        if not self._has_ended:
            raise InvalidRequest("the form ends before its last boundary")
        values: defaultdict[str, list[bytes]] = defaultdict(list)
        for part in self._parts:
            values[part.name].append(bytes(part.data))
        files = self._files
        check_files(files)
        for name in TEXT_FIELDS:
            if len(values[name]) not in (0, len(files)):
                raise InvalidRequest(f"{name} must be given once for each file, or not at all")
        if len(values[PEFT_CONFIG]) > 1:
            raise InvalidRequest(f"the form has more than one {PEFT_CONFIG}")

        for file, weight in zip(files, values["weight"], strict=False):
            _set_weight(file, _text(weight))
        for file, expert in zip(files, values["expert"], strict=False):
            file.expert = _text(expert)
        if values[PEFT_CONFIG]:
            # As in a folder, the config describes PEFT's own file if that is there.
            configured = [file for file in files if file.name == PEFT_WEIGHTS] or files
            for file in configured:
                file.config = values[PEFT_CONFIG][0]
                file.config_is_shared = len(files) > 1
        return files

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        name = _text(options.get(b"name", b"")).removesuffix("[]")
        file_name = _text(options.get(b"filename", b""))
        if len(self._files) + len(self._parts) == MAX_PARTS:
            raise InvalidRequest(f"the form has more than {MAX_PARTS} parts")

        if name == "file" and file_name != PEFT_CONFIG:
            self._current = LoraFile(name=file_name)
            self._files.append(self._current)
            check_files(self._files)
        elif name == "file":
            self._current = _Part(PEFT_CONFIG)
            self._parts.append(self._current)
        elif name in TEXT_FIELDS:
            self._current = _Part(name)
            self._parts.append(self._current)
        else:
            raise InvalidRequest(
                f"the form has a field '{name:.60}'; it takes file, weight and expert, "
                "and the model goes in the URL, as ?model=NAME"
            )

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if isinstance(self._current, _Part):
            self._current.data += data[start:end]
        else:
            self._current.size += end - start
            self._file_bytes.append(data[start:end])

    def _on_end(self) -> None:
        self._has_ended = True


def _set_weight(file: LoraFile, text: str) -> None:
    try:
        weight = float(text)
    except ValueError:
        raise InvalidRequest(f"weight '{text:.60}' is not a number") from None
    if weight != 1:  # the Python client leaves out the default too, so the versions are equal
        file.weight = weight


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
