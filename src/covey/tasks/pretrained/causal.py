"""Next-token prediction on text, on prompts with completions, or on conversations."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import StrictBool, model_validator
from torch import Tensor

from covey.core import Batch, PooledMetric
from covey.core.metrics import IGNORED
from covey.core.tree import logits_of
from covey.core.types import Loss, Metric, Weighting
from covey.data import FederatedData
from covey.data.reading import Names
from covey.errors import DataError, SettingsError, abridged
from covey.metrics import Perplexity
from covey.tasks.pretrained.chat import Messages, Span, are_messages, as_messages, rendered
from covey.tasks.pretrained.tokens import TextEncoder, TextTask, as_text, padded

_EVALUATED_LOGITS = 2**26


@dataclass(frozen=True)
class _Columns:
    """One of: a text, a prompt's parts and a completion, or messages."""

    text: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    messages: str | None = None

    @property
    def names(self) -> list[str]:
        return list(filter(None, (self.text, *self.prompt, self.completion, self.messages)))


USUAL_COLUMNS = (
    _Columns(messages="messages"),
    _Columns(messages="conversations"),
    _Columns(prompt=("prompt",), completion="completion"),
    _Columns(text="text"),
    _Columns(text="snippets"),
)


class CausalLM(TextTask):
    """Fine-tunes a language model to predict the next token: of all of a text, and otherwise only of the answers.

    The loss and the perplexity are means over those tokens, and clients weigh as many as they trained on.
    """

    kind: ClassVar[str] = "causal-lm"
    weighting: ClassVar[Weighting] = "tokens"
    _auto_class = "AutoModelForCausalLM"
    _what = "a causal language model"
    _peft_task = "CAUSAL_LM"

    text: str | None = None
    prompt: Names = ()
    """Several columns are joined by blank lines."""
    completion: str | None = None
    messages: str | None = None
    """These four name the columns. By default they are `messages`, `prompt` and `completion`, or `text`."""
    chat_template: StrictBool | str = True
    """Whether to use the model's own, if it has one; or a Jinja template, or the path of a file that holds one."""

    @model_validator(mode="after")
    def _names_one_form(self) -> Self:
        if sum(map(bool, (self.text, self.prompt or self.completion, self.messages))) > 1:
            raise ValueError("name only one of: text, prompt and completion, or messages.")
        return self

    @property
    def loss(self) -> Loss:
        return next_token_loss

    @property
    def metrics(self) -> Mapping[str, Metric | PooledMetric]:
        return {"perplexity": Perplexity()}

    @property
    def text_columns(self) -> Sequence[str]:
        return [name for columns in self._choices for name in columns.names]

    @property
    def evaluation_batch_size(self) -> int:
        return max(1, min(32, _EVALUATED_LOGITS // (self._length * len(self._tokenizer))))

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        first = data._first()
        present = list(first) if isinstance(first, Mapping) else []
        columns = next((choice for choice in self._choices if set(choice.names) <= set(present)), None)
        if columns is None:
            wanted = ", or ".join(" and ".join(map(repr, choice.names)) for choice in self._choices)
            has = abridged(map(repr, present), 8) or "no named ones"
            raise DataError(
                f"The task causal-lm needs the column {wanted}. The data has {has}. "
                'Name yours in the task, as in text = "body", or prompt = "question" and completion = "answer".'
            )
        encoder = _NextTokens(self._preprocessor, self._length, columns, self.model)
        return self._tokenized(data, columns.names, encoder, training)

    @property
    def _choices(self) -> Sequence[_Columns]:
        if self.prompt or self.completion:
            return [_Columns(prompt=self.prompt or ("prompt",), completion=self.completion or "completion")]
        return [_Columns(self.text, messages=self.messages)] if self.text or self.messages else USUAL_COLUMNS

    @cached_property
    def _preprocessor(self) -> Any:
        tokenizer, template = copy.copy(self._tokenizer), self.chat_template
        if isinstance(template, str) and "{" not in template:
            if not (file := self.relative_to / Path(template).expanduser()).is_file():
                raise SettingsError(f"chat_template is no Jinja template, and there is no file {file}. Correct it.")
            template = file.read_text("utf-8-sig")
        if template is not True:
            tokenizer.chat_template = template or None
        return tokenizer

    @torch.no_grad()
    def _check(self, model: Any) -> None:
        first, second = model(input_ids=torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits[:, 0].float()
        if (first - second).norm() > 1e-3 * first.norm():
            raise SettingsError(
                f"{self.model} looks at later tokens, so it would see what it is to predict. Choose a causal model, "
                "such as GPT-2 or Llama, or use the task text-classification."
            )


def next_token_loss(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits_of(output).flatten(0, 1), targets.flatten())


class _NextTokens(TextEncoder):
    """Encodes next-token inputs and targets. They are padded on the right, so a causal model needs no mask."""

    def __init__(self, tokenizer: Any, max_length: int, columns: _Columns, model: str) -> None:
        super().__init__(tokenizer, max_length)
        self._columns, self._model = columns, model

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        ids, labels = zip(*self._examples(batch), strict=True)
        inputs = padded([row[: self.max_length][:-1] for row in ids], 0)
        return {"input_ids": inputs}, padded([row[1 : self.max_length] for row in labels], IGNORED)

    def measure(self, batch: Mapping[str, Any]) -> Iterable[tuple[int, bool]]:
        for ids, labels in self._examples(batch):
            yield len(ids), any(label != IGNORED for label in labels[1 : self.max_length])

    def _examples(self, batch: Mapping[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields each example's tokens, and those again with all but the answers ignored."""
        columns = self._columns
        if columns.text:
            yield from (self._plain("", as_text(cell, columns.text)) for cell in batch[columns.text])
        elif columns.messages:
            yield from (self._chat(as_messages(cell, columns.messages)) for cell in batch[columns.messages])
        elif columns.completion:
            for completion, *parts in zip(
                batch[columns.completion], *(batch[name] for name in columns.prompt), strict=True
            ):
                yield self._completed(parts, completion, columns.completion)

    def _completed(self, parts: Sequence[Any], completion: Any, column: str) -> tuple[list[int], list[int]]:
        names = self._columns.prompt
        if len(parts) == 1 and are_messages(parts[0]):
            earlier = as_messages(parts[0], names[0])
            if are_messages(completion):
                return self._chat(earlier + as_messages(completion, column), len(earlier))
            return self._chat([*earlier, {"role": "assistant", "content": as_text(completion, column)}], len(earlier))
        # Of several parts, some may be missing, as Alpaca's `input` often is.
        texts = (
            as_text(part, name) for part, name in zip(parts, names, strict=True) if part is not None or len(parts) == 1
        )
        prompt, completion = "\n\n".join(filter(None, texts)), as_text(completion, column)
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return self._chat(turns) if self.tokenizer.chat_template else self._plain(prompt, completion)

    def _plain(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """Tokenizes the prompt and the completion as one text, and appends the end-of-text token."""
        ids, labels = self._labelled(self.encode(prompt + completion), [(len(prompt), len(prompt + completion))])
        if (end := self.tokenizer.eos_token_id) is None:
            return ids, labels
        kept = len(ids) - (ids[-1:] == [end])  # the tokenizer may have added it
        return [*ids[:kept], end], [*labels[:kept], end]

    def _chat(self, messages: Messages, first_answer: int = 0) -> tuple[list[int], list[int]]:
        if not self.tokenizer.chat_template:
            raise SettingsError(
                f"The data has chat messages, and {self._model} has no chat template to write them with. Choose an "
                "instruction-tuned model, or set chat_template to a Jinja template or its file."
            )
        text, answers = rendered(self.tokenizer, messages, first_answer)
        return self._labelled(self.encode(text, adds_special_tokens=False), answers)

    @staticmethod
    def _labelled(encoding: Any, answers: Sequence[Span]) -> tuple[list[int], list[int]]:
        """Returns the token ids and their labels. Only a token that ends inside an answer is labelled."""
        ids: list[int] = encoding.ids
        counted = (any(start < end <= stop for start, stop in answers) for _, end in encoding.offsets)
        return ids, [token if counts else IGNORED for token, counts in zip(ids, counted, strict=True)]
