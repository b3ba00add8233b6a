"""The global model and the server's optimizer."""

import torch
from torch import Tensor

from fedopt.aggregators.base import Aggregate
from fedopt.errors import DivergedError
from fedopt.layout import Weights
from fedopt.messages import Tensors, finite_rows, prefixed, under
from fedopt.optim.base import Step
from fedopt.problem import Problem


class ServerModel:
    """`weights` is replaced each round, never changed in place, so others may hold on to it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.weights = problem.layout.read(problem.model, problem.device)
        self.published = self.weights  # the model that is evaluated and saved
        self.broadcast = problem.config.algorithm.server_init(problem)
        self._optimizer_state = problem.config.server.optimizer.init(
            self.weights.parameters[None], problem.layout
        )

    def step(self, round: int, aggregate: Aggregate, loss: Tensor, population: int) -> None:
        config, old = self._problem.config, self.weights
        change = config.algorithm.server_update(aggregate, self.broadcast, population)
        parameters, optimizer = old.parameters.clone(), config.server.optimizer
        step = Step(round, optimizer.lr, self._problem.layout, loss.view(1).to(parameters))
        optimizer.step(parameters[None], change["delta"].contiguous()[None], self._optimizer_state, step)
        if not finite_rows(parameters[None]):
            raise DivergedError("the server's step made the model infinite or NaN")
        counters = old.counters - change["counters"].round().to(torch.int64)
        self.weights = Weights(parameters, old.buffers - change["buffers"], counters)
        averaging = config.server.averaging
        self.published = averaging.update(self.published, self.weights, round) if averaging else self.weights

    def observe(self, figures: dict[str, float]) -> bool:
        """Take note of a finished round's figures, and say whether the run should stop early."""
        return False

    def state(self) -> Tensors:
        changing = {**prefixed("optimizer", self._optimizer_state), **prefixed("algorithm", self.broadcast)}
        state = {**prefixed("weights", self.weights._asdict()), **{k: v.clone() for k, v in changing.items()}}
        if self.published is not self.weights:
            state |= prefixed("average", self.published._asdict())
        return state

    def restore(self, state: Tensors) -> None:
        state = {name: tensor.to(self._problem.device) for name, tensor in state.items()}
        self.weights = Weights(**under("weights", state))
        self.published = Weights(**average) if (average := under("average", state)) else self.weights
        self._optimizer_state, self.broadcast = under("optimizer", state), under("algorithm", state)
