"""Gives outputs C2PA content credentials, which say that they are generated.

Only the gateway has the key. Nothing here uses the network.
"""

import importlib
import io
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from ..api.config import Config, ConfigError
from ..api.errors import CannotSign, InvalidRequest
from ..api.options import FILES, media_type
from ..protos.v1.api_pb2 import GenerateRequest

SIGNABLE_FORMATS = ("png", "jpeg", "webp", "mp4")
SOURCE_TYPES = "http://cv.iptc.org/newscodes/digitalsourcetype/"
GENERATED = SOURCE_TYPES + "trainedAlgorithmicMedia"
EDITED_BY_A_MODEL = SOURCE_TYPES + "compositeWithTrainedAlgorithmicMedia"
# These files steer a result, which shows nothing of them.
GUIDES = ("control", "mask")
SETTINGS = {
    "core": {"allowed_network_hosts": []},
    "verify": {"ocsp_fetch": False, "remote_manifest_fetch": False, "verify_after_sign": True},
    "builder": {"thumbnail": {"enabled": False}, "auto_timestamp_assertion": {"enabled": False}},
}
# The one failure of a good signature, for a reader that has been given no trust anchors.
UNTRUSTED = "signingCredential.untrusted"


@dataclass(frozen=True)
class Signer:
    """A checked certificate chain and its key. It is plain data, for a gateway's replacement."""

    chain: bytes = field(repr=False)  # in PEM, as is the key
    key: bytes = field(repr=False)
    algorithm: str
    expires_at: datetime

    @property
    def fault(self) -> str:
        """Why nothing can be signed until the server is restarted, if that is so."""
        if datetime.now(UTC) <= self.expires_at:
            return ""
        return (
            f"the certificate of --sign-cert expired on {self.expires_at:%Y-%m-%d}; "
            "restart the server with a new one"
        )

    def check(self, format: str) -> None:
        """Refuse a request whose outputs could not be signed, before the work is done."""
        check_signable(format)
        if self.fault:
            raise CannotSign(self.fault)

    def sign(self, data: bytes, format: str, is_edit: bool = False) -> bytes:
        """Return a copy of a file with content credentials. This blocks, so call it on a thread."""
        import c2pa

        self.check(format)
        info = c2pa.C2paSignerInfo(self.algorithm, self.chain, self.key, ta_url=None)
        signed = io.BytesIO()
        try:
            with (
                c2pa.Context.from_dict(SETTINGS) as context,
                c2pa.Signer.from_info(info) as signer,
                c2pa.Builder(_manifest(is_edit), context=context) as builder,
            ):
                builder.sign(signer, media_type(format), io.BytesIO(data), signed)
        except c2pa.C2paError as error:
            raise CannotSign(f"the output could not be signed: {error}") from None
        return signed.getvalue()


def check_signable(format: str) -> None:
    if format not in SIGNABLE_FORMATS:
        raise InvalidRequest(
            f"format '{format}' cannot hold the content credentials that --sign-cert gives every "
            "output; ask for a picture or a video"
        )


def is_edit(request: GenerateRequest) -> bool:
    """Whether a result may show a picture, a video or a sound that the caller sent."""
    return any(getattr(request, name) for name in FILES if name not in GUIDES)


def read_signer(config: Config) -> Signer | None:
    """Read and try the certificate and key that a config names, or raise ConfigError."""
    if config.sign_cert is None or config.sign_key is None:
        return None
    try:
        importlib.import_module("c2pa")
    except ImportError:
        raise ConfigError("--sign-cert needs c2pa-python; install quadtone[signing]") from None
    from .certificates import read_chain, read_key

    chain = read_chain(config.sign_cert)
    key = read_key(config.sign_key, chain)
    signer = Signer(chain.pem, key.pem, key.algorithm, chain.expires_at)
    fault = _trial_fault(signer)
    if fault:
        raise ConfigError(
            f"--sign-cert {config.sign_cert} is not a certificate that C2PA accepts ({fault}). "
            "It needs an organization in its subject, the key usage digitalSignature, an "
            "extended key usage such as emailProtection, and an authority key identifier"
        )
    return signer


def _manifest(is_edit: bool) -> dict[str, Any]:
    """It holds nothing of the request: no prompt, no caller and no thumbnail of an input."""
    software = {"name": "Quadtone", "version": version("quadtone")}
    actions = [{"action": "c2pa.created", "digitalSourceType": GENERATED}]
    if is_edit:
        actions.append({"action": "c2pa.edited", "digitalSourceType": EDITED_BY_A_MODEL})
    return {
        "claim_generator_info": [software],
        "assertions": [{"label": "c2pa.actions", "data": {"actions": actions}, "created": True}],
    }


def _trial_fault(signer: Signer) -> str:
    """Sign a small picture, and return what a reader finds wrong with it, if anything."""
    import c2pa
    from PIL import Image

    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    try:
        signed = io.BytesIO(signer.sign(picture.getvalue(), "png"))
        with (
            c2pa.Context.from_dict(SETTINGS) as context,
            c2pa.Reader("image/png", signed, context=context) as reader,
        ):
            failures = json.loads(reader.json()).get("validation_status", [])
    except (CannotSign, c2pa.C2paError) as error:
        return str(error)
    return ", ".join(failure["code"] for failure in failures if failure["code"] != UNTRUSTED)
