"""FedAvg in plain PyTorch, which knows nothing of Covey."""

import copy

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def fedavg(model, clients, loss, rounds=1, lr=0.1, train=None, forward=lambda model, inputs: model(inputs), **sgd):
    """`clients` has each client's size and its list of batches. Returns the state dict after these rounds."""
    state = copy.deepcopy(model.state_dict())
    for round in range(1, rounds + 1):
        results = []
        for _, batches in clients:
            model.load_state_dict(state)
            model.train()
            if train:
                train(model, batches, round)
            optimizer = torch.optim.SGD(model.parameters(), lr=lr, **sgd)
            for inputs, targets in () if train else batches:
                optimizer.zero_grad()
                loss(forward(model, inputs), targets).backward()
                optimizer.step()
            results.append(copy.deepcopy(model.state_dict()))
        shares = [size / sum(size for size, _ in clients) for size, _ in clients]
        for name, last in results[-1].items():
            if isinstance(last, torch.Tensor) and not last.is_sparse:
                wide = torch.complex128 if last.is_complex() else torch.float64
                mean = sum(share * result[name].to(wide) for share, result in zip(shares, results, strict=True))
                state[name] = (mean if last.is_floating_point() or last.is_complex() else mean.round()).to(last.dtype)
    return state


def batched(clients, batch_size):
    """Cuts `{id: (inputs, targets)}` into what `fedavg` takes. Inputs may be a tuple or a dict of tensors."""

    def rows(tree, part):
        return torch.utils._pytree.tree_map(lambda tensor: tensor[part], tree)

    return [
        (len(pair[1]), [rows(pair, slice(start, start + batch_size)) for start in range(0, len(pair[1]), batch_size)])
        for pair in clients.values()
    ]


def local_methods(model, clients, loss, rounds, lr, mu=0.0, max_grad_norm=None, scaffold=False, clip=None, **sgd):
    """FedAvg with FedProx's term, clipped gradients, SCAFFOLD's variates, or clipped updates that weigh the same."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    shares = [1 / len(clients) if clip else size / sum(size for size, _ in clients) for size, _ in clients]
    start = parameters_to_vector(parameters).detach()
    controls = torch.zeros(len(clients), len(start), dtype=start.dtype)

    def pieces(vector):
        return zip(parameters, vector.split([parameter.numel() for parameter in parameters]), strict=True)

    for _ in range(rounds):
        deltas, shared = [], start.new_tensor(shares) @ controls
        for control, (_, batches) in zip(controls, clients, strict=True):
            vector_to_parameters(start.clone(), parameters)
            optimizer = torch.optim.SGD(parameters, lr=lr, **sgd)
            for inputs, targets in batches:
                optimizer.zero_grad()
                loss(model(inputs), targets).backward()
                if max_grad_norm:
                    torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
                for parameter, first in pieces(start):
                    if parameter.grad is not None:
                        parameter.grad += mu * (parameter.detach() - first.view_as(parameter))
                optimizer.step()
                for parameter, correction in pieces(shared - control):
                    parameter.data -= lr * correction.view_as(parameter)
            delta = start - parameters_to_vector(parameters).detach()
            control += scaffold * (delta / (len(batches) * lr) - shared)
            deltas.append(delta * min(1, clip / delta.norm()) if clip else delta)
        start = start - start.new_tensor(shares) @ torch.stack(deltas)
    vector_to_parameters(start, parameters)
    return model.state_dict()
