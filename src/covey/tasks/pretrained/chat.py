"""Renders conversations with a chat template, and finds the assistant's answers in the text."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from covey.errors import DataError

Messages = list[dict[str, Any]]
Span = tuple[int, int]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def as_messages(cell: Any, column: str) -> Messages:
    """Reads a list of `role` and `content`, or of ShareGPT's `from` and `value`. In a CSV file it is JSON."""
    with suppress(ValueError, RecursionError):
        cell = json.loads(cell) if isinstance(cell, str) else cell
    messages = [_message(entry) for entry in cell] if isinstance(cell, list | tuple) else []
    if not messages or not all(isinstance(message.get("role"), str) for message in messages):
        raise DataError(
            f"The column {column!r} should hold lists of messages, such as "
            f'[{{"role": "user", "content": "Hi"}}, ...], but has {str(cell)[:80]!r}. Fix or remove that row.'
        )
    return messages


def _message(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        return {}
    fields = {name: value for name, value in entry.items() if value is not None}  # Arrow gives all rows all fields
    if "role" not in fields and isinstance(fields.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(fields["from"], fields["from"]), "content": fields.get("value", "")}
    return {"content": "", **fields}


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
        if message["role"] != "assistant" or index < max(first_answer, 1):
            continue
        start = _shared_length(text, render(messages[:index], add_generation_prompt=True))
        so_far = text if index == len(messages) - 1 else render(messages[: index + 1])
        if text.startswith(so_far):
            spans.append((start, len(so_far)))
            continue
        # Some templates write a turn differently once another follows, for instance without its reasoning.
        content = str(message["content"]).rpartition("</think>")[2].strip()
        if (found := text.find(content, start)) < 0:
            raise DataError(f"The chat template rewrites the answer {content[:60]!r}. Give another chat_template.")
        end, closing = found + len(content), so_far[so_far.rfind(content) + len(content) :]
        spans.append((found, end + _shared_length(text[end:], closing)))
    return text, spans


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (they are no paths)
