"""Admits each request by its certificate, and turns errors into refusals that the audit log notes."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from covey.deploy import wire
from covey.deploy.aggregator.access import AccessControl
from covey.deploy.aggregator.audit import Audit
from covey.deploy.credentials import CertifiedParty
from covey.deploy.protocol import ROOT, VERSION, Refusal
from covey.errors import StorageError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CERTIFICATE = web.RequestKey("certificate", bytes)
_TRANSFER_ERRORS = (EOFError, TimeoutError, ConnectionError, HttpProcessingError, web.RequestPayloadError)


class Guard:
    def __init__(self, access: AccessControl, audit: Audit, sites: Collection[str], serving: str) -> None:
        """`serving` says what the aggregator is doing, for a site that has come for something else."""
        self._access, self._audit, self._sites, self._serving = access, audit, sites, serving

    def application(self, routes: Iterable[web.RouteDef], most_bytes: int) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=most_bytes)
        application.add_routes(routes)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Admits the caller before any of the body is read, and turns errors into refusals."""
        tls = request.get_extra_info("ssl_object")
        if tls is None:  # it has hung up already
            raise web.HTTPForbidden
        request[_CERTIFICATE] = tls.getpeercert(binary_form=True)
        try:
            try:
                self._access.refresh()
                self.party(request)
                return await handler(request)
            except web.HTTPException as error:
                raise Refusal(error.status, "protocol", self._unknown(request, error)) from None
            except wire.MalformedMessage as error:
                raise Refusal(400, "malformed", f"Its message is malformed: {error}.") from None
            except (wire.DamagedMessage, *_TRANSFER_ERRORS) as error:
                raise Refusal(408, "damaged", f"Its transfer failed: {str(error) or 'it fell silent'}.") from None
            except (OSError, StorageError) as error:
                raise Refusal(507, "storage", f"The aggregator cannot store it: {error}") from None
        except Refusal as refusal:
            if refusal.code not in ("session", "outdated", "left"):
                with suppress(StorageError):
                    self._audit.refusal(self._access.name(request[_CERTIFICATE]), refusal.code, refusal.reason)
            return web.json_response({"code": refusal.code, "reason": refusal.reason}, status=refusal.status)

    def party(self, request: web.Request) -> CertifiedParty:
        party = self._access.admit(request[_CERTIFICATE])
        if party.role != "aggregator" and (party.role != "site" or party.name not in self._sites):
            raise Refusal(403, "unknown", f"The aggregator's plan has no site {party.name!r}.")
        return party

    def site(self, request: web.Request) -> CertifiedParty:
        if (party := self.party(request)).role != "site":
            raise Refusal(403, "unknown", "Only a site's certificate can take part.")
        return party

    def _unknown(self, request: web.Request, error: web.HTTPException) -> str:
        if not request.path.startswith(f"{ROOT}/"):
            theirs = request.path.strip("/").partition("/")[0].removeprefix("v")[:10]
            return f"It speaks version {theirs} of the protocol, and the aggregator {VERSION}. Use one Covey on both."
        return f"The aggregator is {self._serving}." if error.status == 404 else f"{error.reason}."
