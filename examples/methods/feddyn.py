"""FedDyn (Acar et al. 2021): fedopt simulate plugins=feddyn.py algorithm=my-feddyn"""

import torch
from torch.nn.utils import parameters_to_vector

import fedopt


class FedDyn(fedopt.Algorithm, name="my-feddyn"):
    """A proximal term, and a linear one that cancels each client's drift. `h` on the server is their mean."""

    alpha: float = 0.01

    def preset(self, given):
        return {"server": {"aggregator": "plain-mean"}}

    def client_loss(self, model, batch, context):
        inputs, targets = batch
        change = self._change(model, context)
        penalty = self.alpha / 2 * change.square().sum() - (context.state.get("h", 0) * change).sum()
        return context.loss(model(inputs), targets) + penalty

    def client_finish(self, model, context):
        context.state["h"] = context.state.get("h", 0) - self.alpha * self._change(model, context)

    def server_init(self, problem):
        return {"h": torch.zeros(problem.layout.size, dtype=problem.layout.dtype, device=problem.device)}

    def broadcast(self, state):
        return {}

    def server_update(self, aggregate, state, population):
        delta = aggregate.tensors["delta"]  # the mean of start minus end
        state["h"] = state["h"] + self.alpha * len(aggregate.clients) / population * delta
        return {**aggregate.tensors, "delta": delta + state["h"] / self.alpha}

    def _change(self, model, context):
        return parameters_to_vector(model.parameters()) - parameters_to_vector(
            context.global_model.parameters()
        )
