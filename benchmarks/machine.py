"""The hardware and library versions that a result belongs to."""

import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

PRINT_VERSIONS = """
import importlib.metadata as metadata, platform, sys
found = [f"{name} {package.version}" for name in sys.argv[1:] for package in metadata.distributions(name=name)]
print(", ".join([f"Python {platform.python_version()}", *dict.fromkeys(found)]))
"""


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    memory_bytes: int
    covey_versions: str
    peer_versions: str | None

    @classmethod
    def describe(cls, peers: Path | None) -> "Machine":
        name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return cls(
            cpu=name[1] if name else platform.machine(),
            cores=loky.cpu_count(),  # honours affinity and a container's quota
            memory_bytes=psutil.virtual_memory().total,
            covey_versions=_versions(Path(sys.executable), "covey", "torch"),
            peer_versions=_versions(peers, "pfl", "flwr", "ray", "torch") if peers else None,
        )

    def __str__(self) -> str:
        peers = f" Peers: {self.peer_versions}." if self.peer_versions else ""
        hardware = f"{self.cpu}, {self.cores} cores, {self.memory_bytes / 2**30:.0f} GiB"
        return f"{hardware}. Covey: {self.covey_versions}.{peers}"


def only_loopback() -> bool:
    return all(name == "lo" or not interface.isup for name, interface in psutil.net_if_stats().items())


def _versions(python: Path, *packages: str) -> str:
    return subprocess.check_output([python, "-c", PRINT_VERSIONS, *packages], text=True).strip()
