"""Writes a first experiment file for a dataset, with a comment on each choice that was made from the data."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from covey.config.sources import IN_MEMORY
from covey.data.arguments import known_column
from covey.data.catalog import CATALOG
from covey.data.columnar import Columnar
from covey.data.locating import python_values
from covey.data.numbering import class_names
from covey.data.opening import Dataset
from covey.data.overview import usual_label
from covey.data.spelling import is_numeral, matching_names
from covey.data.supervised import ROW_INDEX, statistics_of
from covey.errors import DataError, SettingsError, abridged, printable
from covey.storage.folders import write_whole, writing
from covey.tasks.pretrained.causal import USUAL_COLUMNS

_MOST_CATEGORIES, _MOST_CLASSES, _LARGEST_SIDE, _COHORT = 50, 1000, 64, 20
_IDENTIFIER = re.compile(r"(.*[\W_])?(id|Id|ID)|.*[a-z](Id|ID)")
_POSTCODE = re.compile(r"(?i)(.*[\W_])?(zip|(zip|post|postal)[\W_]?code|plz)")
_DATE = re.compile(r"\d{1,4}([-./])\d\d?\1\d{1,4}\b")
_AMOUNT = re.compile(r"-?[$€£¥]? ?-?[\d,. ]+ ?\D{0,4}")


@dataclass
class _Column:
    """What one pass over a column of single numbers or of text has shown."""

    is_text: bool
    values: set[Any] = field(default_factory=set)
    """The distinct values. Collecting stops soon after `_MOST_CLASSES`."""
    present: int = 0
    missing: int = 0
    words: int = 0

    def add(self, batch: Any) -> None:
        cells = [cell for cell in python_values(batch) if cell is not None]
        self.present, self.missing = self.present + len(cells), self.missing + len(batch) - len(cells)
        self.words += sum(len(cell.split()) for cell in cells) if self.is_text else 0
        if len(self.values) <= _MOST_CLASSES:
            self.values.update(cells)

    @property
    def is_category(self) -> bool:
        return self.is_text and len(self.values) <= min(_MOST_CATEGORIES, self.present // 2)

    @property
    def is_class(self) -> bool:
        """Whether text can be a label. Many values that all have digits are more likely amounts with a unit."""
        is_amounts = len(self.values) > 20 and all(_AMOUNT.fullmatch(value) for value in self.values)
        return len(self.values) <= min(_MOST_CLASSES, self.present // 2) and not is_amounts

    @property
    def is_prose(self) -> bool:
        return not self.is_category and self.words >= 3 * self.present > 0

    @property
    def is_amount(self) -> bool:
        """Whether a label is to be regressed: it has fractions, or many values that do not count up from 0 or 1."""
        if self.is_text:
            return False
        is_numbering = min(self.values) in (0, 1) and max(self.values) < min(1.25 * len(self.values), _MOST_CLASSES)
        return any(value % 1 for value in self.values) or (len(self.values) > 20 and not is_numbering)


@dataclass
class _Choices:
    """The lines of the file that depend on what kind of data it is."""

    data: list[str]
    learner: list[str]
    """The `[model]` or `[task]` table."""
    client: list[str]
    top: list[str] = field(default_factory=list)


def write_starter_file(path: Path, source: str, reading: Mapping[str, Any], label: str | None) -> str:
    """Writes a new experiment file for the data at `source`, and returns its text."""
    if os.path.lexists(path):
        raise SettingsError(f"{path} exists. Move it, or choose another name with --out.")
    if source in IN_MEMORY:
        if reading or label:
            raise SettingsError(f"{source} is built in, and has no columns. Leave out --label, --client and --set.")
        model = ["[model]", 'kind = "mlp"  # or "cnn", or "my_module:build" for a model of your own']
        choices = _Choices([], model, ["lr = 0.1", "batch_size = 16", "epochs = 1"])
        text = _text([_line("source", source)], choices, clients=1, examples=len(IN_MEMORY[source]("train")))
    else:
        text = _for_files(source, _as_seen_from(path, source), reading, label)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text.encode())
    return text


def _as_seen_from(file: Path, source: str) -> str:
    """Returns the source as the file must write it, since a file's paths are relative to the file."""
    if source in CATALOG or source.startswith(("/", "~")):
        return source
    relative = os.path.relpath(Path.cwd() / source, file.parent.resolve())
    return f"./{relative}" if relative in CATALOG or relative in IN_MEMORY else relative


def _for_files(source: str, written_source: str, reading: Mapping[str, Any], label: str | None) -> str:
    dataset = Dataset(source, **reading)
    train, guessed = dataset.open(), []
    if train.format == "image folders" and "label" not in train.columns and "folders" not in reading:
        dataset = Dataset(source, **reading, folders="classes")
        train, guessed = dataset.open(), [_line("folders", "classes", "each folder of pictures is taken for a class")]
    if label:
        label = known_column(matching_names([label], train.columns).get(label, label), train.columns)
    label = label or usual_label(train.columns)
    choices = _supervised(train, label, reading) if label else _language_model(train)
    data = [_line("source", written_source), *(_line(key, value) for key, value in reading.items())]
    data += [*guessed, *choices.data]
    if not (len(dataset.splits) > 1 and dataset.find("test")):
        data.append(_line("test", 0.2, "this share of the examples is held out for evaluation"))
    return _text(data, choices, clients=len(train.client_ids), examples=int(train.sizes.sum()))


def _text(data: list[str], choices: _Choices, *, clients: int, examples: int) -> str:
    has_clients = clients > 1
    if not has_clients:
        clients = max(2, min(100, examples // 50))
        data += [
            "# The data has no clients, so it is dealt at random. If a column names them, set client instead.",
            f'partition = {{ kind = "iid", clients = {clients} }}  # for label skew: kind = "dirichlet", alpha = 0.5',
        ]
    cohort = ["[sampler]", 'kind = "uniform"', _line("cohort", _COHORT, f"of {clients:,} clients, in each round")]
    per_client = ["per_client = true  # each client's results, in clients.csv"] * (has_clients and clients <= 1000)
    tables = [
        ["# Run this with `covey run FILE --out runs/first`. The settings are a start, and have not been tuned."],
        ["seed = 0", "rounds = 30  # raise it and run the same command again to go on", *choices.top],
        ["[data]", *data],
        choices.learner,
        cohort if clients > _COHORT else [],
        ["[client]", 'kind = "local-sgd"  # or "fedprox" with mu = 0.01, against client drift', *choices.client],
        ["[aggregator]", 'kind = "mean"  # or "median" against faulty clients, or "secure-mean" to hide their updates'],
        ["[server]", 'kind = "sgd"  # with lr = 1 this is FedAvg; "adam" with lr = 0.01 is FedAdam', "lr = 1.0"],
        ["[evaluation]", "every = 5", *per_client],
    ]
    return "\n\n".join("\n".join(lines) for lines in tables if lines) + "\n"


def _language_model(train: Columnar) -> _Choices:
    if not any(set(usual.names) <= train.columns.keys() for usual in USUAL_COLUMNS):
        raise SettingsError(
            "Which column is to be predicted? Name it with --label. The data has: "
            + abridged(map(printable, train.columns), 50)
        )
    return _pretrained("causal-lm", "HuggingFaceTB/SmolLM2-135M-Instruct", [], [])


def _pretrained(kind: str, model: str, data: list[str], settings: list[str]) -> _Choices:
    task = [
        "[task]  # it needs Covey's extra `llm`",
        _line("kind", kind),
        _line("model", model, "downloaded from Hugging Face; a folder works too"),
        *settings,
        "lora_rank = 8  # without it, all weights are trained",
        "max_length = 256  # tokens; longer examples are cut",
    ]
    return _Choices(data, task, ['optimizer = "adamw"', "lr = 0.001", "batch_size = 8", "steps = 4  # in each round"])


def _supervised(train: Columnar, label: str, reading: Mapping[str, Any]) -> _Choices:
    first = train._first()
    columns = _scanned(train, first)
    if not (target := columns.get(label)) or len(target.values) < 2:
        raise DataError(
            f"{label!r} does not hold one label per example, with two values or more. Choose another --label."
        )
    data = [_line("require", [label], "rows without a label are left out")] * (
        target.missing > 0 and "require" not in reading
    )
    others = [name for name in train.columns if name != label]
    if image := next((name for name in others if isinstance(first[name], Tensor) and first[name].ndim > 2), None):
        return _images(train, image, first[image], label, data, is_resized="image_size" in reading)
    reasons = {name: why for name in others if (why := _why_left_out(name, columns.get(name), first[name]))}
    features = [name for name in others if name not in reasons]
    prose = next((name for name in others if name in columns and columns[name].is_prose), None)
    if prose and (prose == "text" or not features) and not target.is_amount:
        settings = [_line("text", prose), _line("label", label)]
        return _pretrained("text-classification", "distilbert/distilbert-base-uncased", data, settings)
    left_out = [f"# Left out: {_value(name)}, which {why}." for name, why in reasons.items()]
    if not features:
        raise DataError("\n".join(["No column can serve as a feature.", *(line[2:] for line in left_out)]))
    data += [*_label(train, label, target), _line("features", features), *left_out]
    if categories := [name for name in features if name in columns and columns[name].is_text]:
        data.append(_line("categories", categories, "made one-hot; add any numbers that are codes"))
    else:
        data.append('# If some numbers are codes, list their columns as categories = ["name"] to make them one-hot.')
    if any(columns[name].missing for name in features if name in columns):
        data.append(_line("missing", "mean", 'gaps get the column\'s mean; "drop" leaves their rows out'))
    data.append("standardize = true")
    model = [
        "[model]",
        'kind = "mlp"  # or "my_module:build", for a model of your own',
        "hidden = [64]  # [] is linear",
    ]
    if target.is_amount:
        (mean,), (deviation,) = statistics_of(train, [label], [])[0][label]
        moments = [float(f"{mean:.6g}"), float(f"{deviation:.3g}")]
        model.append(_line("output_moments", moments, "the label's mean and deviation, to which the output is scaled"))
        client = ['optimizer = "adam"  # its steps do not depend on the scale of the loss', "lr = 0.003"]
        return _Choices(
            data, model, [*client, "batch_size = 16", "epochs = 1"], ['loss = "mse_loss"', 'metrics = ["mae", "r2"]']
        )
    top = ['metrics = ["auroc"]  # besides the loss and the accuracy'] * (len(target.values) == 2)
    return _Choices(data, model, ["lr = 0.05", "batch_size = 16", "epochs = 1"], top)


def _images(train: Columnar, image: str, sample: Tensor, label: str, data: list[str], *, is_resized: bool) -> _Choices:
    data = [*data, _line("label", label), _line("features", [image]), "standardize = true"]
    if "encoded" in train.columns[image] and not is_resized:
        side = min(_LARGEST_SIDE, *sample.shape[1:3])
        data.append(_line("image_size", [side, side], "every picture is resized to this height and width"))
    model = ["[model]", 'kind = "cnn"  # or "resnet18", or "my_module:build" for a model of your own']
    return _Choices(data, model, ["lr = 0.02", "batch_size = 16", "epochs = 1"])


def _label(train: Columnar, label: str, target: _Column) -> Iterator[str]:
    yield _line("label", label)
    if target.is_amount:
        yield _line("regression", True, "the label looks like an amount, and not like a class")
    elif target.is_text and not target.is_class:
        raise DataError(
            f"{label!r} is text with many values, such as {max(target.values)[:40]!r}, so it is no class. If it is an "
            "amount, save it as plain numbers with no units. Otherwise choose another --label."
        )
    elif not (target.is_text or class_names(train, label)) and target.values != set(range(len(target.values))):
        classes = [str(int(value)) for value in sorted(target.values)]
        yield _line("classes", classes, "if the label is an amount, use regression = true instead")


def _why_left_out(name: str, column: _Column | None, first: Any) -> str | None:
    if column is None:
        return None if isinstance(first, Tensor) else "holds neither numbers nor text"
    if ROW_INDEX.fullmatch(name) or _IDENTIFIER.fullmatch(name):
        return "looks like an identifier"
    if not column.present:
        return "is empty"
    if _POSTCODE.fullmatch(name):
        return "looks like a postcode"
    if column.is_text and all(map(_DATE.match, column.values)):
        return "holds dates"
    words = [value for value in column.values if column.is_text and not is_numeral(value)]
    if 0 < len(words) <= len(column.values) / 5:
        return f"has words among its numbers, such as {_value(min(words)[:40])} (list them as missing_values)"
    if column.is_text and not column.is_category:
        return "is text with too many values for a category"
    return None


def _scanned(train: Columnar, first: Mapping[str, Any]) -> dict[str, _Column]:
    """Reads all rows of the columns that hold single numbers or text, since a sample would miss rare gaps."""
    columns = {
        name: _Column(is_text=kind == "text")
        for name, kind in train.columns.items()
        if kind == "text" or (isinstance(first[name], Tensor) and first[name].ndim == 1)
    }
    for batch in train.select(columns).pooled(4096, shuffle=False) if columns else ():
        for name, column in columns.items():
            column.add(batch[name])
    return columns


def _line(key: str, value: Any, comment: str = "") -> str:
    return f"{key} = {_value(value)}" + (f"  # {comment}" if comment else "")


def _value(value: Any) -> str:
    """Writes a TOML value on one line."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_line(_value(key), item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip("\n")
