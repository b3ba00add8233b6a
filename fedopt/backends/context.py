"""What a method's client hooks are handed beside the model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Self

from torch import Tensor, nn

from fedopt.backends.problem import Problem
from fedopt.core.errors import InputError
from fedopt.core.layout import Layout, Weights
from fedopt.core.messages import Tensors
from fedopt.data.examples import Sample


class MiniBatch(tuple[Any, Any]):
    """Unpacks as `inputs, targets`. `weights` has each example's, if the data has any."""

    weights: Tensor | None

    def __new__(cls, sample: Sample) -> Self:
        batch = super().__new__(cls, sample[:2])
        batch.weights = sample.weights
        return batch


class Context:
    """One client in one round.

    Attributes:
        state: this client's tensors. Empty at first, and kept once the server accepts the update.
        broadcast: the tensors that the server sent beside the model. Do not change them.
        upload: tensors to send beside the update, as `Algorithm.fields` declares them.
    """

    def __init__(
        self,
        problem: Problem,
        round: int,
        client: str,
        state: Tensors,
        broadcast: Tensors,
        global_model: Callable[[], nn.Module],
    ) -> None:
        self._problem, self._round, self._client, self._global_model = problem, round, client, global_model
        self.state, self.broadcast = state, broadcast
        self.upload: Tensors = {}
        self._weights: Tensor | None = None

    @property
    def round(self) -> int:
        """From 1."""
        return self._round

    @property
    def client(self) -> str:
        """The client's name."""
        return self._client

    @property
    def global_model(self) -> nn.Module:
        """The server's model at the round's start, frozen and in evaluation mode."""
        return self._global_model()

    @property
    def layout(self) -> Layout:
        """The names and shapes of the tensors that change in training."""
        return self._problem.layout

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The configured loss: a mean over the batch, with its sample weights if it has any.

        Args:
            outputs: what the model returned.
            targets: the batch's.
        """
        return self._problem.loss.mean(outputs, targets, self._weights)

    def checked_state(self) -> Tensors:
        """For the runtime."""
        for name, value in self.state.items():
            if not (isinstance(name, str) and isinstance(value, Tensor)):
                raise InputError(
                    f"context.state holds tensors by name, and {name!r} is a {type(value).__name__}"
                )
        return self.state

    def start_batch(self, sample: Sample) -> MiniBatch:
        """For the runtime: the batch that `loss` is about from now on."""
        self._weights = sample.weights
        return MiniBatch(sample)


def frozen_copy(problem: Problem, weights: Callable[[], Weights]) -> Callable[[], nn.Module]:
    """Gives the same module each time, which is built only if a method asks for it."""
    return cache(lambda: problem.module_with(weights()).requires_grad_(False).eval())
