"""Methods that use all that a context offers."""

import torch
from torch.nn import functional as F

import fedopt


class Centred(fedopt.Algorithm, name="centred"):
    """Distils from the server's model, and pulls scores towards a mean that clients upload."""

    def fields(self, layout):
        own = {"centre": fedopt.Field((10,), layout.dtype), "visits": fedopt.Field((), layout.dtype, "sum")}
        return super().fields(layout) | own

    def server_init(self, problem):
        zeros = torch.zeros(10, dtype=problem.layout.dtype, device=problem.device)
        return {"centre": zeros, "visits": zeros[0].clone()}

    def server_update(self, aggregate, state, population):
        state.update(centre=aggregate.tensors["centre"], visits=aggregate.tensors["visits"])
        return aggregate.tensors

    def client_loss(self, model, batch, context):
        inputs, targets = batch
        outputs = model(inputs)
        pulls = F.mse_loss(outputs, context.global_model(inputs)) / context.round
        pulls = pulls + (outputs - context.broadcast["centre"]).square().mean() / (
            1 + context.broadcast["visits"]
        )
        return context.loss(outputs, targets) + pulls * context.state.get("visits", 1)

    def client_finish(self, model, context):
        bias = list(model.parameters())[-1]
        context.state["visits"] = context.state.get("visits", bias.new_zeros(())) + 1
        context.upload.update(centre=bias * 5, visits=context.state["visits"])


class OwnLoop(Centred, name="own-loop"):
    def client_train(self, model, batches, context):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in batches:
            optimizer.zero_grad()
            (loss := self.client_loss(model, batch, context)).backward()
            optimizer.step()
        return loss
