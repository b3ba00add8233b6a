"""The large workload under Flower's SecAgg+. It prints each round's seconds, and the result."""

import json
import time

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from workload import SHAPES


class PlusOne(NumPyClient):
    def fit(self, parameters, config):
        return [values + np.float32(1) for values in parameters], 1, {}


client = ClientApp(client_fn=lambda context: PlusOne().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def main(grid, context):
    clients, ends, last = context.run_config["clients"], [], []

    def note_end(_round, parameters, _config):
        ends.append(time.perf_counter())
        last[:] = [float(parameters[-1][-1])]

    strategy = FedAvg(
        min_fit_clients=clients,
        min_available_clients=clients,
        fraction_evaluate=0,
        evaluate_fn=note_end,
        initial_parameters=ndarrays_to_parameters([np.zeros(shape, np.float32) for shape in SHAPES["large"]]),
    )
    secure = SecAggPlusWorkflow(num_shares=clients, reconstruction_threshold=clients // 2 + 1, max_weight=1)
    rounds = ServerConfig(num_rounds=context.run_config["rounds"])
    DefaultWorkflow(fit_workflow=secure)(grid, LegacyContext(context, rounds, strategy))
    print("RESULT", json.dumps({"seconds": np.diff(ends).tolist(), "value": last[0]}), flush=True)
