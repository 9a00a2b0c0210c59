"""Covey, on the experiment file as it stands."""

import covey
from benchmarks.job import Clock, Job


def main(job: Job) -> None:
    experiment = covey.load(job.experiment).experiment
    from benchmarks.workload import Workload, write_weights  # only now: `covey run` has not yet imported torch

    if job.decoded:
        task, clients = (
            experiment.task,
            dict(zip(experiment.data.client_ids, Workload.read(job.exported).clients(job.exported), strict=True)),
        )
        own = {"task": None, "model": task.model_function, "loss": task.loss} if task else {}
        experiment = experiment.replace(data=clients, test=None, validation=None, **own)
    clock = Clock(job)
    resources = covey.Resources(workers=job.workers, device=job.device)
    for run in experiment.iterate(job.rounds, engine=job.engine, resources=resources, progress=False):
        clock.end_round()
        if run.round == job.rounds:
            write_weights(run.model, job.final_weights)
    clock.write()


if __name__ == "__main__":
    main(Job.from_arguments())
