"""Stacked forms of reshaping, activations, sums, dropout and embeddings."""

from __future__ import annotations

from typing import Any

import torch

from fedopt.stacking.graph import Node, NotStackableError
from fedopt.stacking.operation import Gradients, Operation, Run

aten = torch.ops.aten


class Reshape(Operation):
    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs[:1], node.outputs)
        self._before, self._after = node.inputs[0].shape, node.outputs[0].shape

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0].reshape(len(inputs[0]), *self._after)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [gradients[0].reshape(len(gradients[0]), *self._before)]


class ReLU(Operation):
    def __init__(self, node: Node, in_place: bool) -> None:
        super().__init__(node.inputs, node.outputs)
        self._relu = torch.relu_ if in_place else torch.relu

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._relu(inputs[0])
        return y, y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (gradient,) = gradients
        if gradient.is_contiguous() and not saved.is_contiguous():
            # Into the images' layout, which the layer before wants. A copy does that faster than the kernel.
            gradient = torch.empty_like(saved).copy_(gradient)
        return [aten.threshold_backward.default(gradient, saved, 0)]


class Activation(Operation):
    """Smooth activations with their default settings, spared a trip through vmap and autograd."""

    # torch's backward kernel, and whether it reads the output rather than the input
    KERNELS = {
        "tanh": (aten.tanh_backward.default, True),
        "sigmoid": (aten.sigmoid_backward.default, True),
        "gelu": (aten.gelu_backward.default, False),
        "silu": (aten.silu_backward.default, False),
    }

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function = node.function
        self._backward, self._from_output = self.KERNELS[node.name]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._function(inputs[0])
        return y if self._from_output else inputs[0], y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [self._backward(gradients[0], saved)]


class Add(Operation):
    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0] + inputs[1]

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [gradients[0] if needed else None for needed in self.needs]


class AddNumber(Operation):
    """As in BatchNorm's count of batches."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._number = node.args[1]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0] + self._number

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return gradients


class Dropout(Operation):
    def __init__(self, node: Node) -> None:
        x, chance = node.bind("input", p=0.5)
        super().__init__([x], node.outputs)
        self._kept = 1 - chance
        self._shape, self._strides = x.shape, node.outputs[0].strides
        if node.name != "dropout":  # whole channels
            unbatched = node.name != "dropout2d" and len(x.shape) == int(node.name[-2]) + 1
            axes = 1 if unbatched else 2
            self._shape = torch.Size([*x.shape[:axes], *[1] * (len(x.shape) - axes)])
            self._strides = torch.empty(self._shape, device="meta").stride()

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        (x,) = inputs
        masks = x.new_empty_strided((len(x), *self._shape), (self._shape.numel(), *self._strides))
        if not self._kept:
            return masks.zero_(), x * masks
        assert run.masks is not None
        run.masks.fill(masks, self._kept)
        return masks, x * masks

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [gradients[0] * saved]


class Embedding(Operation):
    def __init__(self, node: Node) -> None:
        defaults = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}
        tokens, table, padding, max_norm, _, by_frequency = node.bind("input", "weight", **defaults)
        if max_norm or by_frequency:
            raise NotStackableError("an embedding has max_norm or scale_grad_by_freq")
        super().__init__([tokens, table], node.outputs)
        self._padding = None if padding is None else padding % table.shape[0]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        tokens, tables = inputs
        vectors = [torch.embedding(table, own) for table, own in zip(tables, tokens, strict=True)]
        return (tokens, tables.shape), torch.stack(vectors)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (tokens, shape), (gradient,) = saved, gradients
        total = gradient.new_zeros(shape)
        for table, own, vectors in zip(total, tokens, gradient, strict=True):
            table.index_add_(0, own.flatten(), vectors.reshape(-1, shape[2]))
        if self._padding is not None:
            total[:, self._padding] = 0
        return [None, total]
