"""The two sides of `covey stats`: the aggregator gathers the summaries, and each site sends its own."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import tomli_w
from aiohttp import web

from covey.config.federation import Federation
from covey.config.text import assigned
from covey.deploy.aggregator.access import AccessControl
from covey.deploy.aggregator.audit import Audit
from covey.deploy.aggregator.guard import Guard
from covey.deploy.aggregator.listener import Listener, bound
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan, differences
from covey.deploy.protocol import ROOT, JsonMessage, Refusal
from covey.deploy.site.connection import Connection, protocol_errors
from covey.deploy.site.policy import Policy
from covey.deploy.site.row_checks import check_rows
from covey.deploy.statistics import page
from covey.deploy.statistics.pooling import FILLED, completed, with_common_names
from covey.deploy.statistics.summary import Summary, summarize, terms_of
from covey.deploy.wire import MalformedMessage
from covey.errors import CoveyError, DataError, SettingsError, listed, printable
from covey.runtime.interrupts import Interrupts
from covey.storage.files import StrPath
from covey.storage.folders import is_taken, write_signed, write_whole

logger = logging.getLogger("covey")

PAGE, AUDIT = "stats.html", "stats.audit.jsonl"
_MOST_BYTES = 2**24
_POLL_SECONDS, _REPLY_SECONDS = 10, 30


class _Reply(JsonMessage):
    """Empty while the aggregator still waits for other sites."""

    settings: dict[str, Any] | None = None
    error: str | None = None


def gather_stats(
    draft: StrPath,
    out: StrPath = "plan.toml",
    *,
    identity: StrPath = "authority/aggregator",
    host: str = "",
    port: int = 8443,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
) -> Path:
    """Waits for the sites' summaries, and writes the complete plan to `out` and `stats.html` beside it."""
    plan, target = _draft(draft, overrides), _unused_path(out, overwrite)
    access, listener = AccessControl(Credentials(identity, "aggregator")), Listener()
    with Interrupts().handled(), bound(host, port) as socket:
        audit = Audit(target.with_name(AUDIT))
        gathering = _Gathering(
            plan, Guard(access, audit, plan.sites, "gathering statistics, for `covey stats --join`"), audit
        )
        with listener.serving(gathering.application(), access.context, socket, audit.failed_handshake):
            logger.info(
                "Listening on port %d for the statistics of %s.", socket.getsockname()[1], ", ".join(plan.sites)
            )
            summaries = with_common_names(listener.wait(gathering.gathered()))
            try:
                settings = _write_page_and_plan(plan, summaries, target)
            except CoveyError:
                listener.wait(
                    gathering.tell(_Reply(error="It could not complete the plan. Its operator has the reason."))
                )
                raise
            listener.wait(gathering.tell(_Reply(settings=settings)))
    return target


def send_stats(
    url: str,
    draft: StrPath,
    data: Any,
    out: StrPath = "plan.toml",
    *,
    identity: StrPath = "identity",
    policy: Policy | StrPath | None = None,
    overrides: Iterable[str] = (),
    proxy: str | None = None,
    patience: float = 3600.0,
    overwrite: bool = False,
) -> Path:
    """Sends this site's summary, writes its copy of the complete plan to `out`, and checks its rows against that."""
    plan, target, credentials = _draft(draft, overrides), _unused_path(out, overwrite), Credentials(identity, "site")
    name = credentials.party.name
    with (
        Interrupts().handled(),
        closing(Connection(url, credentials, proxy, patience)) as connection,
        protocol_errors(),
    ):
        body = summarize(plan, plan.site_id(name), data, Policy.of(policy).min_count).model_dump_json().encode()
        logger.info("Sending the statistics of %r, and waiting for the other sites'.", name)
        reply = _Reply()
        while reply.settings is None:  # each request has the summary, so an aggregator that restarts gets it again
            reply = _Reply.parse(connection.ask_with_retries("POST", "/stats", body, _MOST_BYTES))
            if reply.error:
                raise DataError(f"The aggregator has this site's statistics. {printable(reply.error)}")
        if others := reply.settings.keys() - FILLED:
            raise MalformedMessage(f"it would set {min(others)[:60]!r}")
    stated = plan.table["federation"].get("statistics", "private")
    _write_plan(plan, reply.settings | {"federation.statistics": stated}, target)
    site_plan = Plan(target).for_site(name, data)
    check_rows(site_plan, site_plan.sites[name])
    return target


def preview_stats(
    draft: StrPath,
    data: Any,
    *,
    identity: StrPath = "identity",
    policy: Policy | StrPath | None = None,
    overrides: Iterable[str] = (),
) -> Summary:
    """Returns what `send_stats` would send, and sends nothing. The site's name decides which rows it holds out."""
    plan = Plan(draft, overrides)
    return summarize(plan, plan.site_id(Credentials(identity, "site").party.name), data, Policy.of(policy).min_count)


def _draft(path: StrPath, overrides: Iterable[str]) -> Plan:
    plan = Plan(path, overrides)
    if plan.sites and plan.table.get("privacy") and plan.table["federation"].get("statistics") != "public":
        raise SettingsError(
            f"{plan.path} is private, and epsilon would not cover the sites' statistics. State the preprocessing from "
            'public data, or if those statistics may be public, declare federation.statistics = "public".'
        )
    return plan


def _unused_path(out: StrPath, overwrite: bool) -> Path:
    if is_taken(target := Path(out).expanduser()) and not overwrite:
        raise SettingsError(f"{target} exists. Name another with --out, or replace it with --overwrite.")
    return target


def _write_page_and_plan(plan: Plan, summaries: Mapping[str, Summary], target: Path) -> dict[str, Any]:
    """Writes both files, and returns the settings. The page comes first, since it shows why a plan may fail."""
    label = plan.table.get("task", {}).get("label", plan.source.label)
    absent = [site for site in plan.sites if site not in summaries]
    large, title = page.differences(summaries, label), f"Statistics for {plan.path.stem}"
    write_signed({target.with_name(PAGE): page.as_page(summaries, label, large, title, absent)})
    for column, site, what in large[:20]:
        logger.warning("%s", printable(f"At {site}, {column!r} {what}."))
    logger.info("Wrote %s, with %d large differences.", target.with_name(PAGE), len(large))
    settings = completed(plan, summaries)
    _write_plan(plan, settings, target)
    return settings


def _write_plan(plan: Plan, settings: Mapping[str, Any], target: Path) -> None:
    table = assigned(plan.table, ((name.split("."), value) for name, value in settings.items()))
    write_whole(target, tomli_w.dumps(table).encode())


class _Gathering:
    def __init__(self, plan: Plan, guard: Guard, audit: Audit) -> None:
        self._guard, self._audit, self._sites = guard, audit, list(plan.sites)
        self._terms = json.loads(json.dumps(terms_of(plan)))
        self._federation, self._changed = Federation(**plan.table["federation"]), asyncio.Condition()
        self._summaries: dict[str, Summary] = {}
        self._reply: _Reply | None = None
        self._told: set[str] = set()

    def application(self) -> web.Application:
        return self._guard.application([web.post(f"{ROOT}/stats", self._receive)], _MOST_BYTES)

    async def gathered(self) -> dict[str, Summary]:
        """Waits for all sites, or past the deadline for a quorum. The deadline counts from the first summary."""
        await self._until(lambda: bool(self._summaries))
        await self._until(lambda: len(self._summaries) == len(self._sites), self._federation.deadline)
        await self._until(lambda: len(self._summaries) >= (self._federation.quorum or 1))
        if absent := [site for site in self._sites if site not in self._summaries]:
            logger.warning("Going on without the %s, which will need a copy of the plan.", listed("site", absent))
        return {site: self._summaries[site] for site in self._sites if site in self._summaries}

    async def tell(self, reply: _Reply) -> None:
        async with self._changed:
            self._reply = reply
            self._changed.notify_all()
        await self._until(lambda: self._told >= self._summaries.keys(), _REPLY_SECONDS)

    async def _until(self, holds: Callable[[], bool], seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(holds)

    async def _receive(self, request: web.Request) -> web.StreamResponse:
        site = self._guard.site(request).name
        async with asyncio.timeout(120):
            summary = Summary.parse(await request.read())
        if mismatches := differences(summary.terms, self._terms):
            raise Refusal(409, "plan", f"Its draft is not the aggregator's: {'; '.join(mismatches[:3])}. Use the same.")
        async with self._changed:
            if self._summaries.get(site) != summary:
                self._audit.note("statistics", site=site, address=request.remote, rows=summary.rows)
                logger.info("Received the statistics of %r.", site)
            self._summaries[site] = summary
            self._changed.notify_all()
        await self._until(lambda: self._reply is not None, _POLL_SECONDS)
        response = web.json_response((reply := self._reply or _Reply()).model_dump())
        await response.prepare(request)
        await response.write_eof()
        if reply is self._reply:
            async with self._changed:
                self._told.add(site)
                self._changed.notify_all()
        return response
