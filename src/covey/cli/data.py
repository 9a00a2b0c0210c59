"""`covey data`: look at, convert and fetch datasets, and clear the cache."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.errors import SettingsError, printable, suggest

if TYPE_CHECKING:
    from covey.config.text import Table

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at, convert and fetch datasets.")

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a folder, a pattern or a dataset's name.")]
Split = Annotated[list[str] | None, typer.Option("--split", help="Only this split. Repeatable.")]
Client = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds each row's client id.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How to read it, such as decimal=, or names=[...]."),
]


def reading_options(client: str | None, settings: list[str] | None) -> "Table":
    from covey.config.text import override

    return override({"client": client} if client else {}, settings or ())


@app.command()
def info(
    source: Source,
    split: Split = None,
    client: Client = None,
    settings: Set = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column whose skew is plotted.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save that plot, as PNG, PDF or SVG.")] = None,
) -> None:
    """Show the clients, their sizes, the columns and the label skew."""
    from covey.data.opening import Dataset
    from covey.data.overview import LabelSkew, overview, usual_label

    dataset = Dataset(source, **reading_options(client, settings))
    usual = dataset.find("train") or min(dataset.splits, key=lambda name: "train" not in name)
    for index, name in enumerate(split or [usual]):
        data = dataset.open(name)
        shown = dataset.find(name)
        splits = ", ".join(printable(other) + (" (shown)" if other == shown else "") for other in dataset.splits)
        print(f"format    {data.format}\nsplits    {splits}\n{overview(data)}\n")
        if column := label or usual_label(data.columns):
            skew = LabelSkew.of(data, column)
            print(f"{skew}\n")
            if plot and index == 0:
                skew.save(plot)
        elif plot:
            raise SettingsError("Which column holds the labels? Name it with --label.")


@app.command("import")
def import_(
    source: Source,
    store: Annotated[Path, typer.Argument(metavar="STORE", help="The folder to write.")],
    split: Split = None,
    client: Client = None,
    settings: Set = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace splits that the store has already.")] = False,
) -> None:
    """Convert a dataset into a Covey store, which is self-contained and the fastest to read."""
    from covey.data.opening import Dataset
    from covey.data.store.conversion import copy_clients
    from covey.data.store.writer import writing_store

    dataset = Dataset(source, **reading_options(client, settings))
    with writing_store(store.expanduser().resolve(), f"Writing {store}", overwrite) as writer:
        for name in dict.fromkeys(split or dataset.splits):
            copy_clients(dataset.open(name), writer.split(name))
    for name, written in writer.splits.items():
        print(f"{printable(name)}: {len(written.index):,} clients, {written.index.rows:,} examples")


@app.command()
def download(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Without one, the datasets are listed.")] = None,
) -> None:
    """Fetch a named dataset into the cache. A download that was cut off resumes."""
    from covey.data.catalog import CATALOG

    if name is None:
        print("\n".join(f"{entry.name:<14} {entry.licence}" for entry in CATALOG.values()))
    elif name not in CATALOG:
        raise SettingsError(f"There is no dataset {name!r}. {suggest(name, CATALOG)}")
    else:
        print(*CATALOG[name].fetch_all(), f"Licence: {CATALOG[name].licence}", sep="\n")


@app.command()
def cache(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these entries.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete them. Each is made again when it is needed.")] = False,
) -> None:
    """List or clear the cache: the copies that Covey has made of your data, and its downloads."""
    from rich.filesize import decimal

    from covey.data.cache import cache_entries, cache_folder

    known = {entry.name: entry for entry in cache_entries()}
    if unknown := [name for name in names or () if name not in known]:
        raise SettingsError(f"The cache has no entry {unknown[0]!r}. {suggest(unknown[0], known)}")
    entries = [known[name] for name in dict.fromkeys(names or known)]
    for entry in entries:
        print(
            f"{decimal(entry.bytes):>10}  {printable(entry.name)}  from {printable(entry.source or 'an unknown file')}"
        )
        if clear:
            entry.delete()
    size = decimal(sum(entry.bytes for entry in entries))
    total = f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {size}"
    print(f"Deleted {total}, from {cache_folder()}" if clear else f"{total}, in {cache_folder()}")
