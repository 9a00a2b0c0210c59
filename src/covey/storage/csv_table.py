"""Writes CSV in which users' text stays text, and a CSV file that can grow."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from covey.storage.folders import write_whole, writing

_FORMULA = re.compile(r"'*\s*[=+@-]")
_NUMBER = re.compile(r"[-+]\d*[.,]?\d+([eE][-+]?\d+)?", re.ASCII)


class CsvTable:
    """A file of `rows`. A further row is appended in one write, unless it has a new column, so the cost is linear."""

    def __init__(self, path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        self.path, self._rows = path, list(rows)
        self._write_whole()

    def append(self, row: Mapping[str, Any]) -> None:
        self._rows.append(row)
        if row.keys() - self._columns or not self.path.exists():
            self._write_whole()
        else:
            with writing(self.path), self.path.open("ab") as file:
                file.write(encode_csv([map(row.get, self._columns)]))

    def _write_whole(self) -> None:
        names = dict.fromkeys(name for row in self._rows for name in row)
        self._columns = sorted(names, key=lambda name: name in ("reason", "folder"))
        write_whole(self.path, encode_csv([self._columns, *(map(row.get, self._columns) for row in self._rows)]))


def encode_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_escape_formula, line) for line in lines)
    return text.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    """Quotes text that a spreadsheet would take for a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
