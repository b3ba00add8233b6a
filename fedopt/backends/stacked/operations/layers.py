"""Stacked forms of arithmetic, sums, dropout and embeddings."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.backends.stacked.graph import Node, NotStackableError, Value
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext


class Arithmetic(Operation):
    """A sum, difference or product of two tensors."""

    NAMES = ("add", "sub", "mul")
    new_output = joins_vmap = True

    def __init__(self, node: Node, in_place: bool) -> None:
        super().__init__(node.inputs, node.outputs)
        self._name, self.returns_views, result = node.name, node.name != "mul", node.outputs[0].shape
        self._shapes = [value.shape for value in node.inputs]
        in_place = in_place and self._shapes[0] == result and node.name != "mul"
        self._function = getattr(Tensor, f"{node.name}_" if in_place else node.name)
        # An input that is broadcast gets its missing axes after the client axis.
        self._aligned = [None if s == result else (*[1] * (len(result) - len(s)), *s) for s in self._shapes]

    def forward(self, run: PassContext, *inputs: Tensor) -> tuple[Any, ...]:
        a, b = (x.view(-1, *shape) if shape else x for x, shape in zip(inputs, self._aligned, strict=True))
        return (a, b) if self._name == "mul" else None, self._function(a, b)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        return [self._gradient(side, saved, gradient) if self.needs[side] else None for side in (0, 1)]

    def _gradient(self, side: int, factors: Any, gradient: Tensor) -> Tensor:
        if self._name == "mul":
            gradient = gradient * factors[1 - side]
        if aligned := self._aligned[side]:
            gradient = gradient.sum_to_size(len(gradient), *aligned).reshape(-1, *self._shapes[side])
        return -gradient if self._name == "sub" and side else gradient


class WithNumber(Operation):
    """A tensor plus, times or over a Python number, as in BatchNorm's batch count and attention's scale."""

    joins_vmap = returns_views = True
    NAMES = ("add", "mul", "div")

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function, self._number, self._scales = node.function, node.args[1], node.name != "add"

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        return None, self._function(x, self._number)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        return [self._function(gradient, self._number) if self._scales else gradient]


class Reduction(Operation):
    """A sum or a mean over some axes."""

    NAMES = ("sum", "mean")
    joins_vmap = returns_views = True

    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        super().__init__(node.inputs, node.outputs)
        self._before, self._after = node.inputs[0].shape, node.outputs[0].shape
        self._function = getattr(Tensor, node.name)
        self._share = self._after.numel() / self._before.numel() if node.name == "mean" else 1
        self._axes = [axis % len(self._before) + 1 for axis in axes]
        self._keepdim_shape = [1 if axis in self._axes else size for axis, size in enumerate(self._before, 1)]

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        return None, self._function(x, self._axes).view(-1, *self._after)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        gradient = gradient.reshape(-1, *self._keepdim_shape) * self._share
        return [gradient.expand(-1, *self._before)]


class Dropout(Operation):
    def __init__(self, node: Node) -> None:
        x, p = node.bind("input", p=0.5)
        super().__init__([x], node.outputs)
        self._keep = 1 - p
        # `narrowing` may have cut the input to one position. The mask is still drawn whole.
        self._shape, self._part = node.kwargs.get("part", (x.shape, ()))
        self._strides = node.outputs[0].strides
        if node.name != "dropout":  # dropout1d, 2d and 3d drop whole channels
            unbatched = node.name != "dropout2d" and len(x.shape) == int(node.name[-2]) + 1
            axes = 1 if unbatched else 2
            self._shape = torch.Size([*x.shape[:axes], *[1] * (len(x.shape) - axes)])
            self._strides = torch.empty(self._shape, device="meta").stride()

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        masks = x.new_empty_strided((len(x), *self._shape), (self._shape.numel(), *self._strides))
        if self._keep:
            assert run.masks is not None
            run.masks.fill(masks, self._keep)
        else:
            masks.zero_()
        masks = masks[:, *self._part] if self._part else masks
        return masks, x * masks

    def backward(self, run: PassContext, masks: Tensor, gradient: Tensor) -> Gradients:
        return [gradient * masks]


class Embedding(Operation):
    """Under plain SGD, a table that no other call reads is updated here, in just the rows looked up."""

    def __init__(self, node: Node, exclusive: Collection[Value]) -> None:
        defaults = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}
        tokens, table, padding, max_norm, _, by_frequency = node.bind("input", "weight", **defaults)
        if max_norm or by_frequency:
            raise NotStackableError("an embedding has max_norm or scale_grad_by_freq")
        super().__init__([tokens, table], node.outputs)
        self._padding = None if padding is None else padding % table.shape[0]
        self._exclusive = table in exclusive

    def forward(self, run: PassContext, tokens: Tensor, tables: Tensor) -> tuple[Any, ...]:
        vectors = [torch.embedding(table, own) for table, own in zip(tables, tokens, strict=True)]
        return (tokens, tables), torch.stack(vectors)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        tokens, tables = saved
        if self._padding is not None:
            gradient = gradient.masked_fill((tokens == self._padding).unsqueeze(-1), 0)
        alpha = run.alpha if self._exclusive else None
        total = tables.new_zeros(tables.shape) if alpha is None else tables
        for table, own, vectors in zip(total, tokens, gradient, strict=True):
            table.index_add_(
                0, own.flatten(), vectors.reshape(-1, table.shape[1]), alpha=1 if alpha is None else alpha
            )
        if alpha is None:
            return [None, total]
        run.stepped.add(self.inputs[1])
        return [None, None]
