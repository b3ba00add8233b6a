"""Linear layers over a stack, where most of the time goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node, Value
from fedopt.stacking.lookahead import Lookahead
from fedopt.stacking.operation import Operation, Run
from fedopt.stacking.products import add_product, product, shared_product

# Deferring stops paying when the correction costs about this share of the product itself.
DEFERRAL_SHARE = 0.6


def deferral_limit(shape: Sequence[int]) -> int:
    """How many examples' steps a weight of this shape defers."""
    return int(DEFERRAL_SHARE * shape[0] * shape[1] / (shape[0] + shape[1]))


def squared_norm(x: Tensor, gradient: Tensor) -> Tensor:
    """Of each client's weight gradient G^T X, from the two Gram matrices."""
    return product(x, x.mT).mul_(product(gradient, gradient.mT)).sum((1, 2)).clamp_(min=0)


class DenseWeight:
    """One linear layer's weight for every client of a stack.

    Under plain SGD a client's weight is the shared start plus S^T X, with X the inputs that it has seen
    and S its scaled output gradients. While those are few they are kept in place of the weight, so that
    the whole stack shares one large product, and small clients never get a weight of their own at all.
    """

    def __init__(self, own: Tensor) -> None:
        self._own = own  # [capacity, outputs, inputs], valid once `start` is None
        self.start: Tensor | None = None
        self._limit = deferral_limit(own.shape[1:])
        self._stores = [own.new_empty(self._limit * len(own) * width) for width in own.shape[1:]]
        self._count = self._filled = 0
        self._ahead: Lookahead | None = None

    def reset(self, start: Tensor, count: int) -> None:
        self.start, self._count, self._filled, self._ahead = start, count, 0, None

    def look_ahead(self, inputs: Tensor) -> None:
        """The next calls of `forward` and `descend` will be for the first rows, with these inputs in turn."""
        self.materialize()
        self._ahead = Lookahead(inputs, self.forward(inputs, slice(len(inputs))))

    def _history(self, first: int, stop: int) -> list[Tensor]:
        """S and X as `[clients, examples, width]`, stored example by example so that any prefix is dense."""
        return [
            store.as_strided((self._count, stop - first, n), (n, self._count * n, 1), first * self._count * n)
            for store, n in zip(self._stores, self._own.shape[1:], strict=True)
        ]

    def forward(self, x: Tensor, rows: slice) -> Tensor:
        """x W^T"""
        if self._ahead is not None:
            return self._ahead.forward(x.shape[1])
        if self.start is None:
            return product(x, self._own[rows].mT)
        y = shared_product(x, self.start.T)
        if self._filled:
            steps, inputs = self._history(0, self._filled)
            y.baddbmm_(torch.bmm(x, inputs[rows].mT), steps[rows])
        return y

    def pull_back(self, gradient: Tensor, rows: slice) -> Tensor:
        """gradient W"""
        if self.start is None:
            return product(gradient, self._own[rows])
        result = shared_product(gradient, self.start)
        if self._filled:
            steps, inputs = self._history(0, self._filled)
            result.baddbmm_(torch.bmm(gradient, steps[rows].mT), inputs[rows])
        return result

    def descend(self, x: Tensor, gradient: Tensor, rows: slice, lr: float) -> None:
        if self._ahead is not None:
            self._ahead.descend(gradient, lr)
            if self._ahead.exhausted:
                self.materialize()
            return
        filled = self._filled + x.shape[1]
        if self.start is None or rows.start or filled > self._limit:
            self.materialize()
            add_product(self._own[rows], gradient.mT, x, alpha=-lr)
            return
        steps, inputs = self._history(self._filled, filled)
        torch.mul(gradient, -lr, out=steps[rows])
        inputs[rows] = x
        if rows.stop < self._count:
            steps[rows.stop :], inputs[rows.stop :] = 0, 0
        self._filled = filled

    def spell_out(self, x: Tensor, gradient: Tensor, rows: slice) -> tuple[Tensor, Tensor] | None:
        """The rows' weights and their gradient, unless the batch is so small that its factors are cheaper."""
        if x.shape[1] <= self._limit or self._ahead is not None:
            return None
        self.materialize()
        return self._own[rows], product(gradient.mT, x)

    def materialize(self) -> None:
        if self._ahead is not None:
            self._ahead.apply(self._own)
            self._ahead = None
        if self.start is None:
            return
        own = self._own[: self._count].copy_(self.start)
        if self._filled:
            steps, inputs = self._history(0, self._filled)
            add_product(own, steps.mT, inputs)
        self.start = None

    def write_deferred_delta(self, delta: Tensor, weights: Tensor | None) -> None:
        """Start minus end, for each client or as one row of their weighted sum."""
        if not self._filled:
            delta.zero_()
            return
        steps, inputs = self._history(0, self._filled)
        if weights is None:
            add_product(delta, -steps.mT, inputs, keep=False)
        else:
            scaled = steps.transpose(0, 1) * -weights.unsqueeze(1)
            delta[0] = product(scaled.flatten(0, 1).T, inputs.transpose(0, 1).flatten(0, 1))


class Linear(Operation):
    """`name` is given if the weight is a parameter that nothing else reads, and so a DenseWeight."""

    def __init__(self, node: Node, x: Value, weight: Value, bias: Value | None, name: str | None) -> None:
        super().__init__([x, weight, *([bias] if bias else [])], node.outputs)
        self._name, self._frozen = name, weight.constant
        self._shapes = None if len(x.shape) == 2 else (x.shape, node.outputs[0].shape)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x, weight, *bias = inputs
        if self._shapes:
            x = x.reshape(len(x), -1, x.shape[-1])
        if self._name:
            y = run.dense[self._name].forward(x, run.rows)
        else:
            y = product(x, weight.mT) if self._frozen is None else shared_product(x, self._frozen.T)
        if bias:
            y.add_(bias[0].unsqueeze(1))
        return (x, weight), y.view(len(y), *self._shapes[1]) if self._shapes else y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Sequence[Tensor | None]:
        (x, weight), (gradient,) = saved, gradients
        if self._shapes:
            gradient = gradient.reshape(len(x), -1, gradient.shape[-1])
        results: list[Tensor | None] = [None] * len(self.needs)
        if self.needs[0]:
            if self._name:
                back = run.dense[self._name].pull_back(gradient, run.rows)
            else:
                back = (
                    product(gradient, weight)
                    if self._frozen is None
                    else shared_product(gradient, self._frozen)
                )
            results[0] = back.view(len(x), *self._shapes[0]) if self._shapes else back
        if self._name:
            self._deliver(run, self._name, x, gradient)
        elif self.needs[1]:
            results[1] = product(gradient.mT, x)
        if len(results) == 3 and self.needs[2]:
            results[2] = gradient.sum(1)
        return results

    @staticmethod
    def _deliver(run: Run, name: str, x: Tensor, gradient: Tensor) -> None:
        if run.held is not None:
            run.held.append((run.dense[name], x, gradient))
            return
        if run.lr is not None:
            run.dense[name].descend(x, gradient, run.rows, run.lr)
            return
        assert run.targets is not None
        target = run.targets[name]
        if len(target) < len(x):  # one row takes the sum over clients
            x, gradient = x.flatten(0, 1).unsqueeze(0), gradient.flatten(0, 1).unsqueeze(0)
        add_product(target, gradient.mT, x, keep=run.adding)
