"""Renders conversations with a chat template, and finds the assistant's answers in the text."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from covey.data.locating import CellError
from covey.errors import DataError

Messages = list[dict[str, Any]]
Span = tuple[int, int]

_ROLES = {"human": "user", "gpt": "assistant"}


def are_messages(cell: Any) -> bool:
    """Whether a cell that may be plain text is a list of messages."""
    cell = _parsed(cell)
    return (
        isinstance(cell, list) and bool(cell) and isinstance(cell[0], Mapping) and bool({"role", "from"} & {*cell[0]})
    )


def as_messages(cell: Any, column: str) -> Messages:
    """Reads a list of `role` and `content`, or of ShareGPT's `from` and `value`. In a CSV file it is JSON."""
    entries = _parsed(cell)
    messages = []
    for entry in entries if isinstance(entries, list) and entries else [entries]:
        if entries is entry or not (message := _message(entry)):
            raise CellError(
                f"The column {column!r} should hold lists of messages, each with a role and a text as its content, "
                f"but has {str(entry)[:80]!r}. Fix or remove that row.",
                column,
                lambda other: other in (entry, cell),  # noqa: B023 (the loop ends here)
            )
        messages.append(message)
    return messages


def _parsed(cell: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    return cell


def _message(entry: Any) -> dict[str, Any] | None:
    if not isinstance(entry, Mapping):
        return None
    fields = {name: value for name, value in entry.items() if value is not None}  # Arrow gives all rows all fields
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and fields.get("tool_calls"):
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        return None
    return fields | {"role": _ROLES.get(role := role.strip().lower(), role), "content": content}


def rendered(tokenizer: Any, messages: Messages, first_answer: int = 0) -> tuple[str, list[Span]]:
    """Returns the conversation's text, and where the assistant speaks, from that message on.

    An answer runs from the end of its header through the mark that closes its turn, so that the model learns to stop.
    """

    def render(turns: Sequence[Mapping[str, Any]], **options: bool) -> str:
        try:
            return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except Exception as error:  # a template may raise anything
            roles = ", ".join(message["role"] for message in messages[:8])
            raise DataError(
                f"The chat template refuses a conversation with the roles {roles}: {error}. "
                "Fix the messages, or give another chat_template."
            ) from None

    text, spans = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < first_answer:
            continue
        so_far = text if index == len(messages) - 1 else render(messages[: index + 1])
        content = message["content"].rpartition("</think>")[2].strip()
        # A template cannot write an empty conversation.
        before = render(messages[:index], add_generation_prompt=True) if index else so_far[: so_far.rfind(content)]
        start = _shared_length(text, before)
        if text.startswith(so_far):
            spans.append((start, len(so_far)))
            continue
        # Some templates write a turn differently once another follows, for instance without its reasoning.
        if (found := text.find(content, start)) < 0:
            raise DataError(f"The chat template rewrites the answer {content[:60]!r}. Give another chat_template.")
        end, closing = found + len(content), so_far[so_far.rfind(content) + len(content) :]
        spans.append((found, end + _shared_length(text[end:], closing)))
    return text, spans


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (they are no paths)
