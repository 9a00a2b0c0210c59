"""Reads `[<split>/]<client>/[<class>/]<image>`, or `[<split>/]<class>/<image>`.

The list of files is imported, and the images are read in place.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from covey.data import images
from covey.data.columns import field
from covey.data.formats.listing import files_in, folders_in, is_split, refuse_strays, split_folders
from covey.data.reading import Reading, Splits
from covey.data.store.writer import StoreWriter, imported
from covey.errors import DataError


def pictures_under(folder: Path, depth: int = 4) -> Iterator[Path]:
    yield from (file for file in files_in(folder) if file.suffix.lower() in images.SUFFIXES)
    if depth:
        for inner in folders_in(folder):
            yield from pictures_under(inner, depth - 1)


def open_image_folders(path: Path, options: Reading) -> Splits:
    options.only("image folders", "folders")
    splits, has_clients = split_folders(path), options.folders == "clients"
    layout, class_depth = ("<client>/ or all in <client>/<class>/", 3) if has_clients else ("<class>/", 2)

    def pictures() -> Iterator[Path]:
        return (file for folder in splits.values() for file in pictures_under(folder))

    def fill(store: StoreWriter) -> None:
        refuse_strays(path, [file for folder in folders_in(path) for file in islice(pictures_under(folder), 1)])
        depths = {
            len(file.relative_to(folder).parts): file for folder in splits.values() for file in pictures_under(folder)
        }
        if set(depths) not in ({2}, {class_depth}):
            raise DataError(
                f"Images should all lie in {layout}, but {path} has "
                f"{' and '.join(str(file.relative_to(path)) for file in depths.values())}. Move them."
            )
        classes = sorted({file.parent.name for file in pictures()}) if class_depth in depths else []
        if classes and all(map(is_split, classes)):
            raise DataError(f"{path} has its splits inside its clients. Turn that round, to <split>/<client>/<image>.")
        labels = {name: label for label, name in enumerate(classes)}
        picture = field("image", pa.string(), encoding="image-file", mode="L")  # the store widens it as it needs
        schema = pa.schema([picture, *([field("label", pa.int64(), names=classes)] if classes else [])])
        for split, folder in splits.items():
            for inner in folders_in(folder):
                client, files = inner.name if has_clients else "all", pictures_under(inner)
                while chunk := list(islice(files, 4096)):
                    columns = [list(map(str, chunk)), [labels.get(file.parent.name) for file in chunk]]
                    store.split(split).add(client, pa.table(columns[: len(schema)], schema=schema))

    return imported("image folders", path, pictures(), options, fill)
