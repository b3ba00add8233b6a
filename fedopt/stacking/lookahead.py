"""Several small steps of a first linear layer as a few large products."""

import torch
from torch import Tensor

from fedopt.stacking.products import add_product, product


class Lookahead:
    """A first layer's inputs X for the coming steps are known, so X W^T can be had at once.

    Steps taken since then add (X X^T) S to it, with S their scaled output gradients.
    """

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._gram = product(inputs, inputs.mT)
        self._steps = torch.empty_like(outputs)
        self._done = 0

    @property
    def exhausted(self) -> bool:
        return self._done == self._inputs.shape[1]

    def forward(self, count: int) -> Tensor:
        """The outputs for each client's next `count` examples."""
        done, stop = self._done, self._done + count
        return torch.baddbmm(
            self._outputs[:, done:stop], self._gram[:, done:stop, :done], self._steps[:, :done]
        )

    def descend(self, gradient: Tensor, lr: float) -> None:
        done, self._done = self._done, self._done + gradient.shape[1]
        torch.mul(gradient, -lr, out=self._steps[:, done : self._done])

    def apply(self, weights: Tensor) -> None:
        """Add the steps taken so far to the weights that `outputs` came from."""
        add_product(
            weights[: len(self._steps)], self._steps[:, : self._done].mT, self._inputs[:, : self._done]
        )
