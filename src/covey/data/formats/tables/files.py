"""Imports table files, which may be of several formats, as one table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from covey.data.formats.archives import plain_name
from covey.data.formats.listing import common_folder, place, split_and_client
from covey.data.formats.tables.delimited import read_delimited
from covey.data.formats.tables.grouping import write_grouped
from covey.data.formats.tables.part import Part
from covey.data.formats.tables.records import read_json, read_parquet
from covey.data.reading import Reading, Splits
from covey.data.spelling import folded_name
from covey.data.store.writer import StoreWriter, imported
from covey.errors import DataError

_OPTIONS = {
    "CSV": ("names", "delimiter", "encoding"),
    "JSON": ("encoding",),
    "JSON Lines": ("encoding",),
    "Parquet": (),
    "spreadsheet": ("names", "sheet"),
}
_SUFFIXES = {"JSON": "json", "JSON Lines": "jsonl|ndjson", "Parquet": "parquet|pq", "spreadsheet": "xls[xmb]?|ods"}


def open_tables(path: Path, files: Sequence[Path], others: Sequence[Path], options: Reading) -> Splits:
    """Imports `files`, and those of `others` that are further parts of the same table."""
    formats = sorted({_format(file) for file in (*files, *others)})
    allowed = (name for format in formats for name in _OPTIONS[format])
    common = ("client", "split_column", "require", "decimal", "missing_values", "verbatim")
    options.only(f"{' and '.join(formats)} files", *common, *allowed)

    def fill(store: StoreWriter) -> None:
        reasons = reasons_to_leave_out(files, others, options)
        splits = place(sorted([*files, *(file for file in others if file not in reasons)]))
        if options.client is None:
            for clients_by_file in splits.values():
                for client, times in Counter(clients_by_file.values()).items():
                    if times > 1 and "=" not in client:
                        raise DataError(
                            f"{times} files of {path} would be the one client {client!r}. Remove or rename some."
                        )
        parts = (
            replace(read_part(file, options), split=split, client=client)
            for split, clients_by_file in splits.items()
            for file, client in clients_by_file.items()
        )
        write_grouped(parts, store, options)
        for writer in store.splits.values():
            writer.notes += [f"Left out {file}: {reason}" for file, reason in reasons.items()]

    format = " and ".join(sorted(set(map(_format, files))))
    return imported(format, path, [*files, *others], options, fill, revision=2)


def reasons_to_leave_out(files: Sequence[Path], others: Sequence[Path], options: Reading) -> dict[Path, str]:
    """Finds among `others` the copies of a file, and what is not this table: notes, code books and results."""
    root = common_folder([*files, *others])
    known: dict[tuple[str | None, str], Path] = {}
    for file in files:
        split, _, stem = split_and_client(file, root)
        twin = known.setdefault((split, stem), file)
        if twin.parent == file.parent and _format(twin) != _format(file):
            raise DataError(f"{twin} and {file} look like copies of one table. Remove one, or choose with a pattern.")
    columns = _columns(files[0], options) if others else set()
    reasons = {}
    for file in others:
        split, _, stem = split_and_client(file, root)
        try:
            if (split, stem) in known:
                reasons[file] = f"it is named like {known[split, stem]}, which is read. Rename it if it is no copy."
            elif 2 * len(columns & _columns(file, options)) <= len(columns):
                reasons[file] = f"it does not have the columns of {files[0]}."
        except DataError as error:
            reasons[file] = str(error)
    return reasons


def _columns(file: Path, options: Reading) -> set[str]:
    return {
        folded_name(name) for name in getattr(next(iter(read_part(file, options).tables), None), "column_names", ())
    }


def _format(file: Path) -> str:
    suffix = Path(plain_name(file)).suffix[1:].lower()
    return next((format for format, suffixes in _SUFFIXES.items() if re.fullmatch(suffixes, suffix)), "CSV")


def read_part(file: Path, options: Reading) -> Part:
    if (format := _format(file)) == "spreadsheet":
        from covey.data.formats.tables.workbooks import read_workbook

        return read_workbook(file, options)
    return {"CSV": read_delimited, "Parquet": read_parquet}.get(format, read_json)(file, options)
