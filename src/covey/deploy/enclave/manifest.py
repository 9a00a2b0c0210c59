"""Writes the Gramine manifest of a party, and that of a courier that fills and empties its encrypted mounts."""

import math
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from covey import errors
from covey.deploy.enclave.limits import caps, threads_needed
from covey.deploy.enclave.tracing import Trace, bytecode_file, traced, write_bytecode
from covey.deploy.site import POLICY_FILE
from covey.storage.files import StrPath
from covey.storage.folders import write_signed, writing

_STACK_MIB = 4
_HOSTS = b"127.0.0.1 localhost\n"
_SEALED = ("identity", "data", "run")
_RUNTIME = "{{ gramine.runtimedir() }}"
"""The one expression that `gramine-manifest` fills in."""

_BYTECODE = ".covey-bytecode"
_PYTHON = [str(Path(sys.executable).resolve()), "-S", "-P"]

_COURIER = """
import os, shutil
def copy(source, target):
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            copy(f"{source}/{name}", f"{target}/{name}")
    elif os.path.exists(source):
        with open(source, "rb") as old, open(target, "wb", opener=lambda *how: os.open(*how, 0o600)) as new:
            shutil.copyfileobj(old, new)
for name in ("identity", "data"):
    copy(f"/plain/{name}", f"/sealed/{name}")
for name in ("model.safetensors", "metrics.jsonl", "audit.jsonl"):
    copy(f"/sealed/run/{name}", f"/plain/{name}")
"""
_TRIAL = """
import runpy, covey.cli, covey.deploy.enclave
covey.deploy.enclave.keep_limits()
from covey.deploy.enclave.trial import try_party
result = try_party(*{!a})
"""


def write(
    plan: StrPath,
    out: StrPath = "enclave",
    *,
    identity: StrPath,
    join: str | None = None,
    data: StrPath | None = None,
    host: str = "",
    port: int = 8443,
    proxy: str | None = None,
    policy: StrPath | None = None,
    threads: int | None = None,
    key_name: str = "_sgx_mrsigner",
    libgomp: bool = False,
    direct: bool = False,
) -> list[Path]:
    """Writes both templates for this machine's Python. With `join`, the aggregator's address, they are a site's.

    The party's work is tried once on the data in the clear, which finds the files to trust and sizes the enclave.
    With `direct` the templates are for `gramine-direct`, and hold their mounts' key, so they protect nothing.
    """
    if join and data is None:
        raise errors.SettingsError("Name the site's data with --data, so that it gets an encrypted mount.")
    folder, plan_file = Path(out).expanduser().resolve(), Path(plan).expanduser().absolute()
    plan_file = plan_file.resolve().parent / plan_file.name
    identity, data = Path(identity).expanduser().resolve(), None if data is None else Path(data).expanduser().absolute()
    overrides = [f"resources.{name}={threads}" for name in ("threads", "threads_per_worker") if threads]
    policy_file = Path(policy or POLICY_FILE).expanduser().absolute()
    policies = [str(policy_file)] if join and (policy or policy_file.exists()) else []
    trial = str(plan_file), [*overrides, "resources.device=cpu"], str(identity), data and str(data), join, proxy
    trial_arguments = (*trial, next(iter(policies), None))
    with TemporaryDirectory(prefix="covey-") as name:  # it gets a cache of the data, which must not stay in the clear
        scratch, private = Path(name).resolve(), [path.resolve() for path in (identity, data) if path]
        variables = _variables(threads or 1) | {"HOME": name, "COVEY_CACHE": name}
        party = traced(_PYTHON, _TRIAL.format(trial_arguments), variables, scratch, private)
        courier = traced(_PYTHON, "import shutil", variables, scratch)
    if kinds := party.result.get("error"):
        raise next(getattr(errors, kind) for kind in kinds if hasattr(errors, kind))(party.result["message"])
    threads, memory = party.result["threads"], party.result["memory"]
    party.files.update(map(Path, [*party.result["files"], *policies]))

    arguments = ["join", join, "--plan", str(plan_file)] if join else ["serve", str(plan_file), "--port", str(port)]
    arguments += ["--proxy", proxy] if join and proxy else ["--host", host] if host and not join else []
    arguments += [f"--policy={path}" for path in policies]
    arguments += ["--data", f"/sealed/data/{data.name}"] if data else []
    arguments += ["--identity", "/sealed/identity", "--out", "/sealed/run", "--threads", str(threads)]
    arguments += ["--device", "cpu", "--memory", f"{math.ceil(2 * memory / 1e6)}MB", "--enclave"]
    # Mapped libraries take enclave pages too, and the estimate is rough.
    needed = 2 * memory + party.library_bytes + 2 * threads_needed(threads) * _STACK_MIB * 2**20
    size = max(1, 2 ** math.ceil(math.log2(needed / 2**30)))

    common = _Manifest(folder, "direct" if direct else key_name, threads, libgomp, direct)
    texts = {
        "covey": common.text(["-m", "covey", *arguments], f"{size}G", party),
        "courier": common.text(["-c", _COURIER], "1G", courier, plain=folder / "plain"),
    }
    templates = {folder / f"{name}.manifest.template": text.encode() for name, text in texts.items()}
    # The host's own hosts file may change, and then fail its hash.
    hosts = folder / "hosts"
    missing = {} if hosts.is_file() and hosts.read_bytes() == _HOSTS else {hosts: _HOSTS}
    write_signed(templates | missing, also_ours=b"written by `covey enclave`")
    with writing(folder):
        for name in (*(f"sealed/{mount}" for mount in _SEALED), "plain"):
            (folder / name).mkdir(0o700, parents=True, exist_ok=True)
        for source in party.modules | courier.modules:
            write_bytecode(source, folder / _BYTECODE)
    return list(templates)


@dataclass(frozen=True)
class _Manifest:
    folder: Path
    key_name: str
    threads: int
    libgomp: bool
    is_direct: bool

    def text(self, arguments: list[str], size: str, trace: Trace, plain: Path | None = None) -> str:
        folder, variables = self.folder, _variables(self.threads)
        variables |= {
            "LD_LIBRARY_PATH": f"/lib:{variables['LD_LIBRARY_PATH']}",
            "PYTHONPYCACHEPREFIX": str(folder / _BYTECODE),
            "HOME": "/tmp",
            "COVEY_CACHE": "/sealed/run/cache",
            **({"LD_PRELOAD": "/lib/libgomp.so.1"} if self.libgomp else {}),
        }
        files = sorted(
            {Path(_PYTHON[0]), *trace.files, *(bytecode_file(each, folder / _BYTECODE) for each in trace.modules)}
        )
        roots = {*_library_folders(), *_import_folders(), folder / _BYTECODE}
        roots |= {path.parent for path in files if roots.isdisjoint(path.parents)}
        mounted = sorted(path for path in roots if roots.isdisjoint(path.parents))
        sealed = {"type": "encrypted", "key_name": self.key_name, "enable_recovery": True}
        settings: dict[str, Any] = {
            "libos.entrypoint": _PYTHON[0],
            "loader.argv": [*_PYTHON, *arguments],
            **{f"loader.env.{name}": value for name, value in variables.items()},
            "fs.start_dir": "/tmp",
            **({f"fs.insecure__keys.{self.key_name}": "0" * 32} if self.is_direct else {}),
            "fs.mounts": [
                {"path": "/tmp", "type": "tmpfs"},
                {"path": "/etc/hosts", "uri": f"file:{folder / 'hosts'}"},
                {"path": "/lib", "uri": f"file:{_RUNTIME}"},
                *({"path": str(path), "uri": f"file:{path}"} for path in mounted),
                *({"path": f"/sealed/{name}", "uri": f"file:{folder / 'sealed' / name}", **sealed} for name in _SEALED),
                *([{"path": "/plain", "uri": f"file:{plain}"}] if plain else []),
            ],
            "sys.stack.size": f"{_STACK_MIB}M",
            "sys.fds.limit": 4096,
            "sys.disallow_subprocesses": True,
            "sys.enable_sigterm_injection": True,
            "sys.enable_extra_runtime_domain_names_conf": True,
            "sgx.debug": False,
            "sgx.enclave_size": size,
            "sgx.max_threads": 2 * threads_needed(self.threads),
            **({"sgx.allowed_files": [f"file:{plain}/"]} if plain else {}),
            "sgx.trusted_files": [f"file:{_RUNTIME}/", *(f"file:{path}" for path in (folder / "hosts", *files))],
        }
        lines = (f"{key} = {_toml(value)}" for key, value in settings.items())
        return "\n".join(["# For Gramine 1.9, written by `covey enclave`.", *lines, ""])


def _variables(threads: int) -> dict[str, str]:
    """Returns the environment variables that the trial run on the host shares with the enclave."""
    standard = sysconfig.get_path("stdlib")
    imports = (
        path for path in _import_folders() if not path.is_relative_to(standard) or path.name.endswith("-packages")
    )
    return caps(threads) | {
        "LD_LIBRARY_PATH": ":".join(map(str, _library_folders())),
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": ":".join(map(str, imports)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUTF8": "1",
        "LC_ALL": "C",  # any other locale makes glibc use a shared mapping
    }


def _library_folders() -> list[Path]:
    """The system's folder comes last, since it may have other builds of libpython and libgomp."""
    torch = find_spec("torch")
    assert torch
    system = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "../lib64").resolve()
    candidates = (Path(sys.base_prefix, "lib"), Path(str(torch.origin)).resolve().parent / "lib", system)
    return [path for path in candidates if path.is_dir() and path != Path("/usr/lib")]


def _import_folders() -> list[Path]:
    usual = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders = [*usual, *(path for path in sys.path if path.endswith("-packages")), str(Path(__file__).parents[3])]
    return list(dict.fromkeys(Path(path).resolve() for path in folders if Path(path).is_dir()))


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[\n" + "".join(f"    {_toml(item)},\n" for item in value) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if value.rstrip("/") == f"file:{_RUNTIME}":
        return f'"{value}"'
    # Braces too, so that a path is never taken for an expression of the template.
    escaped = re.sub(r'["\\{\x00-\x1f\x7f]', lambda match: f"\\u{ord(match[0]):04x}", value).replace("\\u000a", "\\n")
    return f'"{escaped}"'
