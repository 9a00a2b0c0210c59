"""Situations that users of other frameworks have reported as bugs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from plain import batched
from support import experiment, mlp, run
from test_users_models import CLIENTS, TEST, Wrapped, agrees
from torch import nn

from covey import client, data, models


def custom(train):
    return client.Custom(
        function=lambda model, batches, context: train(model, batches, context.round), batch_size=4, shuffle=False
    )


def descend(model, batches, loss=lambda model, inputs, targets: F.cross_entropy(model(inputs), targets)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss(model, inputs, targets).backward()
        optimizer.step()


def test_a_buffer_that_is_replaced_in_inference_mode():
    def model():
        return Wrapped(lambda self, x: self.body(x - self.center), center=torch.zeros(6))

    def train(model, batches, round):
        descend(model, batches := list(batches))
        with torch.inference_mode():
            model.center = batches[0][0].mean(0)

    def plain(model, batches, round):
        train(model, batches, round)
        model.center = model.center.clone()

    agrees(experiment(model=model, data=CLIENTS, client=custom(train)), train=plain)


def test_a_gan_that_freezes_each_half_in_turn():
    def model():
        return nn.ModuleDict({"generator": nn.Linear(6, 6), "critic": nn.Linear(6, 1)})

    def train(model, batches, round):
        for real, _ in batches:
            for trained, sign in ((model.critic, 1), (model.generator, -1)):
                model.requires_grad_(False).zero_grad()
                trained.requires_grad_(True)
                (sign * (model.critic(model.generator(real.flip(0))) - model.critic(real)).tanh().mean()).backward()
                torch.optim.SGD(trained.parameters(), lr=0.1).step()

    agrees(experiment(model=model, data=CLIENTS, client=custom(train)), train=train)


def test_class_labels_in_a_column():
    columns = {id: (inputs, targets[:, None]) for id, (inputs, targets) in CLIENTS.items()}
    done = run(experiment(model=models.MLP(hidden=[]), data=columns, test=(TEST[0], TEST[1][:, None])), 2)
    flat = run(experiment(model=models.MLP(hidden=[]), data=CLIENTS, test=TEST), 2)
    assert done.metrics["test_accuracy"] == flat.metrics["test_accuracy"]
    torch.testing.assert_close(done.model.state_dict(), flat.model.state_dict())


def test_hooks_and_marks_that_a_training_function_adds_for_each_client():
    def halving(model):
        assert not hasattr(model[0].weight, "grad_sample"), "Trying to add hooks twice"
        model[0].weight.grad_sample = None
        return [
            model[0].weight.register_hook(lambda grad: grad / 2),
            model[2].register_forward_hook(lambda *x: x[2] / 2),
        ]

    def plain(model, batches, round):
        hooks = halving(model)
        descend(model, batches)
        del model[0].weight.grad_sample
        for hook in hooks:
            hook.remove()

    rule = custom(lambda model, batches, round: halving(model) and descend(model, batches))
    agrees(experiment(data=CLIENTS, client=rule), train=plain)


def test_a_submodule_that_the_first_forward_pass_creates_is_named(warned):
    def forward(self, inputs):
        if not hasattr(self, "teacher"):
            self.teacher = copy.deepcopy(self.body).requires_grad_(False)
        return self.body(inputs) - self.teacher(inputs) / 2

    run(experiment(model=lambda: Wrapped(forward)))
    assert "creates the tensors 'teacher.0.weight'" in warned()[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "script", [torch.jit.script, lambda module: torch.jit.trace(module, TEST[0])], ids=["script", "trace"]
)
def test_a_torchscript_model(script, tmp_path):
    trial = experiment(model=lambda: script(mlp()), data=CLIENTS, test=TEST)
    done = agrees(trial)
    assert run(trial, 2, tmp_path).metrics["test_loss"] == done.metrics["test_loss"]


@pytest.mark.soak
def test_a_compiled_model_loads_its_plain_twins_weights_and_back(tmp_path):
    compiled = experiment(model=lambda: torch.compile(mlp(), backend="eager"), data=CLIENTS, test=TEST)
    done, plain = run(compiled, 2, tmp_path), experiment(data=CLIENTS, test=TEST)
    expected = pytest.approx(run(plain, 2).metrics["test_loss"], rel=1e-5)
    assert done.metrics["test_loss"] == plain.evaluate(tmp_path)["test_loss"] == expected
    assert compiled.evaluate(run(plain, 2))["test_loss"] == expected


class Tagged(torch.Tensor):
    """A tensor subclass that spreads through every result, as medical images with their metadata do."""


def test_inputs_of_a_tensor_subclass(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(6), mlp())

    even = {id: (inputs[:4], targets[:4]) for id, (inputs, targets) in CLIENTS.items()}
    tagged = data.from_clients(even).map(lambda batch: (batch[0].as_subclass(Tagged), batch[1]))
    trial = experiment(model=model, data=tagged, test=tagged)
    assert run(trial, 2, tmp_path).metrics["test_loss"] == agrees(trial, clients=batched(even, 4)).metrics["test_loss"]


def test_a_cox_loss_on_times_and_events():
    def cox(risks, targets):
        times, events = targets
        at_risk = times[:, None] <= times
        return -((risks[:, 0] - (risks.exp().T * at_risk).sum(1).log()) * events).sum() / events.sum().clamp(min=1)

    clients = {id: (inputs, (inputs[:, 0].exp(), labels > 0)) for id, (inputs, labels) in CLIENTS.items()}
    trial = experiment(model=lambda: nn.Linear(6, 1), data=clients, loss=cox)
    batches = [
        (len(x), [(x[at : at + 4], (t[at : at + 4], e[at : at + 4])) for at in range(0, len(x), 4)])
        for x, (t, e) in clients.values()
    ]
    agrees(trial, loss=cox, clients=batches)


def test_a_training_function_that_keeps_its_optimizer_on_the_model():
    def train(model, batches, round):
        if not hasattr(model, "optimizer"):
            model.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for inputs, targets in batches:
            model.optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            model.optimizer.step()

    agrees(experiment(data=CLIENTS, client=custom(train)), momentum=0.9)
