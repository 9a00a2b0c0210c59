"""Classifies text or images with a pretrained body and a new head."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import torch
from PIL import Image
from pydantic import BeforeValidator, Field
from torch import Tensor

from covey.core import Batch, ClientId, Key
from covey.data import FederatedData
from covey.data.classes import MOST_CATEGORIES, Vocabulary, refuse_outliers, settle_classes
from covey.data.encoding import as_numbers
from covey.data.examples import Rows
from covey.data.locating import CellError, cells, locating, missing_cells, python_values
from covey.data.numbering import class_names
from covey.data.reading import Names
from covey.data.spelling import folded, is_numeral
from covey.data.views import DataView
from covey.errors import DataError, SettingsError
from covey.tasks.pretrained.task import Pretrained
from covey.tasks.pretrained.tokens import TextEncoder, TextTask, as_text, padded


def _as_names(classes: Any) -> Any:
    numbered = range(classes) if type(classes) is int and classes <= MOST_CATEGORIES else classes
    return tuple(map(str, numbered)) if isinstance(numbered, range | list | tuple) else classes


@dataclass(frozen=True)
class _Labels:
    """Turns a column into class indices. A number is an index, unless the classes are themselves numbers."""

    column: str
    classes: tuple[str, ...]
    names: Mapping[int, str]
    """What the source's numbers stand for, if it says."""

    @cached_property
    def _indices(self) -> Vocabulary:
        indices, numbered = Vocabulary(self.classes), _as_names(len(self.classes))
        if self.classes == numbered or not any(is_numeral(name) or name in ("False", "True") for name in self.classes):
            indices.update((index, index) for index in range(len(self.classes)))
        return indices

    def __call__(self, batch: Mapping[str, Any]) -> Tensor:
        values, name = python_values(batch[self.column]), self.column
        indices = [self._indices[self.names.get(value, value)] for value in values]
        if -1 in indices:
            if (odd := values[indices.index(-1)]) is None:
                raise missing_cells(name)
            message = (
                f"The label {self.names.get(odd, odd)!r} is not among the classes, which by "
                "default are those in the training data. Fix it, or list them all in the task's classes."
            )
            raise CellError(message, name, lambda cell: cell == odd)
        return torch.tensor(indices)


class _Classification(Pretrained):
    inferred: ClassVar[tuple[str, ...]] = ("classes",)
    inherited: ClassVar[tuple[str, ...]] = ("classes", "lora_alpha")

    label: str = "label"
    classes: Annotated[tuple[str, ...], BeforeValidator(_as_names)] = ()
    """Their names in order, or their number. By default the training data's, sorted."""

    @property
    def evaluation_batch_size(self) -> int:
        return 32

    def fitted(self, train: FederatedData) -> Self:
        train = self._with_columns(train)
        with locating(train):
            classes = class_names(train, self.label) or self._classes_in(train)
        if not 2 <= len(classes) <= MOST_CATEGORIES:
            raise DataError(
                f"The label {self.label!r} has {len(classes):,} classes, and needs from 2 to {MOST_CATEGORIES:,}. "
                "Name another column as the task's label, or state its classes."
            )
        pretrained = [name for _, name in sorted(self._config.id2label.items())]  # its head may know these classes
        is_known = sorted(map(folded, pretrained)) == sorted(map(folded, classes))
        return self.replace(classes=pretrained if is_known else classes)

    def _classes_in(self, train: FederatedData) -> Sequence[Any]:
        try:
            counts = Counter(value for value in cells(train, self.label) if value is not None)
        except TypeError:
            raise DataError(f"{self.label!r} holds lists, and this task takes one class for each example.") from None
        if not counts or len(counts) > MOST_CATEGORIES or any(isinstance(value, str | bool) for value in counts):
            return settle_classes(train, self.label, counts)
        if not all(float(value).is_integer() for value in counts):
            raise DataError(f"The label {self.label!r} has fractions, and this task takes classes. Choose another.")
        numbers = sorted(map(int, counts))
        if numbers[0] < 0 and 0 in numbers:
            raise CellError(
                f"The label {self.label!r} is {numbers[0]}, which often marks an example that has none. Remove such "
                f"rows, or if it is a class, state classes = {numbers[:10]}.",
                self.label,
                lambda cell: cell == numbers[0],
            )
        refuse_outliers(self.label, counts, least=100)
        are_indices = numbers[0] == 0 and numbers[-1] < 2 * len(numbers)  # of which the training data may lack a few
        return range(numbers[-1] + 1) if are_indices else numbers

    @abstractmethod
    def _with_columns(self, data: FederatedData) -> FederatedData:
        """Returns the data with only the columns that the task reads."""

    def _labels(self, data: FederatedData) -> _Labels:
        return _Labels(self.label, self.classes, dict(enumerate(class_names(data, self.label))))

    def _loading_options(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.classes)),
            "label2id": {name: index for index, name in enumerate(self.classes)},
            "problem_type": "single_label_classification",
            "ignore_mismatched_sizes": True,  # a pretrained head for other classes
        }

    def _head(self, model: Any) -> Iterable[str]:
        children = model.named_children()
        return (name for name, child in children if child is not model.base_model and list(child.parameters()))


class TextClassification(_Classification, TextTask):
    """Fine-tunes a text model to tell the class of a text, or of a pair. Under LoRA the head is trained too."""

    kind: ClassVar[str] = "text-classification"
    _auto_class = "AutoModelForSequenceClassification"
    _what = "a text classifier"
    _peft_task = "SEQ_CLS"

    text: Annotated[Names, Field(min_length=1, max_length=2)] = ("text",)
    """The column, or the two of a pair."""

    @property
    def text_columns(self) -> Sequence[str]:
        return self.text

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        encoder = _Texts(self._preprocessor, self._length, self.text, self._labels(data))
        return self._tokenized(data, self.columns(data, [*self.text, self.label]), encoder, training)

    def _with_columns(self, data: FederatedData) -> FederatedData:
        return data.select(self.columns(data, [*self.text, self.label]))

    @cached_property
    def _preprocessor(self) -> Any:
        """The tokenizer. If it has no padding token, as a decoder's may not, it pads with its end-of-text token."""
        if (tokenizer := self._tokenizer).pad_token is None:
            if tokenizer.eos_token is None:
                raise SettingsError(f"The tokenizer of {self.model} has no token to pad with. Set its pad_token.")
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _loading_options(self) -> dict[str, Any]:
        return super()._loading_options() | {"pad_token_id": self._preprocessor.pad_token_id}

    @torch.no_grad()
    def _check(self, model: Any) -> None:
        model(input_ids=torch.tensor([self._preprocessor.backend_tokenizer.encode("a b").ids]))


class _Texts(TextEncoder):
    def __init__(self, tokenizer: Any, max_length: int, columns: Sequence[str], labels: _Labels) -> None:
        super().__init__(tokenizer, max_length)
        self.columns, self._labels = columns, labels

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        return self.inputs(batch), self._labels(batch)

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        encodings = [self.encode(*texts, truncates=True) for texts in self._rows(batch)]
        inputs = {
            "input_ids": padded([encoding.ids for encoding in encodings], self.tokenizer.pad_token_id),
            "attention_mask": padded([encoding.attention_mask for encoding in encodings], 0),
        }
        if "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = padded([encoding.type_ids for encoding in encodings], 0)
        return inputs

    def measure(self, batch: Mapping[str, Any]) -> Iterable[tuple[int, bool]]:
        self._labels(batch)  # so that a bad one shows before round 1
        return ((len(self.encode(*texts)), True) for texts in self._rows(batch))

    def _rows(self, batch: Mapping[str, Any]) -> Iterable[tuple[str, ...]]:
        return zip(*([as_text(cell, name) for cell in batch[name]] for name in self.columns), strict=True)


class ImageClassification(_Classification):
    """Fine-tunes a vision model, whose own processor prepares each image. Under LoRA the head is trained too."""

    kind: ClassVar[str] = "image-classification"
    _auto_class = "AutoModelForImageClassification"
    _what = "an image classifier"
    _peft_task = None

    image: str = "image"

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        encoder = _Pictures(self.image, self._preprocessor, getattr(torch, self.dtype))
        return _Processed(self._with_columns(data), encoder, self._labels(data))

    @cached_property
    def _preprocessor(self) -> Any:
        """The image processor, on Pillow so that pixels do not depend on whether torchvision is installed."""
        return self._files.load("AutoImageProcessor", "an image processor", backend="pil")

    @torch.no_grad()
    def _check(self, model: Any) -> None:
        pixels = self._preprocessor(Image.new("RGB", (32, 32)), return_tensors="pt")["pixel_values"]
        model(pixel_values=pixels.to(getattr(torch, self.dtype)))

    def _with_columns(self, data: FederatedData) -> FederatedData:
        if isinstance(data._first(), tuple | list):
            names = self.image, self.label
            return data.map(lambda pair: dict(zip(names, pair, strict=True)))
        return data.select(self.columns(data, [self.image, self.label]))


class _Pictures:
    takes_any_size = True

    def __init__(self, column: str, processor: Any, dtype: torch.dtype) -> None:
        self.columns, self.processor, self._dtype = (column,), processor, dtype

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        pictures = [self._picture(image) for image in batch[self.columns[0]]]
        return {"pixel_values": self.processor(pictures, return_tensors="pt")["pixel_values"].to(self._dtype)}

    def _picture(self, image: Any) -> Image.Image:
        if isinstance(image, Image.Image):
            return image.convert("RGB")
        pixels = as_numbers(image[None])[0, :3] if isinstance(image, Tensor) and image.ndim in (2, 3) else None
        if pixels is None or len(pixels) == 2 or not 0 <= pixels.min() <= pixels.max() <= 1:
            raise DataError(
                f"The column {self.columns[0]!r} should hold images: files, bytes from 0 to 255, or floats from 0 to "
                "1, with a height and a width. Leave normalising to the model's processor."
            )
        return Image.fromarray(pixels.mul(255).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())


class _Processed(DataView):
    """Reads the images one by one, so that each reaches the processor at its own size."""

    def __init__(self, source: FederatedData, encoder: _Pictures, labels: _Labels) -> None:
        super().__init__(source)
        self._function, self._labels = encoder, labels

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        examples = [self._source.read(client, rows[index : index + 1], key.fold(index)) for index in range(len(rows))]
        [column] = self._function.columns
        inputs = self._function.inputs({column: [example[column][0] for example in examples]})
        with locating(self._source):
            return inputs, torch.cat(list(map(self._labels, examples)))

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._function.processor.to_json_string()]
