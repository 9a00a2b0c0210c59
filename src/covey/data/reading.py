"""Defines the options that say how files are read."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from covey.core import Record
from covey.core.part import Count, OneOrSeveral
from covey.errors import SettingsError

if TYPE_CHECKING:
    from covey.data.columnar import Columnar

Splits: TypeAlias = Mapping[str, Callable[[], "Columnar"]]
"""A dataset's splits by name. Each is opened only when it is called."""

Names: TypeAlias = Annotated[tuple[str, ...], OneOrSeveral]


def _as_texts(marks: Any) -> Any:
    """Converts missing-value markers to text, since one such as -999 may be given as a number."""
    listed = marks if isinstance(marks, list | tuple) else [marks]
    return [str(mark) if type(mark) in (int, float) else mark for mark in listed]


class Reading(Record):
    client: str | None = None
    """The column of a table that says whose each row is. Without it, each file is one client."""
    split_column: str | None = None
    names: Names | None = None
    """The columns of a CSV file or a sheet that has no header."""
    sheet: str | None = None
    """The sheet to read, where a workbook has several tables."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    missing_values: Annotated[Names, BeforeValidator(_as_texts)] = ()
    """What stands for a missing value in a table, besides the usual marks."""
    verbatim: Names = ()
    """Columns of a table to keep exactly as written: not trimmed, not read as numbers, and no client ids merged."""
    text_columns: Names = ()
    """Like `verbatim`, for those of these columns that the source has. A task sets it."""
    require: Names = ()
    """Rows of a table that lack a value in one of these columns are left out, and counted."""
    shapes: dict[str, tuple[Count, ...]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The shapes of `tf.train.Example` features, which the files do not store."""
    ragged: Names = ()
    """`tf.train.Example` features whose length varies."""
    folders: Literal["clients", "classes"] = "clients"
    """What the top folders of pictures stand for. With classes, as in `ImageFolder`, there is one client."""
    image_size: tuple[Count, Count] | None = None
    """Resize encoded images to this height and width."""

    def only(self, format: str, *allowed: str) -> None:
        """Rejects any option that is set but is not `allowed` for this format."""
        for name, field in Reading.model_fields.items():
            if getattr(self, name) != field.default and name not in (*allowed, "image_size", "text_columns"):
                raise SettingsError(f"{name} does not apply to {format}. Leave it out.")
