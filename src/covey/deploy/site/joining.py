"""A site's main loop, which joins a run and answers its tasks, and the status query."""

import functools
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, cast

from covey.core import ClientId
from covey.core.types import Split
from covey.data.sites import Sites
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan, PreparedPlan
from covey.deploy.protocol import JSON_BYTES, SESSION, JoinReply, JoinRequest, Refusal, SiteTask
from covey.deploy.site.connection import Connection
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.work import ModelCache, TaskRunner
from covey.deploy.wire import MalformedMessage, Message
from covey.engine.worker import Worker
from covey.errors import DataError, RunError, SettingsError
from covey.runs.folder import ADAPTER
from covey.runtime.allowance import ProcessLimits
from covey.runtime.interrupts import Interrupts
from covey.storage.files import StrPath

logger = logging.getLogger("covey")


_LARGE_UPLOAD_BYTES = 2**22
"""Before a larger upload, the site asks whether the aggregator still waits for it."""


def join(
    url: str,
    plan: StrPath = "plan.toml",
    *,
    data: Any = None,
    identity: StrPath = "identity",
    out: StrPath = "site",
    overrides: Iterable[str] = (),
    proxy: str | None = None,
    patience: float = 3600.0,
    overwrite: bool = False,
    continue_from: StrPath | None = None,
) -> Path:
    """Trains as a site until the run is over, and returns the path of the final model.

    `data` is a path, or a dataset, a pair of arrays or a dict of splits. `patience` is for how many seconds in a row
    the aggregator may be unreachable. `overwrite` lets this run replace another's results in `out`.
    `continue_from` is this site's folder of the run that the aggregator continues.
    """
    credentials, folder = Credentials(identity, "site"), SiteFolder(out)
    folder.check_names()
    parent = None if continue_from is None else folder.parent_at(continue_from)
    enter_run = functools.partial(folder.enter, overwrite=overwrite, parent=parent)
    with Interrupts().handled(), closing(Connection(url, credentials, proxy, patience)) as connection, folder.locked():
        site_plan = Plan(plan, overrides).for_site(credentials.party.name, data)
        _check_labels(site_plan)
        job, client = site_plan.prepared.job, site_plan.sites[credentials.party.name]
        folder.check([ADAPTER] * job.model_spec.saving.has_adapter)
        engine, resources = site_plan.prepared.plan(site_plan.options)
        for warning in resources.warnings:
            logger.warning("%s", warning)
        with ProcessLimits(resources.threads_per_worker, resources.cache_bytes).kept(), _protocol_errors():
            skips_errors = site_plan.file.faults.skips_errors(is_private=bool(job.privacy))
            worker = Worker(job, engine, device=resources.devices[0], skips_errors=skips_errors)
            site = _Site(connection, site_plan, client, TaskRunner(site_plan, client, worker, folder), enter_run)
            site_plan.prepared.release_weights()
            site.run()
    return folder.model


def status(url: str, *, identity: StrPath = "identity", proxy: str | None = None) -> dict[str, Any]:
    """Returns the round, the sites that it waits for, and recent times. Under privacy a site sees only itself."""
    credentials = Credentials(identity, "site", "aggregator")
    with closing(Connection(url, credentials, proxy, patience=0)) as connection, _protocol_errors():
        return dict(json.loads(connection.ask_with_retries("GET", "/status")))


class _Site:
    def __init__(
        self,
        connection: Connection,
        plan: PreparedPlan,
        client: ClientId,
        runner: TaskRunner,
        enter: Callable[[str], None],
    ) -> None:
        self._enter_run, self._run_id = enter, ""
        self._connection, self._runner, self._model, self._client = connection, runner, ModelCache(plan), client
        sizes = {cast(Split, split): data.size(client) for split, data in plan.prepared.job.splits.items()}
        self._join_request = JoinRequest(terms=plan.terms, sizes=sizes)
        self._unsent: tuple[SiteTask, Message] | None = None

    def run(self) -> None:
        while True:
            try:
                if SESSION not in self._connection.headers:
                    self._join()
                if self._do_next_task():
                    return
            except Refusal as refusal:
                if refusal.code == "session":
                    del self._connection.headers[SESSION]
                elif refusal.code != "outdated":
                    raise

    def _join(self) -> None:
        body = self._join_request.model_dump_json().encode()
        reply = JoinReply.parse(self._connection.ask_with_retries("POST", "/join", body))
        if reply.run != self._run_id:
            self._enter_run(reply.run)
            self._unsent = None
        self._connection.headers[SESSION], self._run_id, self._model.broadcast = reply.session, reply.run, None
        sizes = ", ".join(f"{size:,} {split}" for split, size in self._join_request.sizes.items())
        logger.info("Joined as %r, with %s examples.", self._client, sizes)

    def _do_next_task(self) -> bool:
        """Fetches and answers one task, and returns whether the run is over."""
        most = JSON_BYTES + 16 * max(self._join_request.sizes.values())
        task = SiteTask.parse(self._connection.ask_with_retries("GET", "/task", most=most))
        if task.kind == "wait":
            return False
        # A restarted aggregator repeats its task. The unsent reply is reused, so the training is not lost.
        if not self._unsent or self._unsent[0] != task.model_copy(update={"settled": self._unsent[0].settled}):
            self._unsent = None
            if not self._model.broadcast or self._model.broadcast.round != task.model_round:
                self._connection.with_retries(lambda: self._fetch(task.model_round))
            assert self._model.broadcast
            self._unsent = task, self._runner.run(task, self._model.broadcast)
        if task.kind == "done":
            with suppress(OSError, Refusal, HTTPException):  # the aggregator may have exited already
                self._connection.ask("PUT", f"/result/{task.name}", self._unsent[1])
        else:
            self._send(*self._unsent)
        self._unsent = None
        return task.kind == "done"

    def _fetch(self, round: int) -> None:
        has = f"?has={self._model.broadcast.round}" if self._model.broadcast else ""
        with self._connection.opened("GET", f"/model/{round}{has}") as response:
            self._model.read(response, round)

    def _send(self, task: SiteTask, answer: Message) -> None:
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            if answer.nbytes > _LARGE_UPLOAD_BYTES:
                self._connection.ask("GET", f"/result/{task.name}")
            attempts += 1
            self._connection.ask("PUT", f"/result/{task.name}", answer)

        try:
            self._connection.with_retries(attempt)
        except Refusal as refusal:
            if refusal.status in (403, 428) or refusal.code == "protocol":
                raise
            if refusal.code != "repeated" or attempts < 2:  # else only the acknowledgement was lost
                caveat = " An earlier attempt may have counted." if attempts > 1 and refusal.code == "late" else ""
                logger.warning("Round %d: the answer was refused (%s). %s%s", task.round, refusal.code, refusal, caveat)
        else:
            sent = "the update" if task.kind == "update" else f"{task.kind} metrics"
            logger.info("Round %d: sent %s.", task.round, sent)


def _check_labels(plan: PreparedPlan) -> None:
    """Raises if a label exceeds the model's outputs. A standard task's labels always fit its model."""
    classes = plan.prepared.job.classes
    if not classes or plan.file.experiment.task:
        return
    for split, data in plan.prepared.job.splits.items():
        assert isinstance(data, Sites)
        assert data.held
        if (largest := data.held.largest_label()) >= classes:
            raise DataError(
                f"The {split} data has the label {largest}, and the plan's model has {classes} outputs. Number the "
                "classes from 0, or agree on a plan with more outputs."
            )


@contextmanager
def _protocol_errors() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise SettingsError(f"The aggregator refused the request. {refusal.reason}") from None
    except (MalformedMessage, json.JSONDecodeError) as error:
        raise RunError(
            f"The aggregator does not follow the protocol: {error}. Use one version of Covey on both."
        ) from None
