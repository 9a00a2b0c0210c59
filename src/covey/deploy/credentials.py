"""Reads a party's certificate folder, and builds its TLS context."""

import json
import logging
import os
import ssl
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from covey.errors import SettingsError

logger = logging.getLogger("covey")

FORMAT_VERSION = 1
MANIFEST, KEY, CERTIFICATE = "pki.json", "key.pem", "certificate.pem"
AUTHORITY, REVOKED = "authority.pem", "revoked.crl"
RENEW = "The authority renews it with `covey pki renew`."
_ECDSA = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
"""Signing is deterministic, so that a restarted site repeats its earlier answer exactly."""

Role = Literal["authority", "aggregator", "site"]


def read_manifest(folder: Path, *roles: Role) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        version, role = manifest["format_version"], manifest["role"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        maker = "covey pki request" if roles[0] == "site" else "covey pki init"
        raise SettingsError(
            f"{folder} is not a certificate folder ({getattr(error, 'strerror', error)}). `{maker}` makes one."
        ) from None
    if version != FORMAT_VERSION:
        raise SettingsError(
            f"{folder} has format version {version}, and this Covey reads {FORMAT_VERSION}. Upgrade it."
        )
    if role not in roles:
        raise SettingsError(f"{folder} is the {role}'s certificate folder, and here the {roles[0]}'s is needed.")
    return manifest


def read_certificates(path: Path, fix: str = "Restore it.") -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"Cannot read a certificate from {path}: {getattr(error, 'strerror', 'it holds none')}. {fix}"
        ) from None


def is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def public_bytes(key: Any) -> bytes:
    encoded: bytes = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return encoded


def subject_field(
    signed: x509.Certificate | x509.CertificateSigningRequest, oid: x509.ObjectIdentifier = NameOID.COMMON_NAME
) -> str:
    return "".join(str(attribute.value) for attribute in signed.subject.get_attributes_for_oid(oid))


class CertifiedParty(NamedTuple):
    """The name, role, serial number and expiry in a certificate, all set by the authority."""

    name: str
    role: str
    serial: int
    expires: datetime

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "CertifiedParty":
        name, role = subject_field(certificate), subject_field(certificate, NameOID.ORGANIZATIONAL_UNIT_NAME)
        return cls(name, role, certificate.serial_number, certificate.not_valid_after_utc)


class Credentials:
    """A party's key and certificate, read again for each connection, so that a renewal needs no restart."""

    def __init__(self, folder: str | os.PathLike[str], *roles: Role) -> None:
        self.folder = Path(folder).expanduser()
        read_manifest(self.folder, *roles)
        self.party = self.checked()
        if self.party.expires < datetime.now(UTC) + timedelta(days=14):
            logger.warning("The certificate in %s expires on %s. %s", self.folder, f"{self.party.expires:%F}", RENEW)

    @cached_property
    def authority(self) -> x509.Certificate:
        return read_certificates(self.folder / AUTHORITY)[0]

    def checked(self) -> CertifiedParty:
        """Validates our own certificate. A peer that rejects it just hangs up, which looks like a bad network."""
        path = self.folder / CERTIFICATE
        [certificate, *_] = read_certificates(path, "Have the request signed, and then run `covey pki install`.")
        if not is_issued_by(certificate, self.authority):
            raise SettingsError(f"{path} is from another authority than {self.folder / AUTHORITY}. Request a new one.")
        if (now := datetime.now(UTC)) > certificate.not_valid_after_utc:
            raise SettingsError(f"{path} expired on {certificate.not_valid_after_utc:%F}. {RENEW}")
        if now < certificate.not_valid_before_utc:
            raise SettingsError(
                f"{path} is valid only from {certificate.not_valid_before_utc:%F %R} UTC. Check the clock."
            )
        return CertifiedParty.of(certificate)

    def context(self, *, serving: bool = False) -> ssl.SSLContext:
        """Returns a context for mutual TLS 1.3 that trusts only the federation's authority."""
        self.checked()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.hostname_checks_common_name = False
        context.load_verify_locations(self.folder / AUTHORITY)
        self.load_into(context)
        return context

    def load_into(self, context: ssl.SSLContext) -> None:
        key = self.folder / KEY
        try:
            if key.stat().st_mode & 0o077 and os.name == "posix":
                raise SettingsError(f"Others can read the key {key}. Run: chmod 600 {key}")
            context.load_cert_chain(self.folder / CERTIFICATE, key, password="")
        except OSError as error:
            why = "it is not the certificate's" if isinstance(error, ssl.SSLError) else error.strerror
            raise SettingsError(f"Cannot use the key {key}: {why}. Restore it, or request a new certificate.") from None

    def certificate(self) -> bytes:
        return read_certificates(self.folder / CERTIFICATE)[0].public_bytes(serialization.Encoding.DER)

    def sign(self, message: bytes) -> bytes:
        key = serialization.load_pem_private_key((self.folder / KEY).read_bytes(), None)
        return cast(ec.EllipticCurvePrivateKey, key).sign(message, _ECDSA)

    def is_signed_by(self, site: str, certificate: bytes, signature: bytes, message: bytes) -> bool:
        """Whether the signature is by a key that this federation's authority has certified for that site."""
        try:
            parsed = x509.load_der_x509_certificate(certificate)
            party, key = CertifiedParty.of(parsed), parsed.public_key()
            if not is_issued_by(parsed, self.authority) or not isinstance(key, ec.EllipticCurvePublicKey):
                return False
            key.verify(signature, message, _ECDSA)
        except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm, InvalidSignature):
            return False
        return (party.name, party.role) == (site, "site") and datetime.now(UTC) <= party.expires

    def revoked(self) -> set[int]:
        """Returns the serial numbers in the authority's signed revocation list."""
        path = self.folder / REVOKED
        try:
            crl = x509.load_pem_x509_crl(path.read_bytes())
            if not crl.is_signature_valid(self.authority.public_key()):  # type: ignore[arg-type]
                raise ValueError
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", "it is damaged, or not the authority's")
            raise SettingsError(f"Cannot use {path}: {why}. Copy it from the authority's folder again.") from None
        return {entry.serial_number for entry in crl}
