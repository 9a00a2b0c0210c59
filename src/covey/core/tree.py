"""Helpers for pytrees: arrays nested in tuples, lists, dicts, dataclasses and any container that torch knows."""

import copy
import dataclasses
import zlib
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import SUPPORTED_NODES

METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
"""The torch functions that describe a tensor without reading its values."""


def _node(tree: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]] | None:
    """Returns a container's children and a function that rebuilds it around others, or None for a leaf."""
    kind = type(tree)
    if isinstance(tree, Tensor | PackedSequence):  # a leaf, since its batch sizes must stay on the CPU
        return None
    if isinstance(tree, tuple | list):
        return tree, (lambda children: kind(*children)) if hasattr(tree, "_fields") else kind
    if kind is not dict and (registered := SUPPORTED_NODES.get(kind)):
        children, context = registered.flatten_fn(tree)
        return children, lambda children: registered.unflatten_fn(children, context)
    if isinstance(tree, Mapping):
        return list(tree.values()), lambda children: _with_values(tree, children)
    if not dataclasses.is_dataclass(kind):
        return None
    names = [field.name for field in dataclasses.fields(tree)]

    def rebuild(children: list[Any]) -> Any:
        changed = copy.copy(tree)  # which skips the checks of its constructor
        for name, child in zip(names, children, strict=True):
            object.__setattr__(changed, name, child)
        return changed

    return [getattr(tree, name) for name in names], rebuild


def _with_values(mapping: Mapping[Any, Any], values: list[Any]) -> Mapping[Any, Any]:
    """Replaces the values. A dict subclass keeps its class, since a model may read its entries as attributes."""
    changed = copy.copy(mapping) if isinstance(mapping, dict | UserDict) else {}
    for name, value in zip(mapping, values, strict=True):
        changed[name] = value
    return changed


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Returns `tree` with each leaf replaced by `function(leaf, *the same leaf of the others)`."""
    if isinstance(tree, Tensor) or not (node := _node(tree)):
        return function(tree, *others)
    if isinstance(tree, Mapping):  # by name, since the others may have another order
        siblings = [[other[name] for name in tree] for other in others]
    else:
        siblings = [list((_node(other) or [other])[0]) for other in others]
    return node[1]([map_leaves(function, *group) for group in zip(node[0], *siblings, strict=True)])


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Tensor) or not (node := _node(tree)):
        yield tree
    else:
        for child in node[0]:
            yield from leaves(child)


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """Returns `tree` with these leaves in place of its own."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Maps the tensors, and keeps any other leaf, such as the cache in a transformer's output."""
    if isinstance(tree, Tensor):
        return function(tree)
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Moves every leaf that has a method `to`: tensors, packed sequences, and other libraries' graphs or images."""
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)


def cloned(tree: Any) -> Any:
    return map_tensors(Tensor.clone, tree)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the dense tensors that hold a tensor's content: itself, or a sparse one's indices and values."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is torch.strided:
        return [tensor.dequantize() if tensor.is_quantized else tensor]
    sparse = tensor.detach().to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]


def sparse_tensor(indices: Tensor, values: Any, shape: tuple[int, ...], *, check: bool = True) -> Tensor:
    """Returns an uncoalesced COO tensor. With `check`, indices outside the shape raise an error."""
    with torch.sparse.check_sparse_tensor_invariants(check):  # torch 2.11 warns despite `check_invariants=`
        return torch.sparse_coo_tensor(indices, values, shape)


def total_bytes(tree: Any) -> int:
    return sum(part.nbytes for leaf in tensors_of(tree) for part in dense_parts(leaf))


def take_rows(tree: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: leaf[rows], tree)


def has_dense_rows(tree: Any, rows: int) -> bool:
    """Whether each leaf is a dense tensor with this many rows."""
    return all(
        isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested and leaf.shape[:1] == (rows,)
        for leaf in leaves(tree)
    )


def logits_of(output: Any) -> Any:
    """Returns the `logits` of an object or a dict that has them, and any other output as it is."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def outline(tree: Any) -> str:
    """Describes a tree by its shapes and types, for error messages."""

    def shapes(tree: Any) -> Any:
        if isinstance(tree, Tensor | np.ndarray) and not getattr(tree, "is_nested", False):
            return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
        if isinstance(tree, Mapping):
            return {name: shapes(child) for name, child in tree.items()}
        node = _node(tree)
        return (list if isinstance(tree, list) else tuple)(map(shapes, node[0])) if node else type(tree).__name__

    return str(shapes(tree)).replace("'", "")[:300]


def raw_bytes(tensor: Tensor) -> memoryview:
    """Returns a dense tensor's bytes in row-major order, without a copy if it is contiguous on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def checksum(tree: Any, crc: int = 0) -> str:
    """CRC-32 of the types, shapes and values of the arrays in tuples, lists and dicts. It detects only accidents."""
    if isinstance(tree, tuple | list | Mapping):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            crc = int(checksum(child, crc), 16)
    elif isinstance(tree, Tensor):
        for part in dense_parts(tree):
            crc = zlib.crc32(raw_bytes(part), zlib.crc32(f"{tree.dtype}{list(part.shape)}".encode(), crc))
    elif isinstance(tree, str | int | float) or hasattr(tree, "__array__"):
        crc = zlib.crc32(repr(np.asarray(tree).tolist()).encode(), crc)
    return f"{crc:08x}"
