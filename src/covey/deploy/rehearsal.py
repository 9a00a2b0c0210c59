"""Runs a whole federation on this machine: the aggregator in this process, and a process for each site."""

import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.filesize import decimal

from covey.deploy import pki
from covey.deploy.aggregator.serving import serve
from covey.deploy.plan import Plan
from covey.errors import CoveyError, RunError, SettingsError
from covey.runs.folder import SITES, RunFolder
from covey.runs.run import Run
from covey.runtime.machine import Machine
from covey.storage.files import StrPath

_Process = subprocess.Popen[bytes]
_Abort = Callable[[CoveyError], None]
_SITE_BYTES = 250 * 10**6


def rehearse(plan: StrPath, out: StrPath, *, overrides: Iterable[str] = (), **options: Any) -> Run:
    """Runs, resumes or extends an experiment file as a federation of its clients. The options are those of `serve`.

    Under `sites` in the run folder, each site has a log such as `0-north.log`, and a folder named by that number.
    """
    overrides = list(overrides)
    overrides += Plan(plan, overrides).completed()
    names, folder = list(Plan(plan, overrides).sites), RunFolder(out)
    folder.check([SITES])
    earlier = _site_folders(RunFolder(parent)) if (parent := options.get("continue_from")) else {}
    if (needed := len(names) * _SITE_BYTES) > (free := Machine.detect().free_memory):
        raise SettingsError(
            f"{len(names)} sites need {decimal(needed)} or more, and {decimal(free)} is free. Use fewer clients."
        )
    with ExitStack() as stack:
        keys = Path(stack.enter_context(TemporaryDirectory(prefix="covey-rehearsal-")))
        aggregator, has_ended = pki.init(keys / "authority", ["127.0.0.1"]), threading.Event()
        processes = stack.enter_context(ExitStack())
        stack.callback(has_ended.set)  # before the sites are killed, which is then no failure

        def launch(port: int, abort: _Abort) -> None:
            folder.claim(SITES)
            sites = {}
            for number, name in enumerate(names):
                request = pki.request(name, identity := keys / str(number))
                signed = pki.sign(keys / "authority", request, pki.fingerprint(request)[1])
                pki.install(identity, signed, pki.fingerprint(signed)[1])
                flags = [f"--plan={plan}", f"--identity={identity}", f"--out={folder.path / SITES / str(number)}"]
                flags += [f"--set={value}" for value in overrides]
                if name in earlier:
                    flags.append(f"--continue-from={earlier[name]}")
                arguments = [f"https://127.0.0.1:{port}", "--patience=10", "--overwrite", "--no-baseline", *flags]
                log = folder.path / SITES / _log_name(number, name)
                sites[name] = processes.enter_context(_site_process(arguments, log)), log
            threading.Thread(target=_watch, args=(sites, has_ended, abort), name="covey-sites", daemon=True).start()

        return serve(
            plan,
            out,
            identity=aggregator,
            host="127.0.0.1",
            port=0,
            overrides=overrides,
            on_listening=launch,
            **options,
        )


def _log_name(number: int, site: str) -> str:
    """Returns a safe file name for any site name. The number keeps it unique, also where case is ignored."""
    label = re.sub(r"[^\w-]", "_", site)[:50]
    return f"{number}.log" if site == str(number) else f"{number}-{label}.log"


def _site_folders(run: RunFolder) -> dict[str, Path]:
    sites = (run.read_manifest() or {}).get("settings", {}).get("federation", {}).get("sites", ())
    folders = {str(site): run.path / SITES / str(number) for number, site in enumerate(sites)}
    return {name: path for name, path in folders.items() if path.exists()}


@contextmanager
def _site_process(arguments: list[str], log: Path) -> Iterator[_Process]:
    """Runs `covey join`, and kills it on exit."""
    command = [sys.executable, "-m", "covey", "join", *arguments]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _watch(sites: dict[str, tuple[_Process, Path]], has_ended: threading.Event, abort: _Abort) -> None:
    """Ends the rehearsal with the error of the first site that fails, where a real run would wait for it."""
    while not has_ended.wait(0.25):
        for name, (process, log) in sites.items():
            if process.poll() and not has_ended.is_set():
                message = log.read_text(errors="replace").rpartition("error: ")[2][-3000:].strip()
                abort(RunError(f"The site {name!r} ended with status {process.returncode}. {message}"))
                return
