"""Summarises a dataset: its client sizes, its columns and its label skew."""

import io
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from covey.core import ClientId, Key
from covey.data.columnar import Columnar
from covey.data.supervised import target_names
from covey.data.views import FederatedData
from covey.errors import DataError, printable
from covey.storage.folders import SIGNATURE, write_signed

_USUAL_LABELS = ("label", "labels", "y", "target", "class", "image_class")
_CLIENTS, _CLASSES, _EXAMPLES = 20, 64, 2000
_SHADES = " .:-=+*#%@"


def overview(data: Columnar) -> str:
    quantiles = np.quantile(data.sizes, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1], method="nearest")
    names = ("min", "10%", "25%", "median", "75%", "90%", "99%", "max")
    width = max(len(printable(name)) for name in data.columns)
    return "\n".join(
        [
            f"clients   {len(data.client_ids):,}",
            f"examples  {int(data.sizes.sum()):,}",
            "sizes     " + ", ".join(f"{name} {size:,}" for name, size in zip(names, quantiles.tolist(), strict=True)),
            *(
                f"{'columns' if index == 0 else '':<10}{printable(name):<{width}}  {kind}"
                for index, (name, kind) in enumerate(data.columns.items())
            ),
        ]
    )


def usual_label(columns: Container[str]) -> str | None:
    return next((name for name in _USUAL_LABELS if name in columns), None)


@dataclass(frozen=True)
class LabelSkew:
    """Holds the label distribution of each client in a sample of clients."""

    label: str
    clients: list[ClientId]
    classes: list[Any]
    shares: NDArray[np.float64]
    population: int

    @classmethod
    def of(cls, data: FederatedData, label: str | None = None) -> "LabelSkew":
        """Measures the skew of the targets, or for named columns of `label`, by default a column with a usual name."""
        filled = np.flatnonzero(data.sizes)
        chosen = np.sort(Key(0).rng().choice(filled, min(_CLIENTS, len(filled)), replace=False))
        clients = [data.client_ids[position] for position in chosen.tolist()]
        first = data._first()
        if isinstance(first, dict):
            label = label or usual_label(first) or "label"
            labels = data.select([label])
        else:
            labels = data.map(lambda batch: {"label": batch[1]})
            label = "label"
        counts = [
            _count(next(labels.batches(client, _EXAMPLES, shuffle=True, limit=_EXAMPLES))[label], label)
            for client in clients
        ]
        classes = sorted(value for value, _ in sum(counts, Counter()).most_common(_CLASSES))
        shares = np.array([[counter[value] / max(counter.total(), 1) for value in classes] for counter in counts])
        names = dict(enumerate(target_names(data, label)))
        return cls(label, clients, [names.get(value, value) for value in classes], shares, len(data.client_ids))

    def __str__(self) -> str:
        if not self.classes:
            return f"The sampled clients have no values of {printable(self.label)}."
        names = [printable(client)[:24] for client in self.clients]
        width, cell = max(map(len, names)), max(1, min(4, _CLASSES // len(self.classes)))
        levels = np.ceil(self.shares / self.shares.max() * (len(_SHADES) - 1)).astype(int)
        rows = (
            f"  {name:<{width}} |{''.join(_SHADES[level] * cell for level in client_levels)}|"
            for name, client_levels in zip(names, levels, strict=True)
        )
        first, last = printable(self.classes[0]), printable(self.classes[-1])
        title = f"Shares of {printable(self.label)} ({first} to {last}) in {len(names)} client{'s' * (len(names) > 1)}"
        return "\n".join([f"{title}; @ is {self.shares.max():.0%}", *rows])

    def save(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 1.5 + 0.25 * len(self.clients)), layout="constrained")
        self.draw(figure.subplots())
        try:
            figure.savefig(content := io.BytesIO(), format=path.suffix[1:], dpi=150, metadata={"Creator": SIGNATURE})
        except ValueError:
            raise DataError(f"Could not save the plot as {path}. End its name in .png, .pdf or .svg.") from None
        write_signed({path: content.getvalue()})

    def draw(self, axes: Any) -> None:
        step = -(-len(self.classes) // 20) or 1
        axes.figure.colorbar(
            axes.imshow(self.shares, cmap="Blues", vmin=0, aspect="auto"), label="share of the client's labels"
        )
        axes.set_yticks(range(len(self.clients)), [printable(client)[:24] for client in self.clients], parse_math=False)
        names = [printable(name)[:16] for name in self.classes[::step]]
        slant = (
            {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names), default=0) > 3 else {}
        )
        axes.set_xticks(range(0, len(self.classes), step), names, parse_math=False, **slant)
        axes.set_xlabel(printable(self.label), parse_math=False)
        is_sample = len(self.clients) < self.population
        axes.set_ylabel(f"{len(self.clients)} of {self.population:,} clients" if is_sample else "client")


def _count(labels: Any, name: str) -> Counter[Any]:
    is_multi_hot = isinstance(labels, Tensor) and labels.ndim == 2
    try:
        values = (labels.nonzero()[:, 1] if is_multi_hot else labels).tolist()
        return Counter(value for value in values if value is not None and value == value)
    except TypeError:
        raise DataError(
            f"The column {name!r} does not hold one label per example. Choose another with --label."
        ) from None
