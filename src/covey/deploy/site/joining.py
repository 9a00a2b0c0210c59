"""A site's main loop, which joins a run and answers its tasks, and the `leave` and `status` requests."""

import functools
import gc
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from covey.core import ClientId
from covey.core.digest import Digest
from covey.core.part import describe
from covey.core.types import Split
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan, PreparedPlan
from covey.deploy.protocol import (
    JSON_BYTES,
    SESSION,
    JoinReply,
    JoinRequest,
    LeaveRequest,
    Refusal,
    SiteTask,
    library_versions,
    other_versions,
)
from covey.deploy.site.connection import Connection, protocol_errors
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.held_out import HeldOutRows
from covey.deploy.site.policy import Policy
from covey.deploy.site.results import rows_of, table_of, trained_alone
from covey.deploy.site.row_checks import check_rows
from covey.deploy.site.work import ModelCache, TaskRunner
from covey.deploy.wire import Message
from covey.engine.worker import Worker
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
    policy: Policy | StrPath | None = None,
    baseline: bool = True,
) -> Path | None:
    """Trains as a site until the run is over, and returns the path of the final model; or None if the site has left.

    `data` is a path, or a dataset, a pair of arrays or a dict of splits. `patience` is for how many seconds in a row
    the aggregator may be unreachable. `overwrite` lets this run replace another's results in `out`.
    `continue_from` is this site's folder of the run that the aggregator continues. `policy` is by default that of
    `policy.toml`. With `baseline`, a site that has held-out data then trains alone, to compare.
    """
    credentials, folder, policy = Credentials(identity, "site"), SiteFolder(out), Policy.of(policy)
    folder.check_names()
    parent = None if continue_from is None else folder.parent_at(continue_from)
    with Interrupts().handled(), closing(Connection(url, credentials, proxy, patience)) as connection, folder.locked():
        local_plan = Plan(plan, overrides)
        split_settings = [
            local_plan.table.get("seed", 0),
            *map(local_plan.table.get("data", {}).get, ("validation", "test")),
        ]
        held_out = HeldOutRows(folder.read_held_out() or (parent.read_held_out() if parent else None), split_settings)
        site_plan = local_plan.for_site(credentials.party.name, data, held_out)
        prepared, client = site_plan.prepared, site_plan.sites[credentials.party.name]
        check_rows(site_plan, client)
        folder.check([ADAPTER] * prepared.job.model_spec.saving.has_adapter)
        gc.collect()  # frees the probed models, which may have reference cycles
        engine, resources = prepared.plan(site_plan.options)
        gc.collect()
        for warning in resources.warnings:
            logger.warning("%s", warning)
        enter = functools.partial(
            folder.enter, overwrite=overwrite, parent=parent, held_out=held_out, about=_about(site_plan)
        )
        with ProcessLimits(resources.threads_per_worker, resources.cache_bytes).applied(), protocol_errors():
            skips_errors = site_plan.file.faults.skips_errors(is_private=bool(prepared.job.privacy))
            model = ModelCache(site_plan)
            prepared.release_weights()
            worker = Worker(prepared.job, engine, device=resources.devices[0], skips_errors=skips_errors)
            runner = TaskRunner(site_plan, client, worker, folder, policy, credentials)
            if not (last := _Site(connection, site_plan, client, runner, model, enter).run()):
                return None
            assert model.broadcast
            results = runner.held_out_metrics(last, model.broadcast)
            del model, worker, runner
            gc.collect()
            connection.close()
            if results:
                folder.write_results(rows_of(results))
                if baseline and (alone := trained_alone(site_plan, client, last.round, resources.devices[0])):
                    folder.write_results(rows_of(results := results | {"alone": alone}))
                logger.info("On this site's held-out data:\n%s", table_of(results))
    return folder.model


def _about(plan: PreparedPlan) -> dict[str, Any]:
    """Returns what `open_run` needs to predict with the site's model, as a run folder records it."""
    prepared, model = plan.prepared, plan.prepared.job.model_spec
    return {
        "versions": library_versions(),
        "file": prepared.source,
        "interface": describe(prepared.interface, defaults=False),
        "settings": describe(prepared.settings),
        "fingerprints": {"model code": str(Digest(model.function))},
        **({"base_model": describe(vars(model.saving.base))} if model.saving.base else {}),
    }


def leave(url: str, *, identity: StrPath = "identity", site: str | None = None, proxy: str | None = None) -> str:
    """Takes a site out of the run until it joins again, and returns its name. The aggregator may name any `site`."""
    credentials = Credentials(identity, "site", "aggregator")
    with closing(Connection(url, credentials, proxy, patience=0)) as connection, protocol_errors():
        body = LeaveRequest(site=site).model_dump_json().encode()
        return str(json.loads(connection.ask_with_retries("POST", "/leave", body))["site"])


def status(url: str, *, identity: StrPath = "identity", proxy: str | None = None) -> dict[str, Any]:
    """Returns the round, the sites that it waits for, and recent times. Under privacy a site sees only itself."""
    credentials = Credentials(identity, "site", "aggregator")
    with closing(Connection(url, credentials, proxy, patience=0)) as connection, protocol_errors():
        return dict(json.loads(connection.ask_with_retries("GET", "/status")))


def _sizes_text(sizes: Mapping[Split, int]) -> str:
    return ", ".join(f"{size:,} {split}" for split, size in sizes.items())


class _Site:
    def __init__(
        self,
        connection: Connection,
        plan: PreparedPlan,
        client: ClientId,
        runner: TaskRunner,
        model: ModelCache,
        enter: Callable[[str], None],
    ) -> None:
        self._enter_run, self._run_id = enter, ""
        self._connection, self._runner, self._model, self._client = connection, runner, model, client
        self._join_request = JoinRequest(terms=plan.terms, sizes=runner.reported_sizes, versions=library_versions())
        self._unsent: tuple[SiteTask, Message] | None = None

    def run(self) -> SiteTask | None:
        """Returns the run's last task, or None if the site has left."""
        while True:
            try:
                if SESSION not in self._connection.headers:
                    self._join()
                if (task := self._do_next_task()).kind == "done":
                    return task
            except Refusal as refusal:
                if refusal.code == "session":
                    del self._connection.headers[SESSION]
                elif refusal.code == "left":
                    return None
                elif refusal.code != "outdated":
                    raise

    def _join(self) -> None:
        request = self._join_request.model_copy(update={"is_retry": bool(self._run_id)})
        reply = JoinReply.parse(self._connection.ask_with_retries("POST", "/join", request.model_dump_json().encode()))
        if reply.run != self._run_id:
            self._enter_run(reply.run)
            self._unsent = None
        self._connection.headers[SESSION], self._run_id, self._model.broadcast = reply.session, reply.run, None
        logger.info("Joined as %r, with %s examples.", self._client, _sizes_text(self._runner.sizes))
        if request.sizes != self._runner.sizes:
            logger.info("In place of those numbers, the aggregator was told %s.", _sizes_text(request.sizes))
        if differing := other_versions(request.versions, reply.versions):
            logger.warning("This site has %s, so its results may differ from a simulation's.", differing)

    def _do_next_task(self) -> SiteTask:
        """Fetches and answers one task, and returns it."""
        most = JSON_BYTES + 16 * max(self._join_request.sizes.values())
        task = SiteTask.parse(self._connection.ask_with_retries("GET", "/task", most=most))
        if task.kind == "wait":
            return task
        # A restarted aggregator repeats its task. The unsent reply is reused, so the training is not lost.
        if not self._unsent or self._unsent[0] != task.model_copy(update={"settled": self._unsent[0].settled}):
            self._unsent = None
            if task.needs_model and (not self._model.broadcast or self._model.broadcast.round != task.model_round):
                self._connection.with_retries(lambda: self._fetch(task.model_round))
            self._unsent = task, self._runner.run(task, self._model.broadcast)
        if task.kind == "done":
            with suppress(OSError, Refusal, HTTPException):  # the aggregator may have exited already
                self._connection.ask("PUT", f"/result/{task.name}", self._unsent[1])
        else:
            self._send(*self._unsent)
        self._unsent = None
        return task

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
            if refusal.code != "repeated" or attempts < 2:  # otherwise only the acknowledgement was lost
                caveat = " An earlier attempt may have counted." if attempts > 1 and refusal.code == "late" else ""
                logger.warning("Round %d: the answer was refused (%s). %s%s", task.round, refusal.code, refusal, caveat)
        else:
            if task.needs_model:
                sent = "the update" if task.kind == "update" else f"{task.kind} metrics"
                logger.info("Round %d: sent %s%s.", task.round, sent, ", masked" * bool(task.phase))
