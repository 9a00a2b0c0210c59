"""Analyses what a function does and which outer values it reads, ignoring comments, docstrings and line numbers."""

import dis
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_IN_PLACE = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR")
_MUTATORS = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "add_",
    "update",
    "setdefault",
    "pop",
    "remove",
    "clear",
}
_PADDING = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")

Path = tuple[Any, ...]
"""A variable's name, then the attributes and constant keys that follow it: `args.lr` is ("args", "lr")."""


class Analysis(NamedTuple):
    steps: list[tuple[str, Any]]
    reads: list[Path]
    """The globals and closure variables that it reads."""
    changes: set[Path]
    """What it assigns to or changes in place, such as a counter or a cache. These begin with any variable."""
    imports: list[str]


def read(code: CodeType) -> Analysis:
    """Analyses a code object, including the functions and classes that are defined in it."""
    analysis = Analysis([("arguments", (code.co_argcount, code.co_kwonlyargcount, code.co_varnames))], [], set(), [])
    instructions = [op for op in dis.get_instructions(code) if op.opname not in _PADDING]
    offsets = [op.offset for op in instructions]
    for index, op in enumerate(instructions):
        if isinstance(op.argval, CodeType):
            inner = read(op.argval)
            analysis.steps.extend(inner.steps)
            analysis.reads.extend(path for path in inner.reads if path[0] not in code.co_cellvars)
            analysis.changes.update(inner.changes)
            analysis.imports.extend(inner.imports)
        elif op.opcode in dis.hasjrel:
            analysis.steps.append((op.opname, bisect_left(offsets, op.argval)))
        else:
            analysis.steps.append((op.opname, op.argval))
        if op.opname in _LOADS and op.argval not in code.co_cellvars:
            analysis.reads.append((op.argval, *_attribute_path(instructions, index + 1)))
        elif op.opname in _STORES:
            analysis.changes.add((op.argval,))
        elif op.opname == "IMPORT_NAME":
            analysis.imports.append(op.argval)
    analysis.changes.update(_changed_in_place(instructions))
    return analysis


def _attribute_path(instructions: list[dis.Instruction], index: int) -> Iterator[Any]:
    while index + 1 < len(instructions):
        op, after = instructions[index : index + 2]
        is_key = op.opname == "LOAD_CONST" and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]")
        if not (is_key or op.opname in _ATTRIBUTES):
            return
        yield op.argval
        index += 1 + is_key


def _changed_in_place(instructions: list[dis.Instruction]) -> Iterator[Path]:
    """Yields what is mutated. The instructions that name `a.b` in `a.b[key] = value` share a source position."""
    names: dict[object, list[str]] = defaultdict(list)
    for op in instructions:
        path = names[op.positions and (op.positions.lineno, op.positions.col_offset)]
        if op.opname in _IN_PLACE or (op.opname in _ATTRIBUTES and op.argval in _MUTATORS):
            yield tuple(dict.fromkeys([*path, *([op.argval] if op.opname == "STORE_ATTR" else [])]))
        elif op.opname.startswith("LOAD_") and op.opname != "LOAD_CONST" and isinstance(op.argval, str):
            path.append(op.argval)
