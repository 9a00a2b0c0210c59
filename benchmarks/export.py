"""`python -m benchmarks.export EXPERIMENT FOLDER ROUNDS` writes an experiment out for the peers."""

import sys
import tomllib
from pathlib import Path

import covey
from benchmarks.workload import Workload, write_examples, write_weights

MIRRORED_KEYS = {"seed", "rounds", "data", "model", "sampler", "client", "evaluation"}
MIRRORED_CLIENT_KEYS = {"kind", "lr", "batch_size", "epochs", "shuffle"}
READ_BATCH = 1000


def unmirrored(path: Path) -> list[str]:
    """The settings that Covey would follow and the peers would not."""
    settings = tomllib.loads(path.read_text())
    client, model = settings["client"], settings["model"]
    found = sorted(settings.keys() - MIRRORED_KEYS)
    found += [f"client.{key}" for key in sorted(client.keys() - MIRRORED_CLIENT_KEYS)]
    if client.get("kind") != "local-sgd":
        found.append("client.kind")
    if model.get("kind") not in {"mlp", "cnn"}:
        found.append("model.kind")
    if model.get("dropout", model.get("kind") == "cnn"):
        found.append("model.dropout")
    return found


def export(path: Path, folder: Path, rounds: int) -> None:
    experiment = covey.load(path).experiment
    if found := unmirrored(path):
        sys.exit(f"the peers run plain FedAvg on an MLP or a CNN without dropout, and cannot mirror {', '.join(found)}")
    if experiment.test is None:
        sys.exit("the experiment has no test set")
    data, model = experiment.data, experiment.initial_model()
    positions = {client: position for position, client in enumerate(data.client_ids)}
    cohorts = [[positions[client] for client in experiment.cohort(number)] for number in range(1, rounds + 1)]
    if len({len(cohort) for cohort in cohorts}) > 1:
        sys.exit("the peers need cohorts of one size")

    matrices = [p for p in model.parameters() if p.ndim == 2]
    Workload(
        kind=experiment.model.kind,
        widths=[matrices[0].shape[1], *(matrix.shape[0] for matrix in matrices)],
        lr=experiment.client.lr,
        batch_size=experiment.client.batch_size,
        epochs=experiment.client.epochs,
        sizes=[int(data.size(client)) for client in positions],
        cohorts=cohorts,
    ).write(folder)
    write_weights(model, folder / "initial.safetensors")
    train = (batch for client in positions for batch in data.batches(client, READ_BATCH))
    write_examples(train, folder / "train.safetensors")
    write_examples(experiment.test.pooled(READ_BATCH, shuffle=False), folder / "test.safetensors")


if __name__ == "__main__":
    try:
        export(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    except covey.CoveyError as error:
        sys.exit(str(error))
