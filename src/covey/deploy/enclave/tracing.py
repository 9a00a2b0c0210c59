"""Finds the files that a Python program needs, by running it once on the host under the enclave's variables."""

import json
import py_compile
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, NamedTuple

from covey.errors import RunError

_SMALL_PACKAGE = 500
"""A package with at most this many code files, such as NumPy, is trusted whole, so that lazy imports work too."""
_NOT_INSIDE = ("/proc", "/sys", "/dev", "/etc")

_TRACER = """
import atexit, os, sys
def trace(path=sys.argv.pop(1), opened=set(), modules=set()):
    def note(event, arguments):
        if event == "open" and not isinstance(arguments[0], int):
            opened.add(os.fsdecode(arguments[0]))
        elif event == "exec":  # a module may take itself out of sys.modules
            modules.add(getattr(arguments[0], "co_filename", None))
    sys.addaudithook(note)
    @atexit.register
    def report():
        modules.update(getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        with open("/proc/self/maps") as maps:
            mapped = {line.rstrip().split(maxsplit=5)[-1] for line in maps if ".so" in line}
        groups = [list(map(str, files)) for files in (modules, mapped, opened)]
        import json
        with open(path, "w") as file:
            json.dump([*groups, globals().get("result")], file)
trace()
"""


class Trace(NamedTuple):
    modules: set[Path]
    """The Python sources that were imported."""
    files: set[Path]
    """The files to trust: the modules, shared libraries, opened files, and the rest of each small package."""
    library_bytes: int
    result: Any
    """The value of the program's global variable `result`."""


def traced(
    command: Sequence[str], program: str, variables: Mapping[str, str], scratch: Path, private: Iterable[Path] = ()
) -> Trace:
    """Runs the program in `scratch`. What it reads there or in a `private` path is left out."""
    report, hidden = scratch / "trace.json", [*map(Path, _NOT_INSIDE), scratch, *private]
    arguments = [*command, "-c", _TRACER + program, str(report)]
    done = subprocess.run(arguments, cwd=scratch, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"The trial for the enclave failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    *groups, result = json.loads(report.read_text())

    def is_needed(path: Path) -> bool:
        is_kept = path.is_absolute() and "__pycache__" not in path.parts and path.is_file()
        return is_kept and not any(path.resolve().is_relative_to(folder) for folder in hidden)

    modules, libraries, opened = (set(filter(is_needed, map(Path, group))) for group in groups)
    standard = (path for kind in ("*.py", "lib-dynload/*") for path in Path(sysconfig.get_path("stdlib")).glob(kind))
    files = {*modules, *_with_aliases(libraries), *opened, *_small_packages(modules), *standard}
    sources = {path for path in modules if path.suffix == ".py"}
    return Trace(sources, set(filter(is_needed, files)), sum(path.stat().st_size for path in libraries), result)


def _with_aliases(libraries: set[Path]) -> Iterator[Path]:
    """Yields the libraries and their links, since the loader opens a library by a link such as libz.so.1."""
    for folder in {path.parent for path in libraries}:
        yield from (path for path in folder.glob("*.so*") if path.resolve() in libraries)


def _small_packages(modules: set[Path]) -> Iterator[Path]:
    packages = {path.parent for path in modules if path.name == "__init__.py"}
    for package in packages:
        if package.parent not in packages:
            code = (path for path in package.rglob("*") if path.suffix == ".py" or ".so" in path.suffixes)
            files = [path for path in code if "tests" not in path.relative_to(package).parts]
            yield from files if len(files) <= _SMALL_PACKAGE or package.name == "covey" else ()


def bytecode_file(source: Path, folder: Path) -> Path:
    """Returns where Python looks for a source's bytecode, with that folder as PYTHONPYCACHEPREFIX."""
    return folder / source.parent.relative_to("/") / Path(cache_from_source(str(source))).name


def write_bytecode(source: Path, folder: Path) -> None:
    """Writes hash-checked bytecode. The default is checked by modification time, which Gramine reports as 0."""
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    py_compile.compile(str(source), str(bytecode_file(source, folder)), doraise=True, invalidation_mode=mode)
