"""Access control. TLS has already refused certificates that had expired, or that the authority did not issue."""

import functools
import logging
from datetime import UTC, datetime

from cryptography import x509

from covey.deploy.credentials import CERTIFICATE, RENEW, REVOKED, CertifiedParty, Credentials
from covey.deploy.protocol import Refusal
from covey.errors import SettingsError
from covey.storage.files import change_stamp

logger = logging.getLogger("covey")


class AccessControl:
    """Checks revocation and expiry at each request, since a connection may outlast its certificate."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._stamps: object = None
        self.context, self.revoked = credentials.context(serving=True), credentials.revoked()

    def admit(self, certificate: bytes) -> CertifiedParty:
        party = _party(certificate)
        if party.serial in self.revoked:
            raise Refusal(403, "revoked", "Its certificate has been revoked.")
        if party.expires < datetime.now(UTC):
            raise Refusal(403, "expired", f"Its certificate expired on {party.expires:%F}. {RENEW}")
        return party

    def name(self, certificate: bytes) -> str:
        return _party(certificate).name

    def refresh(self) -> None:
        """Reloads the revocation list and the server's certificate if they changed. A revocation is never undone."""
        try:
            stamps: object = [change_stamp(self._credentials.folder / name) for name in (REVOKED, CERTIFICATE)]
        except OSError:
            stamps = "missing"
        if stamps != self._stamps:
            self._stamps = stamps
            try:
                self.revoked |= self._credentials.revoked()
                self._credentials.context(serving=True)  # a failed load would break the context in use
                self._credentials.load_into(self.context)
            except SettingsError as error:
                logger.warning("%s Until then the aggregator uses the files that it loaded before.", error)


@functools.lru_cache(maxsize=1024)
def _party(certificate: bytes) -> CertifiedParty:
    return CertifiedParty.of(x509.load_der_x509_certificate(certificate))
