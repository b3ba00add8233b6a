"""fedopt through its public interface: `with_fedopt.py WORKLOAD DEVICE`. Unlike the peers, it shuffles."""

import sys

from measure import Clock
from torch.nn import functional as F
from workloads import workload

import fedopt


class Distil(fedopt.Algorithm, name="distil"):
    def client_loss(self, model, batch, context):
        inputs, targets = batch
        outputs = model(inputs)
        return context.loss(outputs, targets) + F.mse_loss(outputs, context.global_model(inputs))


work, device = workload(sys.argv[1]), sys.argv[2]
clock = Clock(work)
result = fedopt.simulate(
    model=work.model(),
    clients=work.shares,
    test=work.test if work.evaluate else None,
    algorithm=work.algorithm,
    rounds=work.rounds,
    client={"batch_size": work.batch} | ({} if work.algorithm == "fedsgd" else {"optimizer": work.optimizer}),
    server={"clients_per_round": work.cohort}
    | ({"optimizer": {"lr": work.optimizer["lr"]}} if work.algorithm == "fedsgd" else {}),
    device=device,
    callbacks=[clock.tick],
)
clock.report(result.model.cpu())
