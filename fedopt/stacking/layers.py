"""Stacked forms of activations, sums, means, dropout and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node, NotStackableError
from fedopt.stacking.operation import Gradients, Operation, Run
from fedopt.stacking.products import suits_onednn

aten = torch.ops.aten
WORTH_CONVERTING = (
    50_000  # numbers, for oneDNN's tanh: torch's own is several times slower on AMD's processors
)


class ReLU(Operation):
    light = True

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
        elif not run.owns_gradient:
            return [aten.threshold_backward.default(gradient, saved, 0)]
        return [aten.threshold_backward.grad_input(gradient, saved, 0, grad_input=gradient)]


def _tanh(x: Tensor) -> Tensor:
    if x.numel() < WORTH_CONVERTING or not (suits_onednn(x) and x.is_contiguous()):
        return x.tanh()
    return x.view(-1).to_mkldnn().tanh_().to_dense().view(x.shape)


class Activation(Operation):
    """Smooth activations with their default settings, spared a trip through vmap and autograd."""

    light = True
    # torch's backward kernel, and whether it reads the output rather than the input
    KERNELS = {
        "tanh": (aten.tanh_backward.default, True),
        "sigmoid": (aten.sigmoid_backward.default, True),
        "gelu": (aten.gelu_backward.default, False),
        "silu": (aten.silu_backward.default, False),
    }

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function = _tanh if node.name == "tanh" else node.function
        self._backward, self._from_output = self.KERNELS[node.name]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._function(inputs[0])
        return y if self._from_output else inputs[0], y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [self._backward(gradients[0], saved)]


class Add(Operation):
    fresh = light = hands_on = True

    def __init__(self, node: Node, in_place: bool) -> None:
        super().__init__(node.inputs, node.outputs)
        self._add = Tensor.add_ if in_place and node.inputs[0].shape == node.outputs[0].shape else torch.add
        result = node.outputs[0].shape
        self._shapes = [value.shape for value in node.inputs]
        # Broadcasting adds its axes after the clients'.
        self._aligned = [None if s == result else (*[1] * (len(result) - len(s)), *s) for s in self._shapes]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        a, b = (x.view(-1, *shape) if shape else x for x, shape in zip(inputs, self._aligned, strict=True))
        return None, self._add(a, b)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (gradient,) = gradients
        results: list[Tensor | None] = []
        for needed, shape, aligned in zip(self.needs, self._shapes, self._aligned, strict=True):
            if needed and aligned:
                results.append(gradient.sum_to_size(len(gradient), *aligned).reshape(-1, *shape))
            else:
                results.append(gradient if needed else None)
        return results


class WithNumber(Operation):
    """A sum, product or quotient, as in BatchNorm's count of batches and attention's scale."""

    light = hands_on = True
    NAMES = ("add", "mul", "div")

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function, self._number, self._scales = node.function, node.args[1], node.name != "add"

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, self._function(inputs[0], self._number)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [self._function(gradients[0], self._number)] if self._scales else gradients


class Mean(Operation):
    light = hands_on = True

    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        super().__init__(node.inputs, node.outputs)
        self._before, self._after = node.inputs[0].shape, node.outputs[0].shape
        self._axes = [axis % len(self._before) + 1 for axis in axes]
        self._kept = [1 if axis in self._axes else size for axis, size in enumerate(self._before, 1)]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0].mean(self._axes).view(-1, *self._after)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        gradient = gradients[0].reshape(-1, *self._kept) * (self._after.numel() / self._before.numel())
        return [gradient.expand(-1, *self._before)]


class Dropout(Operation):
    def __init__(self, node: Node) -> None:
        x, chance = node.bind("input", p=0.5)
        super().__init__([x], node.outputs)
        self._kept = 1 - chance
        self._shape, self._part = node.kwargs.get("part", (x.shape, ()))  # see `narrowing`
        self._strides = node.outputs[0].strides
        if node.name != "dropout":  # whole channels
            unbatched = node.name != "dropout2d" and len(x.shape) == int(node.name[-2]) + 1
            axes = 1 if unbatched else 2
            self._shape = torch.Size([*x.shape[:axes], *[1] * (len(x.shape) - axes)])
            self._strides = torch.empty(self._shape, device="meta").stride()

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        (x,) = inputs
        masks = x.new_empty_strided((len(x), *self._shape), (self._shape.numel(), *self._strides))
        if self._kept:
            assert run.masks is not None
            run.masks.fill(masks, self._kept)
        else:
            masks.zero_()
        masks = masks[:, *self._part] if self._part else masks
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
