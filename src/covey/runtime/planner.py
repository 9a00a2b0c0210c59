"""Plans workers and memory, as a pure function of the user's settings, the machine and the memory estimate."""

import bisect
import math
from dataclasses import dataclass

from rich.filesize import decimal

from covey.errors import SettingsError
from covey.runtime.machine import Machine
from covey.runtime.resources import Resources

# The first four are as measured on Linux with torch's CPU build. The GPU's are generous guesses.
_FORK_SERVER_BYTES = 210 * 10**6
_PROCESS_BYTES = 25 * 10**6  # a forked worker shares the rest with the fork server
_ACTOR_BYTES = 190 * 10**6
_RAY_BYTES = 600 * 10**6
_GPU_PROCESS_BYTES = 1000 * 10**6
_GPU_CONTEXT_BYTES = 600 * 10**6
_USUAL_STATE_BYTES = 2**28
_MOST_CACHE_BYTES = 2**29


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """An experiment's work in a round, and its memory in bytes."""

    cohort: int
    blocks: int
    resident: int
    """What this process holds already."""
    server: int
    matrices: int = 0
    """On top of that, a round's updates, which go to disk if there is no room for them."""
    worker: int
    """On its device: the model, its gradients and its activations."""
    reading: int
    """In a worker's main memory: the data that it holds at once."""
    objects: int
    """What each worker in another process is sent."""
    result: int
    """The size of one block's result. A few per worker are in flight at any time."""
    shared: int
    """The arrays that workers in other processes are sent, once for all of them."""


@dataclass(frozen=True, kw_only=True)
class ResourcePlan:
    devices: tuple[str, ...]
    """One for each worker. A cluster may have room for fewer."""
    server_device: str
    threads_per_worker: int
    in_process: bool
    ray: str | None
    cores: int
    budget: int
    memory: int
    """What the run is expected to take on this machine, before its caches fill."""
    state_bytes: int
    """The memory for client states. Those that do not fit go to disk."""
    cache_bytes: int
    """What each worker process may keep of freed memory and compiled kernels."""
    matrix_bytes: int
    """The memory for a round's updates, on the server's device."""
    spilled: int
    """The bytes of updates that go to disk in a round, because they do not fit there."""
    warnings: tuple[str, ...]
    advice: str | None
    """Why cores would idle, and the setting that would use them."""

    @property
    def workers(self) -> int:
        return len(self.devices)


def choose_devices(resources: Resources, machine: Machine) -> tuple[str, ...]:
    """The distinct devices for workers. Under Ray a GPU has no number, since Ray gives each worker its own."""
    asked = resources.device
    if resources.ray and asked not in ("auto", "cpu", "cuda"):
        raise SettingsError(f"Ray chooses the GPUs, so device={asked!r} cannot be kept to. Use device='cuda'.")
    if asked == "cpu" or resources._is_remote:
        return ("cuda" if asked == "cuda" else "cpu",)
    present = tuple(machine.gpus)
    if asked == "auto" and not present:
        return ("cpu",)
    named = {"auto": present[:1], "cuda": present[:1], "cuda:all": present}.get(asked, tuple(asked.split(",")))
    if not named or not set(named) <= set(present):
        available = (
            ", ".join(present) or "no GPU (it may be hidden by CUDA_VISIBLE_DEVICES, or torch may be a CPU build)"
        )
        raise SettingsError(f"device={asked!r} is absent: torch finds {available}. Choose one that is there, or 'cpu'.")
    return ("cuda",) if resources.ray else tuple(dict.fromkeys(named))


def plan_resources(
    resources: Resources, machine: Machine, estimate: MemoryEstimate, *, killable: bool = False
) -> ResourcePlan:
    """Returns the resource plan. With `killable`, even a single worker gets its own process, for timeouts."""
    return _Planner(resources, machine, estimate, choose_devices(resources, machine), killable).plan()


@dataclass(frozen=True)
class _Planner:
    asked: Resources
    machine: Machine
    estimate: MemoryEstimate
    devices: tuple[str, ...]
    killable: bool

    @property
    def threads_per_worker(self) -> int:
        return self.asked.threads_per_worker or 1

    @property
    def on_cpu(self) -> bool:
        return self.devices == ("cpu",)

    @property
    def server_device(self) -> str:
        return "cpu" if self.asked.ray else self.devices[0]

    def in_process(self, workers: int) -> bool:
        return workers == 1 and not self.killable and not self.asked.ray

    def plan(self) -> ResourcePlan:
        limit = min(self.asked.memory or self.machine.memory, self.machine.memory)
        budget = limit if self.asked.memory else min(limit, self.estimate.resident + self.machine.free_memory)
        workers = wanted = self._wanted_workers()
        if not self.asked.workers:
            workers = max(
                1, bisect.bisect(range(1, wanted + 1), False, key=lambda n: bool(self._memory_problem(n, budget)))
            )
        if problem := self._memory_problem(workers, limit):
            raise SettingsError(problem)
        memory = self._memory(workers)
        spare, on_gpu = max(0, budget - memory), self.server_device != "cpu"
        room = (self.machine.gpus[self.server_device] - self._on_gpu(0, workers) if on_gpu else spare) // 2
        spilled = self.estimate.matrices if self.estimate.matrices > room else 0
        return ResourcePlan(
            devices=tuple(self.devices[index % len(self.devices)] for index in range(workers)),
            server_device=self.server_device,
            threads_per_worker=self.threads_per_worker,
            in_process=self.in_process(workers),
            ray=self.asked.ray,
            cores=self.machine.cores,
            budget=budget,
            memory=memory if on_gpu else memory + self.estimate.matrices - spilled,
            state_bytes=spare // 4 if self.asked.memory else min(spare // 4, _USUAL_STATE_BYTES),
            cache_bytes=_MOST_CACHE_BYTES if self.asked._is_remote else min(spare // 4 // workers, _MOST_CACHE_BYTES),
            matrix_bytes=room,
            spilled=spilled,
            warnings=tuple(self._warnings(workers, wanted, budget)),
            advice=self._advice(workers, wanted),
        )

    def _wanted_workers(self) -> int:
        """Returns as many workers as the threads allow, and never more than a round has blocks."""
        asked, estimate = self.asked, self.estimate
        if asked.threads and (asked.workers or 1) * self.threads_per_worker > asked.threads:
            raise SettingsError(
                f"{asked.workers or 1} workers of {self.threads_per_worker} threads exceed threads={asked.threads}. "
                "Raise threads, or lower workers or threads_per_worker."
            )
        if not self.machine.has_processes and not asked.ray:
            if not self.in_process(asked.workers or 1):
                raise SettingsError("Worker processes need Linux or macOS. Use workers=1, and no timeout.")
            return 1
        cores = estimate.blocks * self.threads_per_worker if self.asked._is_remote else self.machine.cores
        usual = max(1, min(asked.threads or cores, cores) // self.threads_per_worker)
        if not self.on_cpu and not self.asked._is_remote:
            usual = min(usual, len(self.machine.gpus if asked.ray else self.devices))
        return min(asked.workers or usual, estimate.blocks)

    def _memory(self, workers: int) -> int:
        estimate = self.estimate
        total = estimate.resident + (estimate.server if self.server_device == "cpu" else _GPU_PROCESS_BYTES)
        if self.in_process(workers):
            return total + estimate.reading + (estimate.worker + estimate.result if self.on_cpu else 0)
        total += estimate.shared + workers * 3 * estimate.result
        if self.asked._is_remote:
            return total
        per_worker = (
            estimate.reading
            + estimate.objects
            + (_ACTOR_BYTES if self.asked.ray else _PROCESS_BYTES)
            + (estimate.worker if self.on_cpu else _GPU_PROCESS_BYTES)
        )
        return total + workers * per_worker + (_RAY_BYTES if self.asked.ray else _FORK_SERVER_BYTES)

    def _on_gpu(self, index: int, workers: int) -> int:
        per_worker = (
            self.estimate.worker + self.estimate.result + (0 if self.in_process(workers) else _GPU_CONTEXT_BYTES)
        )
        return len(range(index, workers, len(self.devices))) * per_worker + (self.estimate.server if index == 0 else 0)

    def _memory_problem(self, workers: int, budget: int) -> str | None:
        """Returns why this many workers do not fit in memory, or None if they do."""
        fix = "use fewer workers" if workers > 1 else "lower the batch size or the block"
        subject = f"With {workers} worker{'s' * (workers > 1)} this run needs about"
        if (memory := self._memory(workers)) > budget:
            if budget == self.asked.memory:
                return f"{subject} {decimal(memory)}, but memory is {decimal(budget)}. Raise memory, or {fix}."
            return f"{subject} {decimal(memory)}, but this machine grants {decimal(budget)}. Get more, or {fix}."
        for index, device in enumerate(() if self.on_cpu or self.asked.ray else self.devices[:workers]):
            if (needed := self._on_gpu(index, workers)) > (free := self.machine.gpus[device]):
                return (
                    f"{subject} {decimal(needed)} on {device}, which has {decimal(free)} free. "
                    f"Choose another device, or {fix}."
                )
        return None

    def _warnings(self, workers: int, wanted: int, budget: int) -> list[str]:
        threads, cores, notes = workers * self.threads_per_worker, self.machine.cores, []
        if threads > cores and not self.asked._is_remote:
            notes.append(f"{threads} compute threads will share {cores} cores, which is slower than {cores} would be.")
        if self.asked.memory and self.asked.memory > budget:
            notes.append(f"memory is more than the {decimal(budget)} that this machine grants, so that is the budget.")
        if self._memory(workers) > budget:
            notes.append(
                f"This run needs about {decimal(self._memory(workers))}, and {decimal(budget)} is free for it."
            )
        elif workers < wanted:
            notes.append(f"There is memory for only {workers} of {wanted} workers.")
        return notes

    def _advice(self, workers: int, wanted: int) -> str | None:
        asked, estimate, cores = self.asked, self.estimate, self.machine.cores
        idle, could_work = cores - workers * self.threads_per_worker, cores // self.threads_per_worker
        if idle <= 0 or self.asked._is_remote or not self.on_cpu:
            return None
        if workers < wanted:
            fix = f"memory={math.ceil(self._memory(wanted) / 1e8) / 10}GB would allow {wanted} workers"
        elif asked.threads and asked.threads < (workers + 1) * self.threads_per_worker and asked.threads < cores:
            fix = f"threads={cores} would allow them"
        elif workers < min(could_work, estimate.blocks) and self.machine.has_processes:
            fix = f"workers={min(could_work, estimate.blocks)} would use more"
        elif workers < min(could_work, estimate.cohort) and not asked.workers and self.machine.has_processes:
            smaller = max(1, estimate.cohort // could_work)
            fix = f"a round has only {estimate.blocks} blocks, and block={smaller} would make more"
        elif cores // workers > self.threads_per_worker:
            fix = f"threads_per_worker={cores // workers} would use more"
        else:
            fix = "threads_per_worker=1 would leave none over"
        return f"{idle} of {cores} cores would idle: {fix}"
