"""The floor: as many examples as a round has, in large batches on one model, shared evenly among one process per core.

Nothing is read, sent or averaged. The batch size is the fastest of a few, since the largest outgrow the caches.
"""

import multiprocessing
import time
from multiprocessing.synchronize import Barrier

import torch

from benchmarks.job import Clock, Job
from benchmarks.workload import Workload, read_examples, read_model

BATCH_SIZES = (16, 32, 64, 250, 500, 1000, 10_000)
LONGEST_TRIAL = 1.0


def work(job: Job, barrier: Barrier, clock: Clock) -> None:
    torch.set_num_threads(1)
    workload, model = Workload.read(job.exported), read_model(job.exported, job.device, channels_last=job.channels_last)
    inputs, targets = read_examples(job.exported / "train.safetensors", job.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)

    def train(count: int, batch_size: int) -> float:
        began = time.perf_counter()
        for batch in zip(inputs[:count].split(batch_size), targets[:count].split(batch_size), strict=True):
            workload.loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        job.synchronize()
        return time.perf_counter() - began

    def examples(client: int) -> int:
        size = workload.sizes[client]
        return size * workload.epochs if workload.method == "fedavg" else min(size, workload.batch_size or size)

    shares, trials = [sum(map(examples, cohort)) // job.workers for cohort in workload.cohorts], {}
    for size in BATCH_SIZES:
        trials[size] = min(train(size, size) for _ in range(3))
        if size >= max(shares) or trials[size] > LONGEST_TRIAL:
            break
    for share in shares:
        train(share, min(trials, key=lambda size: trials[size] / size))
        barrier.wait()
        clock.end_round()


def main(job: Job) -> None:
    context, clock = multiprocessing.get_context("fork"), Clock(job)
    barrier = context.Barrier(job.workers)
    for _ in range(job.workers - 1):
        context.Process(target=work, args=(job, barrier, clock), daemon=True).start()
    work(job, barrier, clock)
    clock.write()


if __name__ == "__main__":
    main(Job.from_arguments())
