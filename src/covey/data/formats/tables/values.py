"""Infers the types of columns that a file stores as values, such as numbers, lists and images, and not as text."""

import math
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from covey.data.columns import bytes_field, field, is_number, meaning
from covey.errors import DataError

_ALIASES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.float16(): pa.float32(),
}


class ValueTypes:
    """Unifies the types of a column over all files. Lists that all have one shape become tensors."""

    def __init__(self) -> None:
        self._fields: dict[str, pa.Field] = {}
        self._shapes: dict[str, tuple[int, ...] | None] = {}
        self.rows: Counter[str] = Counter()
        """For a column, how many values it has."""
        self.places: dict[str, str] = {}
        """For a column, where its first value is."""

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def observe(self, column: pa.Field, values: pa.Array, place: str) -> None:
        name, column = column.name, column.with_type(plain_type(column.type)).with_nullable(True)
        if pa.types.is_binary(column.type) and name not in self._fields and not meaning(column):
            detected = bytes_field(name, values.drop_null()[:32].to_pylist())
            column = detected if meaning(detected) else column
        try:
            if self._fields.setdefault(name, column) != column:
                both = [pa.schema([version]) for version in (self._fields[name], column)]
                self._fields[name] = pa.unify_schemas(both, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise DataError(
                f"{place}: the column {name!r} holds {column.type}, but earlier rows hold {self._fields[name].type}."
            ) from None
        self.rows[name] += len(values) - values.null_count
        if self.rows[name]:
            self.places.setdefault(name, place)
        shape = _shape(values)
        self._shapes[name] = shape if self._shapes.get(name, shape) == shape else None

    def field(self, name: str, has_gaps: bool) -> pa.Field:
        column, shape = self._fields[name], self._shapes[name]
        if shape and not has_gaps:
            kind = column.type
            for _ in shape:
                kind = kind.value_type
            return field(name, pa.list_(kind, math.prod(shape)), shape=list(shape))
        is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or pa.types.is_null(column.type)
        return field(
            name, pa.float64() if is_whole and has_gaps else column.type, **meaning(column) if not shape else {}
        )

    def convert(self, column: pa.Field, values: pa.Array) -> pa.Array:
        if values.type == column.type:
            return values
        if "shape" not in meaning(column):
            return values.cast(column.type, safe=not pa.types.is_floating(column.type))
        while _is_list(values.type):
            values = values.flatten()
        return pa.FixedSizeListArray.from_arrays(values.cast(column.type.value_type), type=column.type)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def plain_type(kind: pa.DataType, aliases: Mapping[pa.DataType, pa.DataType] = _ALIASES) -> pa.DataType:
    """Maps Arrow types that look the same in a batch to one canonical type."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type, aliases)
    if _is_list(kind):
        return pa.list_(plain_type(kind.value_type, aliases))
    if pa.types.is_struct(kind):
        # A record's decimals stay exact, since it comes as Python objects. Its fields may be null where it is.
        types = (child.type if pa.types.is_decimal(child.type) else plain_type(child.type, aliases) for child in kind)
        return pa.struct(zip((child.name for child in kind), types, strict=True))
    return pa.float64() if pa.types.is_decimal(kind) else aliases.get(kind, kind)


def _shape(values: pa.Array) -> tuple[int, ...] | None:
    shape = []
    while _is_list(values.type):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        shape += lengths
        values = values.flatten()
    return tuple(shape) if is_number(values.type) and not values.null_count else None
