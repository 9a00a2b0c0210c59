import pytest
import safetensors.torch
import torch
from support import bits, experiment, make_clients, run

import covey
from covey import callbacks, client


def scripted(values, **more):
    """Its validation metric `score` is the next of these values in each round."""

    def count(model, batches, context):
        model.bias.data += 1

    def score(output, target):
        return torch.tensor([float(values[round(output[0, 0].item()) - 1])])

    def model():
        layer = torch.nn.Linear(6, 3)
        layer.weight.data.zero_(), layer.bias.data.zero_()
        return layer

    settings = {"validation": make_clients([3])[0], "evaluation": covey.Evaluation(every=1), "metrics": [score]}
    return experiment(model=model, client=count, **settings | more)


VALUES = [1, 3, 2, 5, 5, 5.05, 4, 9, 9, 9, 9]


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({"patience": 1}, 3),
        ({"patience": 2}, 10),
        ({"patience": 2, "min_delta": 0.1}, 6),
        ({"patience": 2, "mode": "min"}, 3),
    ],
)
def test_early_stopping_counts_across_a_resume_and_stays_stopped(settings, last, tmp_path):
    trial, stop = scripted(VALUES), callbacks.EarlyStopping(metric="validation_score", **settings)
    assert run(trial, 11, callbacks=[stop]).round == last
    run(trial, last - 1, tmp_path)
    assert [run(trial, 11, tmp_path, callbacks=[stop]).round for _ in range(2)] == [last] * 2


def test_the_best_model_is_kept_across_a_resume_and_cleared_with_its_run(tmp_path):
    trial, best = scripted(VALUES), callbacks.KeepBest(metric="validation_score")
    run(trial, 6, tmp_path, callbacks=[best])
    again = callbacks.KeepBest(metric="validation_score")
    done = run(trial, 7, tmp_path, callbacks=[again])
    assert (again.round, bits(again.model), done.model.bias[0]) == (6, bits(best.model), 7)
    assert safetensors.torch.load_file(tmp_path / "best.safetensors")["bias"].tolist() == [6] * 3
    run(trial, 1, tmp_path, overwrite=True)
    assert not (tmp_path / "best.safetensors").exists()


def test_by_default_a_lower_loss_is_better():
    trial = experiment(
        validation=make_clients([40], seed=1)[0], evaluation=covey.Evaluation(every=2), client=client.LocalSGD(lr=1)
    )
    best = callbacks.KeepBest()
    losses = {own["round"]: own.get("validation_loss", 99) for own in run(trial, 20, callbacks=[best]).history}
    assert best.round == min(losses, key=losses.get) < 20


def test_they_refuse_to_go_by_anything_but_validation_data():
    with pytest.raises(covey.SettingsError, match="would flatter"):
        callbacks.KeepBest(metric="test_accuracy")
    with pytest.raises(covey.SettingsError, match="validation data, which is not evaluated"):
        run(experiment(), callbacks=[callbacks.EarlyStopping()])
    with pytest.raises(covey.SettingsError, match="Did you mean 'validation_score'"):
        run(scripted(VALUES), callbacks=[callbacks.EarlyStopping(metric="validation_scor")])


def test_tensorboard_reads_back_what_a_file_asks_to_be_written(tmp_path, covey_cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "run.toml").write_text(
        'model.kind = "mlp"\nclient = { kind = "local-sgd", lr = 0.1 }\n'
        'data = { source = "digits", partition = { kind = "iid", clients = 2 }, validation = 50 }\n'
        '[[callbacks]]\nkind = "tensorboard"\n[[callbacks]]\nkind = "keep-best"\n'
    )
    for rounds in (2, 3):
        assert (
            covey_cli("run", tmp_path / "run.toml", "--out", tmp_path / "out", "--rounds", rounds, "--workers=1")[0]
            == 0
        )
    found = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("train/loss")
    history = covey.History(tmp_path / "out/metrics.jsonl")
    assert [(own.step, own.value) for own in found] == [
        (own["round"], pytest.approx(own["train_loss"])) for own in history
    ]
    assert (tmp_path / "out/best.safetensors").exists()
