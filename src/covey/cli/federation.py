"""The commands of a real federation."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import covey
from covey.cli.options import (
    CheckpointSeconds,
    ContinueFrom,
    Device,
    File,
    Json,
    Memory,
    Overwrite,
    Rounds,
    Set,
    overrides,
    print_outcome,
)
from covey.errors import aligned, printable

app = typer.Typer(rich_markup_mode=None)

Url = Annotated[str, typer.Argument(metavar="URL", help="The aggregator, as https://host:port.", show_default=False)]
Out = Annotated[str, typer.Option(metavar="DIR", help="The run folder.")]
Identity = Annotated[Path, typer.Option(metavar="DIR", help="The certificate folder.")]
EitherIdentity = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The certificate folder of a site or of the aggregator.")
]
PolicyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="This site's policy. By default policy.toml.")]
Proxy = Annotated[str | None, typer.Option(metavar="URL", help="An HTTP proxy. By default that in HTTPS_PROXY.")]
Host = Annotated[str, typer.Option(help="The address that the aggregator listens on. By default all.")]
Port = Annotated[int, typer.Option(help="The port that the aggregator listens on.")]
Threads = Annotated[int | None, typer.Option(help="The compute threads. By default the plan's threads_per_worker.")]
Enclave = Annotated[
    bool, typer.Option("--enclave", help="Refuse what an enclave cannot do, such as starting a process.")
]

_AGGREGATOR, _SITE = Path("authority/aggregator"), Path("identity")


def _set_up(enclave: bool) -> None:
    """Sets up the process before torch loads. Without huge pages, page faults take a third of a large round."""
    if enclave:
        covey.deploy.enclave.keep_limits()
    else:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@app.command()
def plan(
    file: File,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="A sample, in place of the file's source.")] = None,
    settings: Set = None,
) -> None:
    """Print an experiment file with all that a federation must be told: sites, sizes, categories and means."""
    import tomli_w

    from covey.config.text import override
    from covey.deploy.plan import Plan

    draft = Plan(file, settings or ())
    print(tomli_w.dumps(override(draft.table, draft.completed(data))), end="")


@app.command()
def stats(
    file: Annotated[Path, typer.Argument(metavar="DRAFT", help="The incomplete plan.", show_default=False)],
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="At a site, its files.")] = None,
    join: Annotated[
        str | None,
        typer.Option(metavar="URL", help="At a site, the aggregator to send to. Without it, nothing is sent."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default plan.toml beside the draft.")] = None,
    identity: EitherIdentity = None,
    policy: PolicyFile = None,
    host: Host = "",
    port: Port = 8443,
    proxy: Proxy = None,
    settings: Set = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file given as --out.")] = False,
    as_json: Json = False,
) -> None:
    """Gather the sites' statistics with no training, show where they differ, and complete the plan."""
    common: dict[str, Any] = {"identity": identity or (_SITE if data else _AGGREGATOR), "overrides": settings or ()}
    written: dict[str, Any] = {"out": out or file.with_name("plan.toml"), "overwrite": overwrite}
    if join and not data:
        raise covey.SettingsError("Name this site's files with --data.")
    if not data:
        print(f"Wrote {covey.deploy.gather_stats(file, host=host, port=port, **common, **written)}")
    elif join:
        path = covey.deploy.send_stats(join, file, data, policy=policy, proxy=proxy, **common, **written)
        print(f"Wrote {path}, and all of this site's rows fit it.")
    else:
        from covey.deploy.statistics.page import as_text

        summary = covey.deploy.preview_stats(file, data, policy=policy, **common)
        print(
            summary.model_dump_json()
            if as_json
            else f"{as_text(summary, 'the label')}\nNothing was sent; --join URL sends it."
        )


@app.command()
def serve(
    context: typer.Context,
    file: File,
    out: Out = "runs/federation",
    identity: Identity = _AGGREGATOR,
    host: Host = "",
    port: Port = 8443,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Data to trust, for Zeno and FLTrust.")] = None,
    settings: Set = None,
    rounds: Rounds = None,
    threads: Threads = None,
    memory: Memory = None,
    device: Device = None,
    overwrite: Overwrite = False,
    continue_from: ContinueFrom = None,
    checkpoint_seconds: CheckpointSeconds = 30.0,
    enclave: Enclave = False,
) -> None:
    """Be the aggregator of a federation: run, resume or extend the plan with its sites."""
    _set_up(enclave)
    changes = overrides(context, threads_per_worker=threads)
    options: dict[str, Any] = {"overrides": changes, "overwrite": overwrite, "checkpoint_seconds": checkpoint_seconds}
    options |= {"data": data, "continue_from": continue_from}
    print_outcome(covey.deploy.serve(file, out, identity=identity, host=host, port=port, **options))


@app.command()
def join(
    context: typer.Context,
    url: Url,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="This site's files, in place of the plan's.")
    ] = None,
    plan: Annotated[Path, typer.Option(metavar="FILE", help="This site's copy of the plan.")] = Path("plan.toml"),
    identity: Identity = _SITE,
    out: Annotated[str, typer.Option(metavar="DIR", help="For this site's state, and the last model.")] = "site",
    proxy: Proxy = None,
    patience: Annotated[float, typer.Option(min=0, help="How many seconds to retry an unreachable aggregator.")] = 3600,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's results in --out.")] = False,
    continue_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="This site's folder of the run that the aggregator continues.")
    ] = None,
    policy: PolicyFile = None,
    baseline: Annotated[bool, typer.Option(help="At the end, train alone for as many rounds, to compare.")] = True,
    settings: Set = None,
    threads: Threads = None,
    memory: Memory = None,
    device: Device = None,
    enclave: Enclave = False,
) -> None:
    """Be a site of a federation, until its run is over."""
    _set_up(enclave)
    model = covey.deploy.join(
        url,
        plan,
        data=data,
        identity=identity,
        out=out,
        overrides=overrides(context, threads_per_worker=threads),
        proxy=proxy,
        patience=patience,
        overwrite=overwrite,
        continue_from=continue_from,
        policy=policy,
        baseline=baseline,
    )
    print(f"The run is over. The model is {model}" if model else "This site has left the run. It may join again.")


@app.command()
def leave(
    url: Url = "https://localhost:8443",
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="At the aggregator, the site to go on without.")
    ] = None,
    identity: EitherIdentity = None,
    proxy: Proxy = None,
) -> None:
    """Take a site out of the run, so that no round waits for it, until it joins again."""
    name = covey.deploy.leave(url, identity=identity or (_AGGREGATOR if site else _SITE), site=site, proxy=proxy)
    print(f"The site {name!r} has left the run.")


@app.command()
def status(
    url: Url = "https://localhost:8443",
    identity: EitherIdentity = None,
    proxy: Proxy = None,
    as_json: Json = False,
) -> None:
    """Show whom the round waits for, and each site's recent times."""
    report = covey.deploy.status(
        url, identity=identity or (_AGGREGATOR if _AGGREGATOR.exists() else _SITE), proxy=proxy
    )
    print(json.dumps(report) if as_json else _status_table(report))


def _status_table(report: dict[str, Any]) -> str:
    rows = [("site", "examples", "last heard", "missed", "recent rounds, s", "")]
    for name, site in report["sites"].items():
        notes = ["awaited"] if name in report["waiting_for"] else []
        if site["slowing"]:
            notes.append("SLOWING DOWN")
        notes += filter(None, ["has left" * site["left"], printable(site["other_versions"])])
        examples = "-" if site["examples"] is None else f"{site['examples']:,}"
        heard = "never" if site["silent_seconds"] is None else f"{site['silent_seconds']:.0f} s ago"
        times = " ".join(f"{seconds:.3g}" for seconds in site["recent_seconds"])
        rows.append((printable(name), examples, heard, str(site["missed"]), times, ", ".join(notes)))
    if report["quorum"] is None:
        head = f"{report['phase']}; in a private run a site sees only its own part"
    else:
        duration = "" if report["seconds"] is None else f" for {report['seconds']:.0f} s"
        limit = f"deadline {report['deadline']:g} s, quorum {report['quorum']}" if report["deadline"] else "no deadline"
        head = f"round {report['round']} of {report['rounds']}: {report['phase']}{duration} ({limit})"
    return f"{head}\n{aligned(rows)}"


@app.command()
def rehearse(
    context: typer.Context,
    file: File,
    out: Out = "runs/rehearsal",
    settings: Set = None,
    rounds: Rounds = None,
    overwrite: Overwrite = False,
    continue_from: ContinueFrom = None,
) -> None:
    """Run an experiment as a federation on this machine, with real TLS and a process for each client."""
    run = covey.deploy.rehearse(
        file, out, overrides=overrides(context), overwrite=overwrite, continue_from=continue_from
    )
    print_outcome(run)


@app.command()
def enclave(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The plan; with --check, a manifest.", show_default=False)
    ],
    join: Annotated[
        str | None, typer.Option(metavar="URL", help="Write a site's manifest, for the aggregator at this URL.")
    ] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="The party's data, still in the clear.")] = None,
    identity: Annotated[Path | None, typer.Option(metavar="DIR", help="The party's certificate folder.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("enclave"),
    host: Host = "",
    port: Port = 8443,
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="The site's HTTP proxy.")] = None,
    policy: PolicyFile = None,
    threads: Threads = None,
    key_name: Annotated[str, typer.Option(help="Gramine's key for the encrypted mounts.")] = "_sgx_mrsigner",
    libgomp: Annotated[bool, typer.Option("--libgomp", help="Preload Gramine's patched libgomp.")] = False,
    direct: Annotated[bool, typer.Option("--direct", help="For gramine-direct, which protects nothing.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Report what is wrong with a manifest of your own.")] = False,
) -> None:
    """Write a Gramine manifest for the aggregator or a site, or check one."""
    if check:
        findings = covey.deploy.enclave.check(file, threads=threads)
        print("\n".join(findings) or "Nothing was found.")
        raise typer.Exit(bool(findings))
    options: dict[str, Any] = {"host": host, "port": port, "proxy": proxy, "threads": threads, "key_name": key_name}
    identity = identity or (_SITE if join else _AGGREGATOR)
    for path in covey.deploy.enclave.write(
        file, out, join=join, data=data, identity=identity, libgomp=libgomp, direct=direct, policy=policy, **options
    ):
        print(f"Wrote {path}")
