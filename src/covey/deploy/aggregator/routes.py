"""The aggregator's HTTP routes."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from aiohttp import web
from xxhash import xxh3_64

from covey.deploy import wire
from covey.deploy.aggregator.access import AccessControl
from covey.deploy.aggregator.answers import Receipt
from covey.deploy.aggregator.downloads import ModelSnapshot
from covey.deploy.aggregator.guard import Guard
from covey.deploy.aggregator.task_queue import TaskQueue
from covey.deploy.aggregator.upload_checks import UploadChecks
from covey.deploy.plan import differences, digest
from covey.deploy.protocol import (
    HEARTBEAT_SECONDS,
    JSON_BYTES,
    ROOT,
    SESSION,
    JoinRequest,
    LeaveRequest,
    Refusal,
    SiteTask,
    library_versions,
    other_versions,
)

logger = logging.getLogger("covey")

_POLL_SECONDS = 30
_WRITE_BYTES = 2**18
"""The size of one write. TLS copies its input several times, so it should fit in a core's cache."""
_SILENT_SECONDS = 120
"""A transfer times out after this long without a chunk. The site may try again."""


class Routes:
    def __init__(
        self,
        queue: TaskQueue,
        access: AccessControl,
        checks: UploadChecks,
        terms: Mapping[str, Any],
        rounds: int,
        *,
        is_private: bool,
    ) -> None:
        self._is_private = is_private
        """In a private run the cohort is secret, so a site is told only about itself."""
        self._queue, self._access, self._checks, self._terms = queue, access, checks, terms
        self._rounds, self._sessions = rounds, {site: secrets.token_hex(16) for site in queue.sites}
        self._transfers: dict[str, asyncio.Task[Any] | None] = {}
        self._guard = Guard(access, queue.audit, self._sessions, "running a plan, which `covey join` takes part in")
        self._versions = library_versions()
        self.snapshots: Mapping[int, ModelSnapshot] = {}
        """The newest model, and any older one that a site's task is for."""

    def application(self) -> web.Application:
        routes = [
            web.get(f"{ROOT}/status", self._status),
            web.post(f"{ROOT}/join", self._join),
            web.post(f"{ROOT}/leave", self._leave),
            web.get(f"{ROOT}/task", self._task),
            web.get(ROOT + r"/model/{round:\d{1,12}}", self._model),
            web.get(ROOT + "/result/{task}", self._is_wanted),
            web.put(ROOT + "/result/{task}", self._result),
        ]
        return self._guard.application(routes, JSON_BYTES)

    def _site(self, request: web.Request, *, has_joined: bool = True) -> str:
        site = self._guard.site(request).name
        if has_joined and request.headers.get(SESSION) != self._sessions[site]:
            raise Refusal(428, "session", "It has not joined since the aggregator started.")
        self._queue.seen[site] = time.monotonic()
        return site

    def _begin_transfer(self, site: str) -> None:
        """Cancels the site's previous transfer, which can only be stuck on a connection that it has abandoned."""
        if (older := self._transfers.get(site)) and not older.done() and older is not asyncio.current_task():
            older.cancel()
        self._transfers[site] = asyncio.current_task()

    async def _status(self, request: web.Request) -> web.StreamResponse:
        party = self._guard.party(request)
        is_restricted = self._is_private and party.role == "site"
        status = self._queue.site_status(party.name) if is_restricted else self._queue.status()
        return web.json_response({"rounds": self._rounds, **status})

    async def _join(self, request: web.Request) -> web.StreamResponse:
        site = self._site(request, has_joined=False)
        async with asyncio.timeout(_SILENT_SECONDS):
            joining = JoinRequest.parse(await request.read())
        if mismatches := differences(joining.terms, self._terms):
            raise Refusal(
                409, "plan", f"Its plan is not the aggregator's: {'; '.join(mismatches[:3])}. Use the same on both."
            )
        if not joining.sizes.get("train"):
            raise wire.MalformedMessage("it has no training examples")
        queue, serial = self._queue, self._guard.party(request).serial
        was_away = site in queue.inbox.left
        if joining.is_retry and was_away:
            raise Refusal(410, "left", "It has left the run.")
        await queue.enrol(site, {str(split): size for split, size in joining.sizes.items()}, serial)
        if (differing := other_versions(joining.versions, self._versions)) not in ("", queue.versions.get(site)):
            logger.warning("The site %r has %s, so its results may differ from a simulation's.", site, differing)
        queue.versions[site] = differing
        if queue.audit.is_first(site, str(serial)) or was_away:
            details = {"serial": f"{serial:x}", "address": request.remote, "plan": digest(self._terms)}
            queue.audit.note(
                "joined", site=site, round=queue.round, sizes=joining.sizes, versions=joining.versions, **details
            )
        return web.json_response({"run": queue.inbox.run, "session": self._sessions[site], "versions": self._versions})

    async def _leave(self, request: web.Request) -> web.StreamResponse:
        party = self._guard.party(request)
        async with asyncio.timeout(_SILENT_SECONDS):
            site = LeaveRequest.parse(await request.read()).site or party.name
        if site not in self._sessions or (party.role == "site" and site != party.name):
            raise Refusal(
                403, "unknown", "A site can leave only for itself, and the aggregator names one of its plan's."
            )
        await self._queue.leave(site, party.name)
        self._sessions[site] = secrets.token_hex(16)  # a running site then rejoins, and learns that it has left
        return web.json_response({"site": site})

    async def _task(self, request: web.Request) -> web.StreamResponse:
        """Long-polls for the site's next task. It sends line feeds meanwhile, so that no proxy drops it as idle."""
        site, task = self._site(request), None
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        with suppress(Refusal, ConnectionError):  # a site that is revoked meanwhile is told at its next request
            for _ in range(_POLL_SECONDS // HEARTBEAT_SECONDS):
                offered = await self._queue.task_for(site, HEARTBEAT_SECONDS)
                self._site(request)
                if task := offered:
                    break
                await response.write(b"\n")
        with suppress(ConnectionError):
            await response.write_eof((task or SiteTask(kind="wait")).model_dump_json().encode())
        return response

    async def _model(self, request: web.Request) -> web.StreamResponse:
        site, has = self._site(request), request.query.get("has", "")[:12]
        is_for_others = self._is_private and not self._queue.task_of(site)
        if is_for_others or not (snapshot := self.snapshots.get(int(request.match_info["round"]))):
            raise Refusal(409, "outdated", "The aggregator has moved on to another model.")
        self._begin_transfer(site)
        message = await asyncio.to_thread(snapshot.message, int(has)) if has.isdecimal() else snapshot.message(None)
        response = web.StreamResponse(headers={"Content-Length": str(message.nbytes)})
        await response.prepare(request)
        try:
            for piece in message.pieces:
                if snapshot.round not in self.snapshots:  # or a slow site would keep an old model in memory
                    raise ConnectionAbortedError
                async with asyncio.timeout(_SILENT_SECONDS):
                    for start in range(0, len(piece), _WRITE_BYTES):
                        await response.write(piece[start : start + _WRITE_BYTES])
                self._site(request)
        except (Refusal, ConnectionError, TimeoutError):
            if request.transport:
                request.transport.abort()
        return response

    async def _is_wanted(self, request: web.Request) -> web.StreamResponse:
        self._queue.wanted(self._site(request), request.match_info["task"])
        return web.json_response({})

    async def _result(self, request: web.Request) -> web.StreamResponse:
        site, name, queue = self._site(request), request.match_info["task"], self._queue
        task = queue.wanted(site, name)
        self._begin_transfer(site)
        try:
            self._checks.check_length(task, request.content_length)
            if task.kind == "done":
                await queue.settle(site, name, None)
                return web.json_response({})
            with queue.inbox.receiving() as file:
                checksum = await self._receive(request, task, file)
                self._access.refresh()
                self._site(request)
                await queue.settle(site, name, None, lambda stored_as: queue.inbox.keep(file, stored_as, site))
        except (wire.MalformedMessage, Refusal) as error:
            if not isinstance(error, Refusal) or error.status in (411, 413, 422):  # a retry would fail again
                await queue.settle(site, name, getattr(error, "code", "malformed"))
            raise
        queue.audit.note("accepted", site=site, task=name, bytes=request.content_length, checksum=checksum)
        return web.json_response({})

    async def _receive(self, request: web.Request, task: SiteTask, file: IO[bytes]) -> str:
        """Checks the answer as it goes to disk, a chunk at a time. Returns a checksum of its frames."""
        parser, frames = wire.Parser(lambda *opening: self._checks.check_head(task, *opening)), xxh3_64()
        left, squares = request.content_length or 0, defaultdict[str, float](float)

        async def read(length: int) -> bytes:
            nonlocal left
            if (left := left - length) < 0:
                raise wire.MalformedMessage("it ends before its tensors do")
            async with asyncio.timeout(_SILENT_SECONDS):
                return await request.content.readexactly(length)

        def store(frame: bytes, content: bytes) -> None:
            if piece := parser.chunk(memoryview(content)):
                squares[piece.name] += self._checks.square_of(piece, parser.forms[piece.name][1])
            file.writelines((frame, content))
            if parser.is_done and not left:
                self._queue.inbox.flush(file, Receipt(examples, dict(squares), task.round))

        examples = self._queue.inbox.sizes[site := self._site(request)]["train"]
        while not parser.is_done:
            frames.update(frame := await read(wire.FRAME.size))
            content = await read(parser.length(frame))
            if not left:
                self._transfers[site] = None  # it has arrived in full, so a retry must not cancel it
            if left and len(content) < 2**14:  # the last chunk syncs the file, so it always gets a thread
                store(frame, content)
            else:
                await asyncio.to_thread(store, frame, content)
            self._queue.wanted(self._site(request), task.name)
        if left:
            raise wire.MalformedMessage("it goes on after its tensors")
        return frames.hexdigest()
