"""Federated data: clients, their examples, and ways to cut a dataset into clients."""

from covey.data.clients import from_clients
from covey.data.federated import FederatedData
from covey.data.named import digits, fashion_mnist, mnist
from covey.data.partitioned import partition
from covey.data.partitioners import IID, Dirichlet, LogNormal, Partitioner, Shards

__all__ = [
    "IID",
    "Dirichlet",
    "FederatedData",
    "LogNormal",
    "Partitioner",
    "Shards",
    "digits",
    "fashion_mnist",
    "from_clients",
    "mnist",
    "partition",
]
