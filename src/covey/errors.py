"""Errors that a user can fix. Each message names the cause and the fix."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from itertools import islice


class CoveyError(Exception):
    """Base of every error that the command line prints without a traceback."""

    exit_status = 1


class SettingsError(CoveyError):
    """A setting is unknown, has the wrong type, or does not fit the others."""

    exit_status = 2


class DataError(CoveyError):
    """Data is missing, malformed, or does not fit the model."""

    exit_status = 2


class RunError(CoveyError):
    """A run that had started could not go on."""


class ClientError(RunError):
    """Code run for one client raised. The message holds the client's id and the traceback."""


class DivergedError(RunError):
    """The model, or every client's update, is no longer finite."""


class OutOfMemoryError(RunError):
    """A device or the machine ran out of memory, and there was no worker left to drop."""


class StorageError(RunError):
    """A file of the run could not be written, or is damaged."""


def missing_extra(extra: str, what: str = "This") -> SettingsError:
    return SettingsError(f"{what} needs the extra {extra!r}. In Covey's folder, run: pip install '.[{extra}]'")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lays rows out as a table for a terminal, with each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def listed(noun: str, items: Collection[object]) -> str:
    """Formats items for a message, such as "clients 1, 2, 3, 4, 5 and 20 more"."""
    more = f" and {len(items) - 5} more" if len(items) > 5 else ""
    return f"{noun}{'s' * (len(items) > 1)} {', '.join(map(repr, islice(items, 5)))}{more}"


def abridged(texts: Iterable[str], most: int) -> str:
    """Joins the first `most` texts with commas, and adds "..." if there are more."""
    first = list(islice(texts, most + 1))
    return ", ".join(first[:most]) + ", ..." * (len(first) > most)


def printable(value: object) -> str:
    """Returns a value as text with control characters escaped, since names from files must not drive a terminal."""
    text = format(value, "g") if isinstance(value, float) else str(value)
    return text if text.isprintable() else ascii(text)


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest known name, or else all of them."""
    known = sorted(known)
    lowered = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(name.lower(), lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There is none to choose."
