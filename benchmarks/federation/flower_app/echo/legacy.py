"""One process of the deprecated gRPC path.

Its arguments are `server ADDRESS CERTIFICATES VALUES SITES ROUNDS RESULT` or `site ADDRESS CERTIFICATES NUMBER`.
"""

import sys
import time
from pathlib import Path

from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ClientManager, Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

from . import finish, initial, shift


class Site(NumPyClient):
    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        parameters[0] += shift(self.number)
        return parameters, 1, {}


class TimedFedAvg(FedAvg):
    def __init__(self, values: int, sites: int) -> None:
        model = ndarrays_to_parameters([initial(values)])
        super().__init__(
            fraction_evaluate=0.0, min_fit_clients=sites, min_available_clients=sites, initial_parameters=model
        )
        self.seconds: list[float] = []

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: ClientManager) -> list:
        client_manager.wait_for(self.min_fit_clients)
        self.began = time.perf_counter()
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple[Parameters | None, dict]:
        if len(results) != self.min_fit_clients:  # FedAvg would carry on without the others, and look fast
            raise RuntimeError(f"{len(results)} of {self.min_fit_clients} sites answered: {failures}")
        aggregated = super().aggregate_fit(server_round, results, failures)
        self.seconds.append(time.perf_counter() - self.began)
        return aggregated


def serve(address: str, certificates: Path, values: int, sites: int, rounds: int, result: Path) -> None:
    strategy = TimedFedAvg(values, sites)
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(sites)  # by default only cores + 4 sites are served at once
    pems = tuple((certificates / f"{name}.pem").read_bytes() for name in ("authority", "certificate", "key"))
    start_server(server_address=address, server=server, config=ServerConfig(num_rounds=rounds), certificates=pems)
    finish(parameters_to_ndarrays(server.parameters)[0], values, sites, strategy.seconds, result)


if __name__ == "__main__":
    role, address, certificates, *rest = sys.argv[1:]
    if role == "server":
        serve(address, Path(certificates), *map(int, rest[:3]), Path(rest[3]))
    else:
        authority = Path(certificates, "authority.pem").read_bytes()
        start_client(server_address=address, client=Site(int(rest[0])).to_client(), root_certificates=authority)
