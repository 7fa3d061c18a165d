"""A certificate authority for tests, and c2pa-python's verdict on a signed file."""

import datetime
import io
import json

import c2pa
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

MEDIA_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp", "mp4": "video/mp4"}
DAY = datetime.timedelta(days=1)


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key, encryption=None):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption or NoEncryption())


class Authority:
    def __init__(self):
        self._key = new_key()
        self._name = x509.Name.from_rfc4514_string("CN=Test CA,O=Tests")
        builder = self._builder(self._name, self._key, is_authority=True, days=(-9, 9))
        self.pem = builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def issue(self, folder, key=None, days=(-1, 1), purpose=ExtendedKeyUsageOID.EMAIL_PROTECTION):
        """Write a certificate and its key, and return the settings that name them."""
        key = key or new_key()
        name = x509.Name.from_rfc4514_string("CN=Signer,O=Tests")
        builder = self._builder(name, key, is_authority=False, days=days)
        if purpose:
            builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), False)
        certificate = builder.sign(self._key, hashes.SHA256())
        (folder / "sign.crt").write_bytes(certificate.public_bytes(Encoding.PEM))
        (folder / "sign.key").write_bytes(key_pem(key))
        return {"sign_cert": folder / "sign.crt", "sign_key": folder / "sign.key"}

    def validate(self, data, format):
        """The manifest store, as read offline by someone who trusts only this authority."""
        settings = {
            "core": {"allowed_network_hosts": []},
            "verify": {"ocsp_fetch": False, "remote_manifest_fetch": False},
            "trust": {"trust_anchors": self.pem.decode()},
        }
        with (
            c2pa.Context.from_dict(settings) as context,
            c2pa.Reader(MEDIA_TYPES[format], io.BytesIO(data), context=context) as reader,
        ):
            return json.loads(reader.json())

    def _builder(self, name, key, is_authority, days):
        now = datetime.datetime.now(datetime.UTC)
        start, end = (now + count * DAY for count in days)
        builder = x509.CertificateBuilder(
            self._name, name, key.public_key(), x509.random_serial_number(), start, end
        )
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_authority,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            builder.add_extension(x509.BasicConstraints(is_authority, None), True)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, False)
        )
