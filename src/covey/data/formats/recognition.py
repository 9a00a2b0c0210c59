"""Recognises the format of a file, a folder or a pattern: each file by its first bytes and its name, in one way.

Each reader is imported only when its format is met, so that the others' libraries need not be installed.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from covey.data import images
from covey.data.formats.archives import decompressed, extracted, is_compressed, plain_name, unpacked
from covey.data.formats.fixed_records import CIFAR_NAME, IDX_NAME, open_cifar, open_idx
from covey.data.formats.image_folders import open_image_folders
from covey.data.formats.listing import file_names, folders_in, is_split, list_files, place
from covey.data.formats.speeches import open_speeches
from covey.data.reading import Reading, Splits
from covey.data.store.reader import MANIFEST, open_store
from covey.errors import DataError, abridged

logger = logging.getLogger("covey")

_BY_NAME = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "store": re.escape(MANIFEST),
        "FLAIR": r"labels_and_metadata\.json|flair_metadata\.json",
        "companion": r"label_to_index\.json|.*labels[-.]idx1[-.]ubyte|(batches\.meta|.*label_names)\.txt|readme\.html",
        "TFRecord": r".*\.tfrecords?",
        "CIFAR": CIFAR_NAME.pattern,
        "IDX": IDX_NAME.pattern,
        "HDF5": r"(?i).*\.(h5|hdf5)",
        "table": r"(?i).*\.(csv|tsv|tab|data|jsonl|ndjson|parquet|pq)",
        "workbook": r"(?i).*\.(xls[xmb]?|ods)",
        "image": rf"(?i).*({'|'.join(map(re.escape, images.SUFFIXES))})",
        "arrays": r"(?i).*\.(np[yz]|pkl|pickle|pth?)",
        "unknown": r"(?i)(readme|licen[sc]e|changelog|notice)(\.(txt|md|rst))?",
    }.items()
}
_BY_CONTENT = {
    kind: re.compile(pattern, re.DOTALL)
    for kind, pattern in {
        "SQLite": rb"SQLite format 3\0",
        "archive": rb"PK\x03\x04|.{257}ustar",
        "HDF5": rb"\x89HDF",
    }.items()
}
_TABLES = ("table", "workbook", "JSON rows", "text")
_KINDS = (
    *("store", "FLAIR", "TFRecord", "CIFAR", "IDX", "HDF5", "table", "LEAF", "image", "workbook", "JSON rows"),
    *("SQLite", "play", "text", "archive", "JSON", "arrays"),
)
"""The kinds of data file. Of those in one folder, the first is the dataset."""
_WEAK = _KINDS[_KINDS.index("workbook") :]
"""Files of these kinds often lie above a dataset, so they count only if no subfolder holds one."""


class DatasetFiles(NamedTuple):
    kind: str
    root: Path
    names: list[str]
    others: list[str]
    """Tables in other formats or in subfolders, which may be further parts of the same one."""

    @property
    def tables(self) -> tuple[list[Path], list[Path]] | None:
        files, others = ([self.root / name for name in names] for names in (self.names, self.others))
        return (files, others) if self.kind in _TABLES else None


def recognize(path: Path, options: Reading) -> Splits:
    """Opens the dataset that `path` names."""
    kind, root, names, _ = found = find_files(path, options)
    if kind == "TFRecord":
        from covey.data.formats.tfrecord import open_tfrecords

        return open_tfrecords(root, names, options)
    if kind == "image":
        return _image_folders(path, names, options)
    if found.tables:
        from covey.data.formats.tables.files import open_tables

        return open_tables(path, *found.tables, options)
    return _open(kind, path, [root / name for name in names], options)


def find_files(path: Path, options: Reading) -> DatasetFiles:
    """Returns the files of the dataset that `path` names, and warns of each that is not part of that dataset."""
    if path.is_dir() and (index := [name for name in file_names(path) if _kind_by_name(name) in ("store", "FLAIR")]):
        root, names = path, index  # which spares a walk through all their files
    else:
        root, names = list_files(path)
    files: dict[str, list[str]] = defaultdict(list)
    for name in names:
        files[_kind(root, name, options, is_named=not path.is_dir())].append(name)
    kind = min(files.keys() & _KINDS, key=lambda kind: _rank(kind, files), default=None)
    if kind is None:
        raise DataError(
            f"{path} is in no format that Covey knows. It reads its own stores; TensorFlow Federated's SQLite, HDF5 "
            "and TFRecord files; FLAIR; LEAF JSON; CIFAR's binary batches; IDX; image folders; CSV, JSON, Parquet and "
            "spreadsheets; and archives of these. For anything else, use data.write."
        )
    depth = min(map(_depth, files[kind]))
    chosen = [name for name in files[kind] if kind in ("image", "TFRecord") or _depth(name) == depth]
    if kind == "text":
        chosen = [_likeliest_table(root, chosen)]
    others = sorted({name for table in _TABLES for name in files[table]} - {*chosen}) if kind in _TABLES else []
    if kind not in ("store", "FLAIR") and (unread := sorted({*names} - {*chosen, *others, *files["companion"]})):
        logger.warning(
            "Left out %d file%s of %s, beside its %s files: %s",
            *(len(unread), "s" * (len(unread) > 1), path, "table" if kind in _TABLES else kind, abridged(unread, 10)),
        )
    return DatasetFiles(kind, root, chosen, others)


def _rank(kind: str, files: dict[str, list[str]]) -> tuple[bool, int, int]:
    """Prefers the kind that is nearest the top. Pictures count only in subfolders, and if they are most files."""
    depths = set(map(_depth, files[kind]))
    if kind != "image":
        return kind in _WEAK, min(depths), _KINDS.index(kind)
    others = sum(len(files.get(other, ())) for other in _KINDS if other != kind and other not in _WEAK)
    is_dataset = max(depths) > 0 and len(files[kind]) > others and "FLAIR" not in files
    return not is_dataset, 0 if is_dataset else 2**16, _KINDS.index(kind)


def _likeliest_table(root: Path, names: list[str]) -> str:
    """Returns a text file whose first line has the usual number of delimiters, since notes may lie among tables."""
    delimiters = {}
    for name in names:
        with unpacked(root / name) as stream:
            delimiters[name] = len(re.findall(rb"[,;\t|]", stream.readline(2**20)))
    files_with = Counter(filter(None, delimiters.values()))
    return max(names, key=lambda name: (files_with[delimiters[name]], delimiters[name]))


def _depth(name: str) -> int:
    return sum(not is_split(folder) for folder in name.split("/")[:-1])


def _kind_by_name(name: str) -> str | None:
    plain = plain_name(name.rpartition("/")[2])
    return next((kind for kind, pattern in _BY_NAME.items() if pattern.fullmatch(plain)), None)


def _kind(root: Path, name: str, options: Reading, is_named: bool) -> str:
    """Returns a file's kind. Text of any name is a table if it `is_named`, alone or by a pattern."""
    if kind := _kind_by_name(name):
        return kind
    with (root / name).open("rb") as file:
        head = file.read(2**12)
    # A plain TFRecord file can begin with gzip's magic number by chance, so its checksum is tested first.
    if is_compressed(head) and not _is_tfrecord(head):
        with unpacked(root / name) as stream:
            head = stream.read(2**12)
    if _is_tfrecord(head):
        return "TFRecord"
    suffix = Path(plain_name(name)).suffix.lower()
    kind = next((kind for kind, pattern in _BY_CONTENT.items() if pattern.match(head)), None)
    if kind or re.fullmatch(r"\.(sqlite3?|db)", suffix):
        return "unknown" if suffix in (".docx", ".pptx", ".odt") else kind or "SQLite"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        head = head.decode("utf-16", "replace").encode()
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if suffix == ".json":
        if re.match(rb'\{\s*"(users|user_data|num_samples|hierarchies)"', head):
            return "LEAF"
        return "JSON rows" if re.match(rb"\[|\{[^\r\n]*\}\s*[\r\n]\s*\{", head) else "JSON"
    if suffix == ".txt" and re.match(rb"[^\n,;\t]{1,80}:\r?\n[^\r\n]", head) and not options.client:
        return "play"
    return "text" if (suffix in (".txt", ".dat") or is_named) and b"\0" not in head else "unknown"


def _open(kind: str, path: Path, files: Sequence[Path], options: Reading) -> Splits:
    if kind in ("CIFAR", "IDX"):
        return (open_cifar if kind == "CIFAR" else open_idx)(files, options)
    if kind == "HDF5":
        from covey.data.formats.tff_hdf5 import open_hdf5

        return open_hdf5([decompressed(file) if plain_name(file) != file.name else file for file in files], options)
    if kind in ("LEAF", "JSON"):
        from covey.data.formats.leaf import open_leaf

        return open_leaf(path, place(files), options)
    file = files[0]
    if kind == "arrays":
        raise DataError(
            f"{file} holds NumPy arrays or a pickle, which name no clients, and Covey unpickles nothing. "
            "Load it yourself, and pass the arrays to data.from_clients, data.partition or data.write."
        )
    if kind == "FLAIR":
        from covey.data.formats.flair import open_flair

        return open_flair(file, options)
    if len(files) > 1:
        fix = {"play": "Name one, or join them into one file", "archive": "Name one, or unpack them into one folder"}
        raise DataError(
            f"{path} holds {len(files)} {kind}{' file' * (kind == 'SQLite')}s, such as {file} and {files[1]}, and "
            f"each is a dataset of its own. {fix.get(kind, 'Name one')}."
        )
    if kind == "store":
        options.only("a store")
        return open_store(file.parent)
    if kind == "SQLite":
        from covey.data.formats.tff_sqlite import open_sqlite

        return open_sqlite(file, options)
    if kind == "play":
        return open_speeches(file, options)
    folder = extracted(file)
    try:
        return recognize(folder, options)
    except DataError as error:  # the user knows the archive, and not its copy in the cache
        raise DataError(str(error).replace(str(folder), str(file))) from None


def _image_folders(path: Path, names: list[str], options: Reading) -> Splits:
    """Opens the pictures, below any lone folders that only wrap them, as an archive's top folder does."""
    if not path.is_dir() or not any("/" in name for name in names):
        raise DataError(
            f"{path} holds pictures, but no folders of {options.folders}. Name a folder of "
            "[<split>/]<client>/[<class>/]<image>, or of [<split>/]<class>/<image> with folders = 'classes'."
        )
    below, levels = names[0].count("/"), 2 if options.folders == "clients" else 1
    while len(inner := folders_in(path)) == 1 and below > levels and not is_split(inner[0].name):
        path, below = inner[0], below - 1
    return open_image_folders(path, options)


def _is_tfrecord(head: bytes) -> bool:
    if head[4:8] != bytes(4) or not any(head[:4]):  # no length, so no need for the checksum's library
        return False
    from covey.data.formats.tfrecord import begins_like_one

    return begins_like_one(head)
