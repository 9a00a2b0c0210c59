"""A site's HTTPS connection to the aggregator, and its retry policy."""

import json
import logging
import random
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError

from covey.deploy.credentials import Credentials
from covey.deploy.protocol import JSON_BYTES, ROOT, Refusal
from covey.deploy.wire import DamagedMessage, MalformedMessage, Message
from covey.errors import RunError, SettingsError, printable

logger = logging.getLogger("covey")

T = TypeVar("T")

_STREAMED = {"preload_content": False, "decode_content": False, "enforce_content_length": False}
_TIMEOUT, _POLL_TIMEOUT = 120, 15
"""A poll gets a heartbeat every second, so it can time out early. TCP alone is slow to recover from an outage."""
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0
_WRONG_HOST = (62, 64)
"""OpenSSL's codes for a host name mismatch and an IP address mismatch."""


class Connection:
    def __init__(self, url: str, credentials: Credentials, proxy: str | None, patience: float) -> None:
        address = _parse(url, "https", "the aggregator")
        self._url, self._credentials, self._patience = f"https://{address.netloc}", credentials, patience
        host = address.host or ""
        if proxy is None and host not in ("localhost", "127.0.0.1", "[::1]") and not urllib.request.proxy_bypass(host):
            proxy = urllib.request.getproxies().get("https")
        self._proxy = _parse(proxy, "http", "the proxy") if proxy else None
        self._pool: urllib3.HTTPConnectionPool | None = None
        self.headers: dict[str, str] = {}

    def with_retries(self, attempt: Callable[[], T]) -> T:
        """Retries transient failures for `patience` seconds, first at once, since proxies drop idle connections.

        `urllib3.Retry` limits attempts rather than time, and does not cover a download that is cut or damaged midway.
        """
        began, wait, reported = None, 0.0, None
        while True:
            try:
                result = attempt()
            except (OSError, HTTPException, HTTPError, DamagedMessage, Refusal) as error:
                # A connection presents the certificate that it began with, which may have been renewed since.
                may_be_renewed = isinstance(error, Refusal) and error.code == "expired" and not wait
                if isinstance(error, Refusal) and error.status != 408 and error.status < 500 and not may_be_renewed:
                    raise
                self._raise_if_permanent(error)
                began, why = began or time.monotonic(), str(getattr(error, "strerror", None) or error).rstrip(".")
                if time.monotonic() - began >= self._patience:
                    waited = f" for {self._patience:g} seconds" if self._patience else ""
                    raise RunError(
                        f"{self._url} has not answered{waited}: {why}. Check the address, and that the aggregator runs."
                    ) from None
                if wait and why != reported:
                    reported = why
                    logger.warning("%s: %s. Trying again for up to %g seconds.", self._url, why, self._patience)
                time.sleep(wait * random.SystemRandom().uniform(0.5, 1))
                wait = min(_LONGEST_WAIT, 2 * wait or _FIRST_WAIT)
            else:
                if reported:
                    logger.info("%s answers again.", self._url)
                return result

    def ask_with_retries(self, method: str, path: str, body: bytes = b"", most: int = JSON_BYTES) -> bytes:
        return self.with_retries(lambda: self.ask(method, path, body, most))

    def ask(self, method: str, path: str, body: bytes | Message = b"", most: int = JSON_BYTES) -> bytes:
        with self.opened(method, path, body) as response:
            content = response.read(most + 1)
            if len(content) > most:
                raise MalformedMessage(f"an answer of more than {most:,} bytes")
            if response.length_remaining:
                raise DamagedMessage("the answer was cut short")
            return content

    @contextmanager
    def opened(self, method: str, path: str, body: bytes | Message = b"") -> Iterator[urllib3.BaseHTTPResponse]:
        """Yields a successful response as a stream. Any other status raises `Refusal`."""
        pool = self._pool = self._pool or self._connect()
        pieces, length = (body.pieces, body.nbytes) if isinstance(body, Message) else ([body], len(body))
        headers = self.headers | {"Content-Length": str(length)}
        options = {**_STREAMED, "redirect": False, "timeout": _POLL_TIMEOUT if path == "/task" else _TIMEOUT}
        try:
            with pool.urlopen(method, ROOT + path, pieces, headers, **options) as response:  # type: ignore[arg-type]
                if response.status != 200:
                    raise _refusal(response)
                yield response
                if response.read(1):
                    raise MalformedMessage("an answer goes on after its end")
        except BaseException as error:
            self.close()
            # Messages quote the socket's or TLS's error, which urllib3 wraps.
            while isinstance(error, HTTPError) and isinstance(cause := error.__cause__ or error.args[-1], Exception):
                error = cause
            raise error

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def _connect(self) -> urllib3.HTTPConnectionPool:
        options: dict[str, Any] = {"ssl_context": self._credentials.context(), "retries": False}
        if self._proxy is None:
            return urllib3.connection_from_url(self._url, **options)
        login = urllib3.make_headers(proxy_basic_auth=self._proxy.auth and unquote(self._proxy.auth, "latin-1"))
        return urllib3.ProxyManager(self._proxy.url, proxy_headers=login, **options).connection_from_url(self._url)

    def _raise_if_permanent(self, error: Exception) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            fix = (
                "Dial a host that its certificate names, or have that renewed with this one."
                if error.verify_code in _WRONG_HOST
                else f"It has no valid aggregator's certificate from the authority in {self._credentials.folder}."
            )
            raise SettingsError(f"{self._url} is not trusted: {error.verify_message.rstrip('.')}. {fix}") from None
        reason = str(getattr(error, "reason", "")) if isinstance(error, ssl.SSLError) else ""
        if ("ALERT" in reason and "MAC" not in reason) or reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise SettingsError(f"TLS with {self._url} failed ({reason}). Check the port, and both certificates.")
        if str(error).startswith("Tunnel connection failed: 4") and "408" not in str(error):
            raise SettingsError(f"The proxy refuses {self._url}. {error}. Check its rules and your password.")


@contextmanager
def protocol_errors() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise SettingsError(f"The aggregator refused the request. {refusal.reason}") from None
    except (MalformedMessage, json.JSONDecodeError) as error:
        raise RunError(
            f"The aggregator does not follow the protocol: {error}. Use one version of Covey on both."
        ) from None


def _parse(url: str, scheme: str, what: str) -> urllib3.util.Url:
    with suppress(ValueError):
        parts = urllib3.util.parse_url(url if "://" in url else f"{scheme}://{url}")
        is_bare = parts.request_uri == "/" and (scheme == "http" or not parts.auth)
        if parts.scheme == scheme and parts.host and parts.port != 0 and is_bare and " " not in url:
            return parts
    hint = " There is no mode without TLS." if scheme == "https" and url.startswith("http:") else ""
    raise SettingsError(f"The address of {what} should look like {scheme}://host:port.{hint}")


def _refusal(response: urllib3.BaseHTTPResponse) -> Refusal:
    code, reason = "protocol", f"HTTP status {response.status}"
    with suppress(ValueError, KeyError, TypeError):
        body = json.loads(response.read(JSON_BYTES))
        code, reason = str(body["code"]), str(body["reason"])
    return Refusal(response.status, code, printable(reason))
