"""Helps a message to name bad values, and finds their file and row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from covey.data.layers import root
from covey.data.views import FederatedData
from covey.errors import DataError

Test = Callable[[Any], bool]


class CellError(DataError):
    """An error about the cells of a column that pass a test, raised where only a batch is at hand."""

    def __init__(self, message: str, column: str, test: Test) -> None:
        super().__init__(message)
        self.column, self.test = column, test


def missing_cells(column: str) -> CellError:
    message = f"Some examples have no {column!r}. Leave them out with require = [{column!r}]."
    return CellError(message, column, lambda cell: cell is None)


def python_values(column: Any) -> list[Any]:
    """Returns a batch's column as Python values, with None for a missing one."""
    return [
        None if value != value else value for value in (column if isinstance(column, list | tuple) else column.tolist())
    ]


def cells(data: FederatedData, name: str) -> Iterator[Any]:
    return (value for batch in data.select([name]).pooled(4096, shuffle=False) for value in python_values(batch[name]))


def place_of(data: FederatedData, name: str, test: Test) -> str:
    """Returns "file, row 7: " for the column's first cell that passes `test`, or nothing if it is from no file."""
    if hasattr(source := root(data), "_where"):
        with suppress(DataError, TypeError):  # a `map` may have made the column
            for row, value in enumerate(cells(source, name)):
                if any(map(test, _scalars(value))):
                    return f"{source._where(row)}: "
    return ""


def _scalars(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [scalar for item in value for scalar in _scalars(item)]
    return [None if value != value else value]


@contextmanager
def locating(data: FederatedData) -> Iterator[None]:
    """Adds the file and row to a `CellError`."""
    try:
        yield
    except CellError as error:
        raise DataError(f"{place_of(data, error.column, error.test)}{error}") from None
