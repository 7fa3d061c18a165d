"""Content credentials, judged by c2pa-python's reader."""

import base64
import datetime
import io
import json
import sys
import zlib
from dataclasses import replace

import c2pa
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption
from grpc import StatusCode
from PIL import Image
from typer.testing import CliRunner

from quadtone.api.config import ConfigError, load_config
from quadtone.api.output_files import OutputFile, is_signed
from quadtone.cli.main import app
from quadtone.gateway.signing import SETTINGS, read_signer
from support.fake_stage import VIDEO_INFO
from support.http import serving_http
from support.serving import Gated, failure, make_certificate, serving, until
from support.signing import Authority, key_pem, new_key

AUTHORITY = Authority()
SOURCE_TYPES = "http://cv.iptc.org/newscodes/digitalsourcetype/"
CREATED = ("c2pa.created", SOURCE_TYPES + "trainedAlgorithmicMedia")
EDITED = ("c2pa.edited", SOURCE_TYPES + "compositeWithTrainedAlgorithmicMedia")
FRAMES = {"png": 1, "jpeg": 1, "webp": 1, "mp4": 5}


@pytest.fixture(scope="module")
def signing(tmp_path_factory):
    settings = AUTHORITY.issue(tmp_path_factory.mktemp("signing"))
    with serving_http(info=VIDEO_INFO, warm_up=False, **settings) as service:
        yield service


@pytest.fixture(scope="module")
def plain():
    with serving(info=VIDEO_INFO, warm_up=False) as (service, client, _):
        service.grpc = client
        yield service


def generate(service, format, **options):
    return service.grpc.generate(
        "a secret", seed=1, format=format, frames=FRAMES[format], **options
    )


def actions(store):
    assertions = store["manifests"][store["active_manifest"]]["assertions"]
    [assertion] = [one for one in assertions if not one["label"].startswith("c2pa.hash")]
    return [(one["action"], one["digitalSourceType"]) for one in assertion["data"]["actions"]]


def state(data, format):
    return AUTHORITY.validate(data, format)["validation_state"]


def small_png():
    file = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(file, "PNG")
    return file.getvalue()


def with_a_changed_pixel(data, format):
    """Change the encoded picture, and nothing else."""
    changed = bytearray(data)
    if format == "png":  # uncompressed noise, under a checksum that is mended
        start = data.index(b"IDAT")
        end = start + 4 + int.from_bytes(data[start - 4 : start])
        changed[start + 100] ^= 1
        changed[end : end + 4] = zlib.crc32(changed[start:end]).to_bytes(4)
    elif format == "webp":
        changed[data.index(b"VP8 ") + 100] ^= 1
    else:
        changed[-100] ^= 1
    return bytes(changed)


@pytest.mark.parametrize("format", FRAMES)
def test_an_output_is_trusted_until_a_pixel_changes(signing, plain, format):
    data = generate(signing, format).data
    store = AUTHORITY.validate(data, format)
    assert store["validation_state"] == "Trusted"
    assert actions(store) == [CREATED]
    assert b"a secret" not in data
    assert "thumbnail" not in json.dumps(store)
    assert Authority().validate(data, format)["validation_state"] != "Trusted"

    damaged = AUTHORITY.validate(with_a_changed_pixel(data, format), format)
    assert damaged["validation_state"] == "Invalid"
    assert "Hash.mismatch" in damaged["validation_status"][0]["code"]

    signed = OutputFile.parse(data)
    unsigned = OutputFile.parse(generate(plain, format).data)
    assert (signed.is_signed, unsigned.is_signed) == (True, False)
    assert signed.metadata == unsigned.metadata != {}
    assert signed.has_content_of(unsigned)


def test_jobs_and_http_replies_are_signed(signing):
    job = signing.grpc.submit("a", count=2, frames=5)
    assert [state(output.data, "mp4") for output in job.result().outputs] == ["Trusted"] * 2
    reply = signing.http.post("/v1/images/generations", json={"prompt": "a", "frames": 1})
    assert state(base64.b64decode(reply.json()["data"][0]["b64_json"]), "png") == "Trusted"


def test_a_result_that_shows_the_callers_picture_says_that_it_is_an_edit(signing):
    store = AUTHORITY.validate(generate(signing, "mp4", first_frame=small_png()).data, "mp4")
    assert store["validation_state"] == "Trusted"
    assert actions(store) == [CREATED, EDITED]


def test_what_would_be_unsigned_is_refused(signing, tmp_path):
    for call in (signing.grpc.generate, signing.grpc.submit):
        code, message = failure(call, "a", format="safetensors")
        assert code == StatusCode.INVALID_ARGUMENT
        assert "format 'safetensors' cannot hold the content credentials" in message
    with pytest.raises(ValueError, match="would lose its content credentials"):
        generate(signing, "png").save(tmp_path / "a.jpg")


def test_a_certificate_that_expires_while_serving_stops_the_outputs(signing, monkeypatch):
    service = signing.server.service
    past = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    monkeypatch.setattr(service, "signer", replace(service.signer, expires_at=past))
    assert "--sign-cert expired on 2020-01-02" in failure(signing.grpc.generate, "a")[1]


def test_a_job_outlives_the_certificate_that_it_was_accepted_under(tmp_path, caplog):
    settings = AUTHORITY.issue(tmp_path) | {"state_dir": tmp_path / "state"}
    with serving(engine=Gated, **settings) as (service, client, _):
        [denoiser] = service.engines("denoise")
        job = client.submit("wait denoise")
        assert denoiser.waiting.wait(120)
        past = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
        object.__setattr__(service.server.service.signer, "expires_at", past)
        denoiser.gate.set()
        until(lambda: f"{job.id}: INTERNAL" in caplog.text and client.info().queued)
        assert "expired on 2020-01-02" in client.info().notices[-1]
    with serving(**settings) as (_, client, _):
        assert state(client.job(job.id).result().data, "png") == "Trusted"


def test_a_batch_makes_its_unsigned_rows_again(signing, plain, tmp_path):
    (tmp_path / "p.txt").write_text("a\n")

    def run(service):
        command = ["batch", tmp_path / "p.txt", "--out", tmp_path, "--server", service.address]
        result = CliRunner().invoke(app, list(map(str, command)))
        assert result.exit_code == 0, result.output
        return (tmp_path / "000001.mp4").read_bytes()

    assert not is_signed(run(plain))
    signed = run(signing)
    assert state(signed, "mp4") == "Trusted"
    assert run(signing) == run(plain) == signed


def test_a_config_that_signs_is_refused_by_a_server_that_does_not(signing, plain, tmp_path):
    (tmp_path / "c.yaml").write_text("sign_cert: sign.crt\nsign_key: sign.key\n")

    def run(service):
        command = ["generate", "a", "--config", tmp_path / "c.yaml", "-o", tmp_path / "a.mp4"]
        return CliRunner().invoke(app, [*map(str, command), "--server", service.address])

    assert "does not sign its outputs" in run(plain).stderr
    assert not (tmp_path / "a.mp4").exists()
    assert run(signing).exit_code == 0


def test_like_takes_a_signed_file(signing, plain, tmp_path):
    [path] = generate(signing, "mp4", embed_prompt=True).save(tmp_path / "a.mp4")

    def again(service):
        command = ["generate", "--like", path, "-o", tmp_path / "b.mp4", "--json"]
        result = CliRunner().invoke(app, [*map(str, command), "--server", service.address])
        return json.loads(result.stdout)["like"]

    same = {"same_bytes": False, "same_content": True}
    assert again(signing) == same | {"differences": []}
    assert again(plain) == same | {"differences": ["signed: was true, is now false"]}


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: ec.generate_private_key(ec.SECP521R1()),
        lambda: rsa.generate_private_key(65537, 2048),
        ed25519.Ed25519PrivateKey.generate,
    ],
    ids=["p384", "p521", "rsa", "ed25519"],
)
def test_each_kind_of_key_signs(tmp_path, make_key):
    settings = AUTHORITY.issue(tmp_path, make_key())
    with settings["sign_cert"].open("ab") as chain:
        chain.write(AUTHORITY.pem)
    signer = read_signer(load_config(**settings))
    assert state(signer.sign(small_png(), "png"), "png") == "Trusted"
    assert "PRIVATE" not in repr(signer)


def refusal(settings):
    with pytest.raises(ConfigError) as caught:
        read_signer(load_config(**settings))
    return str(caught.value)


def test_a_bad_certificate_is_refused_by_name(tmp_path):
    assert "sign.crt expired on" in refusal(AUTHORITY.issue(tmp_path, days=(-2, -1)))
    assert "sign.crt is not valid until" in refusal(AUTHORITY.issue(tmp_path, days=(1, 2)))
    assert "that C2PA accepts" in refusal(AUTHORITY.issue(tmp_path, purpose=None))
    own = make_certificate(tmp_path)
    assert "self-signed" in refusal({"sign_cert": own["tls_cert"], "sign_key": own["tls_key"]})

    settings = AUTHORITY.issue(tmp_path)
    assert "must be given together" in refusal({"sign_cert": settings["sign_cert"]})
    assert "cannot read --sign-cert" in refusal(settings | {"sign_cert": tmp_path / "none"})
    assert "is not a certificate in PEM" in refusal(settings | {"sign_cert": settings["sign_key"]})
    with settings["sign_cert"].open("ab") as chain:
        chain.write(Authority().pem)
    assert "sign.crt is not a chain" in refusal(settings)


def test_a_bad_key_is_refused_by_name(tmp_path):
    other_curve = ec.generate_private_key(ec.SECP256K1())
    assert "sign.key is not a kind of key" in refusal(AUTHORITY.issue(tmp_path, other_curve))
    settings = AUTHORITY.issue(tmp_path)
    for content, cause in [
        (key_pem(new_key()), "is not the key of the first certificate"),
        (key_pem(new_key(), BestAvailableEncryption(b"password")), "is encrypted"),
        (b"text", "is not a private key in PEM"),
    ]:
        settings["sign_key"].write_bytes(content)
        assert f"sign.key {cause}" in refusal(settings)


def test_the_library_knows_each_setting_that_keeps_it_offline():
    """It ignores a name that it does not know, and refuses a known one with a value of 1.5."""
    c2pa.Settings.from_dict({"verify": {"unknown": 1.5}})
    for section, settings in SETTINGS.items():
        for name in settings:
            with pytest.raises(c2pa.C2paError):
                c2pa.Settings.from_dict({section: {name: 1.5}})


def test_a_missing_library_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "c2pa", None)
    assert "install quadtone[signing]" in refusal(AUTHORITY.issue(tmp_path))
