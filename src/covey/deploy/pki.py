"""A federation's own certificate authority. A site's key never leaves its machine."""

import hashlib
import ipaddress
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.deploy.credentials import (
    AUTHORITY,
    CERTIFICATE,
    FORMAT_VERSION,
    KEY,
    MANIFEST,
    REVOKED,
    CertifiedParty,
    Role,
    is_issued_by,
    public_bytes,
    read_certificates,
    read_manifest,
    subject_field,
)
from covey.errors import SettingsError, StorageError, suggest
from covey.storage.files import StrPath, locked, replace_whole
from covey.storage.folders import is_taken

__all__ = ["fingerprint", "init", "install", "issued", "renew", "request", "revoke", "sign"]


_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS = 3650
_AGGREGATOR = "aggregator"
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def init(authority: StrPath, hosts: Sequence[str], *, days: int = 365) -> Path:
    """Creates an authority, and returns the aggregator's folder inside it. Sites will dial one of `hosts`."""
    folder, hosts = Path(authority).expanduser(), [hosts] if isinstance(hosts, str) else list(hosts)
    _alternative_names(hosts)
    _check_days(days)
    _refuse_taken(folder, KEY, AUTHORITY, MANIFEST, _AGGREGATOR, "issued")
    key = _create_key(folder)
    name = _subject("Covey authority " + _fingerprint(key.public_key())[:9], "authority")
    certificate = (
        _builder(name, name, key.public_key(), _AUTHORITY_DAYS, "key_cert_sign", "crl_sign")
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    aggregator_key = _public_pem(_create_key(folder / _AGGREGATOR).public_key())
    for party_folder in (folder, folder / _AGGREGATOR):
        _write(party_folder / AUTHORITY, certificate.public_bytes(_PEM))
    _write_manifest(folder / _AGGREGATOR, "aggregator")
    _write_manifest(folder, "authority", hosts=hosts, aggregator_key=aggregator_key, issued=[])
    renew(folder, days=days)
    return folder / _AGGREGATOR


def request(name: str | int, identity: StrPath) -> Path:
    """Makes a site's key in a new folder, and returns the request to send to the authority."""
    folder, subject = Path(identity).expanduser(), _subject(_checked_name(str(name)), "site")
    path = folder / f"{quote(str(name), safe='')}.csr"
    _refuse_taken(folder, KEY, AUTHORITY, MANIFEST, CERTIFICATE, path.name)
    csr = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(_create_key(folder), hashes.SHA256())
    _write(path, csr.public_bytes(_PEM))
    _write_manifest(folder, "site")
    return path


def fingerprint(path: StrPath) -> tuple[str, str]:
    """Returns the name and the fingerprint of a request, or of the authority behind a certificate."""
    file = Path(path).expanduser()
    signed = _read_request(file) if file.suffix == ".csr" else read_certificates(file, "Get it again.")[-1]
    name = subject_field(signed)
    return _checked_name(name), _fingerprint(signed.public_key(), name)


def sign(authority: StrPath, request: StrPath, fingerprint: str, *, days: int = 365) -> Path:
    """Certifies a site, whose operator has told you `fingerprint` out of band. Returns the file to send back."""
    csr = _read_request(Path(request).expanduser())
    name = _checked_name(subject_field(csr))
    _check_fingerprint(fingerprint, _fingerprint(csr.public_key(), name), request)
    with _Authority.opened(authority) as ca:
        if any(public_bytes(known) != public_bytes(csr.public_key()) for known in ca.keys_of(name)):
            raise SettingsError(f"{name!r} is certified with another key. Revoke it first, or choose another name.")
        return ca.certify_site(name, csr.public_key(), days)


def install(identity: StrPath, certificate: StrPath, fingerprint: str | None = None) -> CertifiedParty:
    """Puts a signed or renewed certificate in a site's folder. The first time, `fingerprint` is the authority's."""
    folder, file = Path(identity).expanduser(), Path(certificate).expanduser()
    read_manifest(folder, "site")
    chain = read_certificates(file, "Get it again.")
    leaf, authority = chain[0], chain[-1]
    has_our_key = public_bytes(leaf.public_key()) == public_bytes(_read_key(folder).public_key())
    if not (has_our_key and is_issued_by(leaf, authority)):
        raise SettingsError(f"{file} is not a certificate for the key in {folder}. Have that folder's request signed.")
    if not (folder / AUTHORITY).exists():
        _check_fingerprint(fingerprint or "", _fingerprint(authority.public_key(), subject_field(authority)), file)
    elif read_certificates(folder / AUTHORITY) != [authority]:
        raise SettingsError(
            f"{file} is from another authority than {folder} trusts. Make a new request in a new folder."
        )
    _write(folder / AUTHORITY, authority.public_bytes(_PEM))
    _write(folder / CERTIFICATE, leaf.public_bytes(_PEM))
    return CertifiedParty.of(leaf)


def renew(authority: StrPath, site: str | int | None = None, *, days: int = 365, hosts: Sequence[str] = ()) -> Path:
    """Issues a new certificate for a site's key; or without a site for the aggregator, with new `hosts` if any."""
    with _Authority.opened(authority) as ca:
        if site is None:
            return ca.certify_aggregator(hosts, days)
        if hosts:
            raise SettingsError("A site only dials out, so it has no host. Leave that out.")
        return ca.certify_site(str(site), ca.keys_of(ca.require_certified(str(site)))[-1], days)


def revoke(authority: StrPath, site: str | int) -> Path:
    """Revokes all of a site's certificates. Returns the revocation list, which a running aggregator reloads."""
    with _Authority.opened(authority) as ca:
        name = ca.require_certified(str(site))
        for entry in ca.manifest["issued"]:
            entry["revoked"] = entry["revoked"] or (datetime.now(UTC).isoformat() if entry["name"] == name else None)
        return ca.save()


def issued(authority: StrPath) -> list[dict[str, Any]]:
    """Returns each site's certificates: `name`, `serial`, when it `expires`, and when it was `revoked`."""
    entries = read_manifest(Path(authority).expanduser(), "authority")["issued"]
    return [{name: value for name, value in entry.items() if name != "key"} for entry in entries]


class _Authority:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest, self._key = folder, read_manifest(folder, "authority"), _read_key(folder)
        [self._certificate] = read_certificates(folder / AUTHORITY)

    @classmethod
    @contextmanager
    def opened(cls, place: StrPath) -> Iterator["_Authority"]:
        read_manifest(folder := Path(place).expanduser(), "authority")
        with locked(folder.resolve()):
            yield cls(folder)

    def keys_of(self, name: str) -> list[Any]:
        entries = (entry for entry in self.manifest["issued"] if entry["name"] == name and not entry["revoked"])
        return [serialization.load_pem_public_key(entry["key"].encode()) for entry in entries]

    def require_certified(self, name: str) -> str:
        if not self.keys_of(name):
            known = {entry["name"] for entry in self.manifest["issued"]}
            fix = "It is revoked, and comes back only with a new request." if name in known else suggest(name, known)
            raise SettingsError(f"The authority has no valid certificate for {name!r}. {fix}")
        return name

    def certify_site(self, name: str, key: Any, days: int) -> Path:
        text = _public_pem(key)
        if any(entry["revoked"] and entry["key"] == text for entry in self.manifest["issued"]):
            raise SettingsError("This key has been revoked. The site must make a new request in a new folder.")
        certificate = self._certified(name, "site", key, days, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))
        expires, serial = certificate.not_valid_after_utc.isoformat(), f"{certificate.serial_number:x}"
        self.manifest["issued"].append(
            {"name": name, "serial": serial, "expires": expires, "revoked": None, "key": text}
        )
        self.save()  # first, so that no certificate exists that could not be revoked
        path = self.folder / "issued" / f"{quote(name, safe='')}.crt"
        _write(path, certificate.public_bytes(_PEM) + self._certificate.public_bytes(_PEM))
        return path

    def certify_aggregator(self, hosts: Sequence[str], days: int) -> Path:
        self.manifest["hosts"] = list(hosts or self.manifest["hosts"])
        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        key = serialization.load_pem_public_key(self.manifest["aggregator_key"].encode())
        certificate = self._certified(
            _AGGREGATOR, "aggregator", key, days, uses, _alternative_names(self.manifest["hosts"])
        )
        _write(path := self.folder / _AGGREGATOR / CERTIFICATE, certificate.public_bytes(_PEM))
        self.save()
        return path

    def save(self) -> Path:
        """Saves the revocation list and then the records, so that the records never claim more than the list."""
        builder = x509.CertificateRevocationListBuilder(
            self._certificate.subject, datetime.now(UTC), self._certificate.not_valid_after_utc
        )
        for entry in (issued for issued in self.manifest["issued"] if issued["revoked"]):
            revoked = x509.RevokedCertificateBuilder(int(entry["serial"], 16), datetime.fromisoformat(entry["revoked"]))
            builder = builder.add_revoked_certificate(revoked.build())
        _write(path := self.folder / _AGGREGATOR / REVOKED, builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        _write_manifest(self.folder, **self.manifest)
        return path

    def _certified(
        self, name: str, role: Role, key: Any, days: int, *extensions: x509.ExtensionType
    ) -> x509.Certificate:
        """Signs a certificate. Only a request's name and key are used, so a site cannot ask to be a server."""
        _check_days(days)
        builder = _builder(_subject(name, role), self._certificate.subject, key, days, "digital_signature")
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        for extension in (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), *extensions):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256())


def _builder(subject: x509.Name, issuer: x509.Name, key: Any, days: int, *uses: str) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    start, end = now - timedelta(days=1), now + timedelta(days=days)  # a day early, for clock skew
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)
        .add_extension(x509.KeyUsage(**{use: use in uses for use in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _subject(name: str, role: Role) -> x509.Name:
    parts = (NameOID.ORGANIZATIONAL_UNIT_NAME, role), (NameOID.COMMON_NAME, name)
    return x509.Name([x509.NameAttribute(*part) for part in parts])


def _alternative_names(hosts: Sequence[str]) -> x509.SubjectAlternativeName:
    names: list[x509.GeneralName] = []
    for host in hosts or [""]:
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            if not re.fullmatch(r"(?a)[\w-]{1,63}(\.[\w-]{1,63})*", host):
                raise SettingsError(
                    f"{host!r} is not a host. Give the name or address that sites dial, without https:// or a port."
                ) from None
            names.append(x509.DNSName(host))
    return x509.SubjectAlternativeName(names)


def _checked_name(name: str) -> str:
    if not (name.isprintable() and 0 < len(name.encode()) <= 64 and name == name.strip()):
        raise SettingsError(f"{name[:80]!r} cannot name a site. Use up to 64 bytes of printable text.")
    return name


def _check_days(days: int) -> None:
    if not 1 <= days <= _AUTHORITY_DAYS:
        raise SettingsError(f"A certificate lasts from 1 to {_AUTHORITY_DAYS} days, not {days}.")


def _fingerprint(key: Any, name: str = "") -> str:
    return hashlib.sha256(public_bytes(key) + name.encode()).digest()[:20].hex("-", 2)


def _check_fingerprint(expected: str, actual: str, file: StrPath) -> None:
    if re.sub(r"[\s:-]", "", expected).lower() != actual.replace("-", ""):
        raise SettingsError(
            f"The fingerprint of {file} is not the one given. Compare it with its sender again, by another way than "
            "the file came. If it still differs, the file was changed on the way."
        )


def _read_request(path: Path) -> x509.CertificateSigningRequest:
    try:
        csr = x509.load_pem_x509_csr(path.read_bytes())
        if not csr.is_signature_valid or not isinstance(csr.public_key(), ec.EllipticCurvePublicKey):
            raise ValueError
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", "it is not a valid request with an elliptic-curve key")
        raise SettingsError(f"Cannot read {path}: {why}. `covey pki request` makes one.") from None
    return csr


def _refuse_taken(folder: Path, *names: str) -> None:
    """Raises if any of these names exists already, since a certificate folder is only made once."""
    for name in names:
        if is_taken(folder / name):
            raise SettingsError(
                f"{folder} holds {'a key' if name == KEY else name} already, and it is left as it is. "
                "Name another, with --identity or --authority."
            )


def _create_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    _write(folder / KEY, pem, private=True)
    return key


def _read_key(folder: Path) -> Any:
    try:
        return serialization.load_pem_private_key((folder / KEY).read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(
            f"Cannot read {folder / KEY}: {getattr(error, 'strerror', 'it is damaged')}. Restore it."
        ) from None


def _public_pem(key: Any) -> str:
    return str(key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode())


def _write_manifest(folder: Path, role: Role, **more: Any) -> None:
    _write(folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, "role": role, **more}, indent=2).encode())


def _write(path: Path, content: bytes, *, private: bool = False) -> None:
    try:
        path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        replace_whole(path, content, private=private)
    except OSError as error:
        raise StorageError(f"Could not write {path}: {error.strerror}. Fix that, and run the same again.") from None
