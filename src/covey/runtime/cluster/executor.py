"""Joins or starts a Ray cluster, with usage reporting off, and runs tasks on long-lived actors.

The experiment is put in the object store once, and the model once a round.
"""

import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from covey.errors import CoveyError, RunError, SettingsError, missing_extra
from covey.runtime.allowance import ProcessLimits
from covey.runtime.cluster.actor import Actor, unwrap, versions, wrap
from covey.runtime.cluster.sources import Sources
from covey.runtime.dispatch import Dispatcher, Lost, WorkerConnection
from covey.runtime.executor import Setup
from covey.runtime.packing import WorkerSetup, pack
from covey.runtime.resources import Faults
from covey.runtime.variables import environment

logger = logging.getLogger("covey")
_PATIENCE_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = b"\x04"


class _Actor(WorkerConnection):
    """A worker on Ray. Its placement group shows whether it is waiting for resources or only slow to start."""

    def __init__(self, ray: Any, actor: Any, demand: dict[str, float], device: str, *setup: Any) -> None:
        self._ray, self.device, self._group = ray, device, ray.util.placement_group([demand])
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group)
        self._handle = actor.options(scheduling_strategy=strategy).remote()
        self.name, self._has_started = "a worker that Ray has yet to place", False
        self.answer = self._handle.start.remote(*setup, device)

    def is_placed(self) -> bool:
        return self._has_started or self._ray.util.placement_group_table(self._group)["state"] == "CREATED"

    def submit(self, shared: Any, task: Any) -> None:
        self.answer = self._handle.work.remote(shared, wrap(pack(task)))

    def receive(self) -> Any:
        try:
            answer = self._ray.get(self.answer)
        except self._ray.exceptions.RayError as error:
            raise Lost(f"was lost ({' '.join(str(getattr(error, 'cause', None) or error).split())[:400]})") from None
        finally:
            self.answer = None
        if not self._has_started:
            node, pid, answer = answer
            [address] = (entry["NodeManagerAddress"] for entry in self._ray.nodes() if entry["NodeID"] == node)
            self.name, self._has_started = f"worker {pid} on node {address}", True
            self.pid = pid if node == self._ray.get_runtime_context().get_node_id() else None
        if isinstance(answer, CoveyError):
            raise type(answer)(f"In {self.name}: {answer}")
        return answer and unwrap(answer)

    def close(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._handle)
            self._ray.util.remove_placement_group(self._group)


class Cluster(Dispatcher[_Actor]):
    """Runs tasks on Ray. Each worker gets a whole GPU, unless `exactly` requires all of `devices`, which then share.

    `queue_timeout` is the most seconds to wait while other jobs leave no room for any worker.
    """

    is_remote = True

    def __init__(
        self,
        address: str,
        devices: Sequence[str],
        limits: ProcessLimits,
        faults: Faults,
        exactly: bool,
        queue_timeout: float | None,
    ) -> None:
        super().__init__(devices, faults)
        self._address, self._limits, self._exactly = address, limits, exactly
        self._queue_timeout, self._has_warned = queue_timeout, False

    def _open(self, setup: Setup) -> Sequence[str]:
        packed, wanted = wrap(WorkerSetup.packed(setup)), len(self._devices)
        self._ray = self._cleanup.enter_context(_connected(self._address, wanted * self._limits.threads))
        self._demand: dict[str, float] = {"CPU": self._limits.threads}
        if self._devices[0] != "cpu":
            gpus = self._ray.cluster_resources().get("GPU", 1)
            self._demand["GPU"] = math.floor(10_000 / math.ceil(wanted / gpus)) / 10_000 if self._exactly else 1
        capacity = self._capacity()
        if not capacity:
            raise SettingsError(
                f"No node of the Ray cluster has {self._demand_text()}, which one worker needs. "
                "Add one, or change device or threads_per_worker."
            )
        if self._exactly and capacity < wanted:
            logger.warning("The Ray cluster has room for %d of the %d workers that were asked for.", capacity, wanted)
        self._setup_refs = [self._ray.put(packed), self._ray.put(Sources.of_this_process())]
        self._cleanup.callback(self._setup_refs.clear)
        self._actor = self._ray.remote(
            num_cpus=self._demand["CPU"], num_gpus=self._demand.get("GPU", 0), max_restarts=0
        )(Actor)
        return self._devices[:capacity]

    def _launch(self, device: str) -> _Actor:
        self._queued_since = time.monotonic()
        return _Actor(self._ray, self._actor, self._demand, device, *self._setup_refs, versions(), self._limits)

    def _share(self, shared: Any) -> Any:
        return self._ray.put(wrap(pack(shared)))

    def _answered(self, workers: list[_Actor], timeout: float | None) -> list[_Actor]:
        ready, _ = self._ray.wait(
            [worker.answer for worker in workers], timeout=2 if timeout is None else min(timeout, 2)
        )
        if not ready and timeout is None and not self._idle and not self._running():
            self._check_queue(workers)
        return [worker for worker in workers if worker.answer in ready]

    def _check_queue(self, starting: list[_Actor]) -> None:
        """Warns, and after `queue_timeout` raises, while Ray has placed none of the workers."""
        if not self._capacity():
            raise RunError("The Ray cluster has lost every node that a worker could run on. Add one, and run again.")
        waited = time.monotonic() - self._queued_since
        if any(worker.is_placed() for worker in starting):
            return
        taken = f"Other jobs on the Ray cluster leave no node with {self._demand_text()} free, which one worker needs."
        if self._queue_timeout and waited >= self._queue_timeout:
            raise RunError(f"{taken} Gave up after timeout={self._queue_timeout:g} seconds. End them, or add a node.")
        if waited >= _PATIENCE_SECONDS and not self._has_warned:
            logger.warning("%s Waiting for room; the faults' timeout limits the wait.", taken)
            self._has_warned = True

    def _demand_text(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self._demand.items())

    def _capacity(self) -> int:
        """Returns how many workers the live nodes could hold."""
        nodes = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return sum(int(min(node.get(name, 0) / amount for name, amount in self._demand.items())) for node in nodes)


@contextmanager
def _connected(address: str, cores: int) -> Iterator[Any]:
    """Yields the `ray` module. A connection that the caller has made already is used, and left open."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if address == "local":  # despite its name, this keeps a cluster on loopback on any system
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with ExitStack() as stack:
        stack.enter_context(environment(variables))
        try:
            import ray
        except ModuleNotFoundError:
            raise missing_extra("ray", "Ray") from None
        if ray.is_initialized() and address != "auto":
            raise SettingsError(
                f"This process has joined a Ray cluster already, so ray={address!r} cannot be used. "
                "Use ray='auto' for that cluster, or call ray.shutdown() first."
            )
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(ray, _detect_address(ray) if address == "auto" else address, cores)
        yield ray


def _detect_address(ray: Any) -> str:
    try:
        named = os.environ.get("RAY_ADDRESS", "auto")
        return str(ray._private.services.canonicalize_bootstrap_address(named) if named == "auto" else named)
    except ConnectionError:
        raise SettingsError(
            "ray='auto' found no cluster on this machine. Start one with `ray start --head`, "
            "or give an address, or use ray='local'."
        ) from None


def _join(ray: Any, address: str, cores: int) -> None:
    options = {"num_cpus": cores, "include_dashboard": False} if address == "local" else {}
    if address != "local":
        _check_reachable(address)
    terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    except Exception as error:
        raise SettingsError(f"Ray could not start or join the cluster {address!r}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():  # Ray's handler would exit without saving the run
            signal.signal(signal.SIGTERM, terminate)


def _check_reachable(address: str) -> None:
    """Fails fast if no Ray head is listening, where Ray would retry for minutes. A head answers HTTP/2 at once."""
    place = urlsplit(f"//{address.removeprefix('ray://')}")
    try:
        with socket.create_connection((place.hostname, place.port or 6379), _PATIENCE_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            head.sendall(_HTTP2_GREETING)
            if head.recv(4, socket.MSG_WAITALL)[3:] != _SETTINGS_FRAME:
                raise OSError("something else is listening there")
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Give the address that `ray start --head` printed, or use ray='local'."
        ) from None
