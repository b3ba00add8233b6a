"""Stacked forms of activations, spared a trip through vmap and autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, Run
from fedopt.backends.stacked.products import suits_onednn
from fedopt.backends.stacked.reorder import laid_like, memory_order

aten = torch.ops.aten
WORTH_CONVERTING = 50_000  # numbers, for oneDNN's tanh: torch's own is several times slower on AMD


class _Kind(NamedTuple):
    backward: Callable[..., Tensor]  # from the gradient, the input or output, and the settings
    settings: dict[str, Any]  # with their defaults
    from_output: bool = False


KINDS = {
    "tanh": _Kind(aten.tanh_backward.default, {}, from_output=True),
    "sigmoid": _Kind(aten.sigmoid_backward.default, {}, from_output=True),
    "silu": _Kind(aten.silu_backward.default, {}),
    "hardswish": _Kind(aten.hardswish_backward.default, {}),
    "gelu": _Kind(
        lambda g, x, form: aten.gelu_backward.default(g, x, approximate=form), {"approximate": "none"}
    ),
    "elu": _Kind(lambda g, x, alpha: aten.elu_backward.default(g, alpha, 1, 1, False, x), {"alpha": 1.0}),
    "hardtanh": _Kind(aten.hardtanh_backward.default, {"min_val": -1.0, "max_val": 1.0}),
    "relu6": _Kind(lambda g, x: aten.hardtanh_backward.default(g, x, 0, 6), {}),
    "leaky_relu": _Kind(
        lambda g, x, slope: aten.leaky_relu_backward.default(g, x, slope, False), {"negative_slope": 0.01}
    ),
}


class ReLU(Operation):
    light = True

    def __init__(self, node: Node, in_place: bool) -> None:
        super().__init__(node.inputs, node.outputs)
        self._relu = torch.relu_ if in_place else torch.relu

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._relu(inputs[0])
        return y, y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        gradient = laid_like(saved, gradients[0])
        if gradient is gradients[0] and not run.owns_gradient:
            return [aten.threshold_backward.default(gradient, saved, 0)]
        return [aten.threshold_backward.grad_input(gradient, saved, 0, grad_input=gradient)]


class Activation(Operation):
    light = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._kind = KINDS[node.name]
        self._function = _tanh if node.name == "tanh" else node.function
        values = node.bind("input", **self._kind.settings)[1:]
        self._settings = dict(zip(self._kind.settings, values, strict=True))

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._function(inputs[0], **self._settings)
        return y if self._kind.from_output else inputs[0], y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [self._kind.backward(laid_like(saved, gradients[0]), saved, *self._settings.values())]


def _tanh(x: Tensor) -> Tensor:
    if x.numel() < WORTH_CONVERTING or not suits_onednn(x):
        return x.tanh()
    if not (dense := x.permute(memory_order(x))).is_contiguous():
        return x.tanh()
    return dense.view(-1).to_mkldnn().tanh_().to_dense().as_strided(x.shape, x.stride())
