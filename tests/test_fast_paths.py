"""A fast path relies only on what a part's own class promises, and its failures cannot hide."""

import inspect
import itertools
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same_weights, experiment, finish, make_clients, mlp, run, start_python

import covey
from covey import aggregate, client, compress, core, schedule
from covey.engine.stacked import engine, probe
from covey.engine.stacked.factored import Factored
from covey.engine.trial import sketched

CLIENTS = make_clients([8] * 20)


@pytest.mark.parametrize("block", [1, 4])
def test_a_subclass_of_the_mean_sees_each_clients_update(block):
    seen = []

    class Normalizing(core.WeightedSum):
        def add(self, update):
            seen.append(update.clients)
            super().add(update.with_delta(F.normalize(update.delta, dim=0)))

    class Normalized(aggregate.Mean):
        def begin(self, state, context):
            return Normalizing()

    run(experiment(data=CLIENTS, aggregator=Normalized()), block=block)
    assert seen == [(client,) for client in range(20)]


def test_a_subclass_of_the_mean_gets_its_own_combine():
    class First(aggregate.Mean):
        def combine(self, updates, state, context):
            return updates.row(0)

    alone = experiment(data={0: CLIENTS[0]})
    assert_same_weights(run(experiment(data=CLIENTS, aggregator=First()), block=4).model, run(alone).model)


def test_a_subclass_of_a_linear_codec_encodes_each_clients_update():
    class Signed(compress.Uncompressed):
        def encode(self, vector, state, context):
            return super().encode(vector.sign(), state, context)

    trial = experiment(data=CLIENTS, compressor=Signed())
    assert_same_weights(*(run(trial, engine="sequential", block=block).model for block in (1, 4)))


def test_an_aggregator_of_the_old_protocol_is_told_how_to_upgrade():
    with pytest.raises(covey.SettingsError, match=r"Old defines aggregate.*Define begin\(state, context\)"):

        class Old(core.Aggregator):
            def aggregate(self, updates, state, context): ...


@pytest.mark.falls_back
def test_a_failed_stack_is_counted_and_is_an_error_if_stacking_was_asked_for(monkeypatch, tmp_path):
    trial = experiment(data=CLIENTS)
    assert "unstacked" not in run(trial, 1, tmp_path / "run").metrics
    monkeypatch.setattr(engine.Stacked, "_train_group", lambda *_: 1 / 0)
    assert run(trial, 2, tmp_path / "run").metrics["unstacked"] == 20
    with pytest.raises(covey.RunError, match=r"The stacked engine failed: .*ZeroDivisionError"):
        run(trial, engine="stacked")


@pytest.mark.parametrize("lr", [0.1, 1e-3, 1e-7, schedule.Constant(base=0.1, warmup=100)], ids=str)
def test_the_probe_finds_a_missing_correction_at_any_learning_rate(lr, monkeypatch):
    trial = experiment(data=CLIENTS, client=client.LocalSGD(lr=lr, batch_size=4))
    assert trial.explain().engine == "stacked"
    monkeypatch.setattr(Factored, "forward", lambda self, inputs, clients: inputs @ self.start.T)
    assert "stacking gave another" in trial.explain().reason


def test_free_memory_does_not_choose_the_engine(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(probe, "train_stack", exhausted)
    with pytest.raises(covey.OutOfMemoryError):
        experiment(data=CLIENTS).explain()


@pytest.mark.parametrize("engine", ["auto", "sequential"])
def test_no_trial_hides_a_lack_of_memory_since_free_memory_would_then_change_the_result(engine):
    class Exhausting(torch.nn.Linear):
        def forward(self, inputs):
            if next(Exhausting.calls) == Exhausting.fatal:
                raise torch.OutOfMemoryError
            return super().forward(inputs)

    def run_until(fatal):
        Exhausting.calls, Exhausting.fatal = itertools.count(), fatal
        model = lambda: torch.nn.Sequential(torch.nn.Linear(6, 6), Exhausting(6, 3))  # noqa: E731
        run(experiment(model=model, frozen="0.*", data=make_clients([4] * 4), test=make_clients([2, 2])), engine=engine)

    run_until(None)
    hidden = []
    for fatal in range(next(Exhausting.calls)):
        with suppress(covey.OutOfMemoryError):
            run_until(fatal)
            hidden.append(fatal)
    assert fatal > 10
    assert hidden == []


def test_the_forward_pass_is_at_most_fourteen_frames_below_run():
    stacks = []

    def model():
        module = mlp()
        module.register_forward_pre_hook(lambda *_: stacks.append(inspect.stack(0)))
        return module

    run(experiment(model=model), engine="sequential")
    functions = [frame.function for frame in stacks[-1] if frame.filename.startswith(str(ROOT / "src"))]
    assert "run_round" in functions
    assert len(functions) - 1 <= 14, functions


@pytest.mark.parametrize("place", [0, 1_500_000, 3_199_999])
def test_a_trials_sketch_keeps_a_difference_anywhere_in_a_long_vector(place):
    changed = (vector := torch.zeros(3_200_000)).clone()
    changed[place] = 2
    assert (sketched(changed) - sketched(vector)).norm() == 2


def test_an_experiment_on_arrays_loads_no_library_for_files_or_figures():
    """Each costs tens of megabytes in every process."""
    code = "import sys, covey; covey.Experiment; print({'pyarrow', 'duckdb', 'matplotlib'} & set(sys.modules))"
    assert finish(start_python("-c", code))[0].strip() == "set()"
