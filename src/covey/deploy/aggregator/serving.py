"""Runs an experiment as a federation's aggregator, with the sites as its executor."""

import functools
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from covey.core.privacy import is_sample_secret
from covey.deploy.aggregator.access import AccessControl
from covey.deploy.aggregator.audit import Audit
from covey.deploy.aggregator.buffered_queue import BufferedQueue
from covey.deploy.aggregator.inbox import Inbox
from covey.deploy.aggregator.listener import Listener, bound
from covey.deploy.aggregator.live_timing import live
from covey.deploy.aggregator.remote import SiteExecutor
from covey.deploy.aggregator.routes import Routes
from covey.deploy.aggregator.task_queue import TaskQueue
from covey.deploy.aggregator.upload_checks import UploadChecks
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan, digest, needs_sizes
from covey.errors import CoveyError
from covey.runs.folder import AUDIT, INBOX, ROLL, RunFolder
from covey.runs.run import Run
from covey.runtime.allowance import ProcessLimits
from covey.storage.files import StrPath
from covey.timing import Buffered
from covey.trainer.prepared import RunOptions
from covey.trainer.trainer import Trainer

logger = logging.getLogger("covey")


def serve(
    plan: StrPath,
    out: StrPath,
    *,
    identity: StrPath = "authority/aggregator",
    host: str = "",
    port: int = 8443,
    data: StrPath | None = None,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
    continue_from: StrPath | None = None,
    progress: bool = True,
    checkpoint_seconds: float = 30.0,
    callbacks: Iterable[Callable[[Run], object]] = (),
    on_listening: Callable[[int, Callable[[CoveyError], None]], object] | None = None,
) -> Run:
    """Runs, resumes or extends the plan with its sites. `data` is trusted data, for a rule that needs it.

    `on_listening` is called with the port, which the system chooses if it is 0, and with a function by which any
    thread can end the run with an error.
    """
    access = AccessControl(Credentials(identity, "aggregator"))
    parent = None if continue_from is None else Path(continue_from)
    options = RunOptions(rounds=1, out=Path(out), overwrite=overwrite, continue_from=parent)
    served = Plan(plan, overrides).for_aggregator(data, options)
    file, prepared, folder = served.file, served.prepared, RunFolder(out)
    rounds, sites, is_private = file.required_rounds(), list(served.sites), bool(prepared.job.privacy)
    executor = SiteExecutor(prepared, served.sites, file.federation.outlier_factor)
    listener, timing = Listener(), prepared.server.timing
    prepared.server = replace(prepared.server, timing=live(timing, executor.collect))
    options = served.options.replace(
        rounds=rounds,
        overwrite=overwrite,
        out=options.out,
        continue_from=parent,
        executor=executor,
        progress=progress,
        checkpoint_seconds=checkpoint_seconds,
        writes=(INBOX, ROLL, AUDIT),
    )
    with ExitStack() as stack:
        socket = stack.enter_context(bound(host, port))
        stack.enter_context(ProcessLimits(cache_bytes=2**26).applied())  # avoids page faults for each new chunk
        hooks = [lambda run: executor.publish(trainer.broadcast), *file.callbacks, *callbacks]
        trainer: Trainer = stack.enter_context(Trainer(prepared, options, hooks))
        folder.claim(*options.writes)
        inbox, audit, port = Inbox(folder, sites), Audit(folder.path / AUDIT), socket.getsockname()[1]
        is_secret = is_sample_secret(
            prepared.privacy, prepared.server.sampler, has_secure_sum=bool(prepared.job.secure)
        )
        make_queue = functools.partial(BufferedQueue, timing, rounds) if isinstance(timing, Buffered) else TaskQueue
        queue = make_queue(
            sites,
            file.federation,
            inbox,
            audit,
            access,
            is_sample_secret=is_secret,
            has_fixed_sizes=needs_sizes(prepared.job),
        )
        queue.round = trainer.broadcast.round
        routes = Routes(queue, access, UploadChecks(prepared.job), served.terms, rounds, is_private=is_private)
        executor.attach(listener, queue, routes, folder.checkpoints.oldest_round, trainer.state_of)
        executor.publish(trainer.broadcast)
        stack.enter_context(
            listener.serving(routes.application(), access.context, socket, audit.failed_handshake, queue.keep_watch)
        )
        audit.note("started", run=inbox.run, plan=digest(served.terms), round=queue.round, port=port, sites=sites)
        logger.info("Listening on port %d for %s.", port, ", ".join(served.sites))
        if on_listening:
            on_listening(port, listener.abort)
        run = trainer.run()
        trainer.save()
        executor.dismiss(trainer.broadcast)
        audit.note("finished", round=run.round)
        inbox.discard()
    return run
