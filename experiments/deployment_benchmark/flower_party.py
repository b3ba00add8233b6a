"""The workload on Flower's gRPC server, which is its fastest deployment.

flower_party.py server ADDRESS SIZE ROUNDS [CREDENTIALS]    prints each round's end time, and the result
flower_party.py client ADDRESS [CREDENTIALS]
"""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np
from workload import CLIENTS, SHAPES


class PlusOne(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        return [values + np.float32(1) for values in parameters], 1, {}


def server(address: str, size: str, rounds: str, credentials: str | None = None) -> None:
    ends, last = [], []

    def note_end(_round, parameters, _config):
        ends.append(time.perf_counter())
        last[:] = [float(parameters[-1][-1])]

    zeros = [np.zeros(shape, np.float32) for shape in SHAPES[size]]
    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        fraction_evaluate=0,
        evaluate_fn=note_end,
        initial_parameters=flwr.common.ndarrays_to_parameters(zeros),
    )
    del zeros
    files = credentials and tuple(
        Path(credentials, n).read_bytes() for n in ("ca.pem", "cert.pem", "key.pem")
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=int(rounds)),
        strategy=strategy,
        certificates=files,
    )
    print(json.dumps({"seconds": np.diff(ends).tolist(), "value": last[0]}))


def client(address: str, credentials: str | None = None) -> None:
    flwr.client.start_client(
        server_address=address,
        client=PlusOne().to_client(),
        insecure=credentials is None,
        root_certificates=credentials and Path(credentials, "ca.pem").read_bytes(),
    )


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
