"""Turns raw columns into a model's inputs, by the steps that the run's own data went through."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from covey.core import Key
from covey.core.digest import Digest
from covey.core.randomness import forked_globals
from covey.core.references import name_of, users_traceback
from covey.core.tree import checksum, cloned
from covey.data import FederatedData
from covey.data.encoding import Encoder
from covey.data.layers import layers, root
from covey.data.numbering import class_names
from covey.data.supervised import target_names
from covey.data.views import takes_generator
from covey.engine.losses import Outputs
from covey.errors import CoveyError, DataError, SettingsError, abridged
from covey.runs.prediction.interface import INPUTS, TARGETS, Column, Interface, carried_over, raw_columns
from covey.tasks import Task

Columns: TypeAlias = dict[str, Any]
SUPERVISED = "Supervised"


@runtime_checkable
class InputEncoder(Protocol):
    """A step that knows which columns it reads, and needs no label."""

    @property
    def columns(self) -> Sequence[str]: ...

    def inputs(self, batch: Mapping[str, Any]) -> Any: ...


def _changing_views(data: FederatedData) -> list[Any]:
    """Returns the views that change a batch, innermost first. Choosing columns counts only between a user's maps."""
    views: list[Any] = [layer for layer in layers(data) if hasattr(layer, "_function")][::-1]
    kept: list[Any] = []
    for view, following in pairwise([*views, None]):
        is_before_map = following and not isinstance(following._function, InputEncoder)
        if getattr(view, "changes_inputs", True) or (kept and is_before_map):
            kept.append(view)
    return kept


def steps_of(data: FederatedData) -> list[Any]:
    return [view._function for view in _changing_views(data)]


def interface_of(given: FederatedData, prepared: FederatedData, task: Task | None, outputs: Outputs) -> Interface:
    """Describes a split, from the data as it was `given` and as the task has `prepared` it."""
    views, given_steps = _changing_views(prepared), steps_of(given)
    columns, is_named = raw_columns(views[0]._source if views else prepared)
    if views and isinstance(views[0]._function, Encoder):
        columns = {name: column for name, column in columns.items() if column.shape}
    classes = getattr(task, "classes", None)
    if not isinstance(classes, tuple):
        classes = target_names(given, "label") if not task else [] if given_steps else class_names(given, "label")
    return Interface(
        outputs=outputs,
        classes=tuple(classes),
        columns=columns,
        is_named=is_named,
        reading=carried_over(getattr(root(given), "reading", {})),
        steps=tuple(SUPERVISED if isinstance(step, Encoder) else name_of(step) for step in given_steps),
        maps_code=str(Digest(maps))
        if (maps := [step for step in given_steps if not isinstance(step, Encoder)])
        else "",
    )


class Preprocessing:
    def __init__(self, interface: Interface, steps: Callable[[], Sequence[Any]], task: Task | None) -> None:
        """`steps` is called on first use, since a task may have to load a tokenizer."""
        self.interface, self.task, self._build = interface, task, steps
        self.placeholders: list[str] | None = None
        """The absent columns that a map reads only to make the targets. The first batch shows them."""

    @cached_property
    def steps(self) -> Sequence[Any]:
        return self._build()

    @property
    def encoder(self) -> InputEncoder | None:
        """The first step, if it says which raw columns it needs."""
        return (
            self.steps[0]
            if self.interface.is_named and self.steps and isinstance(self.steps[0], InputEncoder)
            else None
        )

    @property
    def columns(self) -> dict[str, Column | None]:
        """The raw columns that may go into the inputs, with their forms where those are recorded."""
        recorded = self.interface.columns
        names = self.encoder.columns if self.encoder else recorded if self.interface.is_named else [INPUTS]
        return {name: recorded.get(name) for name in names}

    def __call__(self, batch: Columns, rows: int) -> Any:
        """Returns the model's inputs for a batch of raw columns."""
        batch = {name: _conform(name, values, self.interface.columns.get(name)) for name, values in batch.items()}
        try:
            if self.placeholders is None:
                self.placeholders = self._find_placeholders(batch, rows)
            return self.apply(self.steps, batch, dict.fromkeys(self.placeholders, 0), rows)[0]
        except CoveyError:
            raise
        except Exception as error:
            absent = [name for name in self.columns if name not in batch]
            advice = f" They lack {abridged(map(repr, absent), 5)}. A label may have any valid value." * bool(absent)
            raise DataError(
                f"The run's preprocessing failed on these rows.{advice}\n{users_traceback(error)}"
            ) from error

    def apply(self, steps: Sequence[Any], batch: Columns, fills: Mapping[str, int], rows: int) -> tuple[Any, Any]:
        """Returns the inputs and any targets. Each of the `fills` stands in for a column."""
        recorded = self.interface.columns
        batch = batch | {name: recorded[name].filled(rows, value) for name, value in fills.items()}
        result: Any = {name: batch[name] for name in recorded if name in batch} | batch
        if not self.interface.is_named:
            result = batch[INPUTS], batch[TARGETS] if steps else None
        for step in steps:
            if isinstance(step, InputEncoder):
                others = {name: values for name, values in result.items() if name not in step.columns}
                is_last = step is steps[-1]
                result = step.inputs(result), others if is_last else torch.zeros(rows, dtype=torch.int64)
            elif takes_generator(step):
                result = step(result, generator=Key(int(torch.randint(2**31, ()))).generator())
            else:
                result = step(result)
        return (result, None) if isinstance(result, Mapping) else (result[0], result[1])

    def _find_placeholders(self, batch: Columns, rows: int) -> list[str]:
        """Tries the steps. A column may be absent only if its value changes the targets and not the inputs."""

        def digests(fills: Mapping[str, int], seed: int = 0) -> list[str]:
            with forked_globals(Key(seed)):
                return list(map(checksum, self.apply(self.steps, cloned(batch), fills, rows)))

        if all(isinstance(step, InputEncoder) for step in self.steps) and self.interface.is_named:
            return []
        fills: dict[str, int] = {}
        while True:
            try:
                inputs, targets = digests(fills)
                break
            except KeyError as error:
                name = error.args[0] if error.args and isinstance(error.args[0], str) else ""
                if name not in self.interface.columns or name in batch or name in fills:
                    raise
                fills[name] = 0
        if any(digests(fills, seed)[0] != inputs for seed in (1, 2, 3)):
            raise SettingsError(
                "The run's preprocessing is random, as augmentation is. Give it a test split without that, or name the "
                "maps to predict with, as covey.open_run(folder, map=[...])."
            )
        for name in fills:
            other_inputs, other_targets = digests(fills | {name: 1})
            if other_inputs != inputs or (other_targets == targets and name != TARGETS):
                raise DataError(
                    f"The rows have no column {name!r}, which the run's preprocessing reads. Add it. If it is only a "
                    "label, any valid value will do."
                )
        return list(fills)


def _conform(name: str, values: Any, column: Column | None) -> Any:
    """Gives numbers the type and shape that they had in training, as far as that changes none of them."""
    if not (column and isinstance(values, Tensor)) or column.dtype == "text":
        return values
    dtype, shape = getattr(torch, column.dtype), column.shape
    if column.picture and not (values.dtype is dtype is torch.uint8):
        are_bytes = values.dtype is torch.uint8 or bool(values.max() > 1)
        if are_bytes == dtype.is_floating_point:
            levels = "floats from 0 to 1" if dtype.is_floating_point else "whole numbers from 0 to 255"
            raise DataError(f"The run's pictures ({name!r}) were {levels}, and these are not. Scale them.")
    if dtype.is_floating_point or values.to(dtype).eq(values).all():
        values = values.to(dtype)
    lengths = [[length for length in each if length > 1] for each in (values.shape[1:], shape)]
    is_alike = lengths[0] == lengths[1] or (values.ndim == 2 and values.shape[1] == torch.Size(shape).numel())
    return values.reshape(len(values), *shape) if is_alike else values
