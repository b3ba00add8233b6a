"""Stacked forms of convolution and pooling.

Images keep the clients beside the channels, and both innermost: a stack of convolutions is then one grouped
convolution, and pooling and normalisation fill their vector registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node, Value
from fedopt.stacking.kernels import rounded
from fedopt.stacking.operation import Gradients, Operation, Run
from fedopt.stacking.products import suits_onednn
from fedopt.stacking.reorder import contiguous, in_order

aten = torch.ops.aten
CHANNELS_LAST = (0, 2, 3, 1)
LANES = 16


def merge_channels(x: Tensor) -> Tensor:
    """`[clients, batch, channels, ...]` as `[batch, clients * channels, ...]`, channels last."""
    if x.ndim != 5:
        return x.transpose(0, 1).flatten(1, 2).contiguous()
    clients, batch, channels, height, width = x.shape
    dense, merged = contiguous(x.permute(1, 3, 4, 0, 2)), clients * channels
    return dense.as_strided(
        (batch, merged, height, width), (height * width * merged, 1, width * merged, merged)
    )


def split_channels(x: Tensor, clients: int) -> Tensor:
    batch, merged, *sides = x.shape
    return x.view(batch, clients, merged // clients, *sides).transpose(0, 1)


def pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]


def convolution_arguments(node: Node) -> tuple[list[Value], list[list[int]], int] | None:
    """The input, weight and any bias; stride, padding and dilation; groups. None for unusual calls."""
    x, weight, bias, stride, padding, dilation, groups = node.bind(
        "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1
    )
    if len(x.shape) != 4:
        return None
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(pair(dilation), weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    geometry = [pair(sizes) for sizes in (stride, 0 if padding == "valid" else padding, dilation)]
    return [x, weight, *([bias] if bias else [])], geometry, groups


def pooling_arguments(node: Node) -> tuple[Any, ...]:
    """The input, then the rest in the form that torch's kernel takes."""
    x, kernel, stride, padding, dilation, ceil = node.bind(
        "input", "kernel_size", stride=None, padding=0, dilation=1, ceil_mode=False
    )
    return x, pair(kernel), pair(stride or kernel), pair(padding), pair(dilation), ceil


class Convolution(Operation):
    fresh = True

    def __init__(self, node: Node, tensors: list[Value], geometry: list[list[int]], groups: int) -> None:
        super().__init__(tensors, node.outputs)
        self._geometry, self._groups = (*geometry, False, [0, 0]), groups
        self._narrow = self.needs[0] and _too_narrow(tensors[0], tensors[1], geometry, groups)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        clients = inputs[0].shape[0]
        x = merge_channels(inputs[0])
        weight = inputs[1].permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
        bias = inputs[2].flatten() if len(inputs) == 3 else None
        x, weight, bias = rounded(x), rounded(weight), None if bias is None else rounded(bias)
        y = aten.convolution.default(x, weight, bias, *self._geometry, self._groups * clients)
        return (x, weight), split_channels(y.to(inputs[0].dtype), clients)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (x, weight), clients = saved, gradients[0].shape[0]
        gradient = rounded(merge_channels(gradients[0]))
        swapped = self._narrow and x.dtype == gradients[0].dtype and suits_onednn(x)
        mask = [self.needs[0] and not swapped, *self.needs[1:], False][:3]
        back, *others = self._gradients(gradient, x, weight, clients, mask)
        if swapped:
            back = self._by_batch(gradient, x, weight, clients)
        elif self.needs[0]:
            back = split_channels(back.to(gradients[0].dtype), clients)
        dtype, wanted = gradients[0].dtype, zip(others, self.needs[1:], strict=False)
        return [
            back if self.needs[0] else None,
            *(own.to(dtype).unflatten(0, (clients, -1)) if needed else None for own, needed in wanted),
        ]

    def _gradients(self, gradient: Tensor, x: Tensor, weight: Tensor, clients: int, mask: list[bool]) -> Any:
        return aten.convolution_backward.default(
            gradient, x, weight, [weight.shape[0]], *self._geometry, self._groups * clients, mask
        )

    def _by_batch(self, gradient: Tensor, x: Tensor, weight: Tensor, clients: int) -> Tensor:
        """The input's gradient, with the examples in a vector's lanes where the channels are too few.

        Convolution commutes, so the kernels can play the images and the images the kernels.
        """
        (batch, _, *sides), channels = x.shape, weight.shape[1]
        images, kernels = (in_order(each.transpose(0, 1), CHANNELS_LAST) for each in (weight, gradient))
        like = x.new_empty(channels, *sides, clients * batch).permute(0, 3, 1, 2)
        back: Tensor = self._gradients(images, like, kernels, clients, [True, False, False])[0]
        return back.unflatten(1, (clients, batch)).movedim(0, 2)


def _too_narrow(x: Value, weight: Value, geometry: list[list[int]], groups: int) -> bool:
    """Whether `_by_batch` is quicker. The costs are measured ones, in multiplications for each output."""
    (batch, channels, *sides), kernel = x.shape, weight.shape[2:].numel()
    if geometry[0] != [1, 1] or geometry[2] != [1, 1] or groups > 1 or max(sides) > LANES:
        return False
    padded_batch, padded_channels = (-(-size // LANES) * LANES for size in (batch, channels))
    return 1.15 * channels * padded_batch * kernel + 100 * batch < padded_channels * batch * kernel


class MaxPool(Operation):
    fresh = True

    def __init__(self, node: Node) -> None:
        x, *self._geometry = pooling_arguments(node)
        super().__init__([x], node.outputs)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x = merge_channels(inputs[0])
        y, winners = aten.max_pool2d_with_indices.default(x, *self._geometry)
        return (x, winners), split_channels(y, inputs[0].shape[0])

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (x, winners), (gradient,) = saved, gradients
        back = aten.max_pool2d_with_indices_backward.default(
            merge_channels(gradient), x, *self._geometry, winners
        )
        return [split_channels(back, gradient.shape[0])]


class AveragePool(Operation):
    fresh = True

    def __init__(self, node: Node) -> None:
        defaults = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
        x, kernel, stride, padding, *rest = node.bind(
            "input", "kernel_size", stride=None, padding=0, **defaults
        )
        super().__init__([x], node.outputs)
        self._geometry = (pair(kernel), pair(stride or kernel), pair(padding), *rest)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x = merge_channels(inputs[0])
        return x, split_channels(aten.avg_pool2d.default(x, *self._geometry), inputs[0].shape[0])

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        back = aten.avg_pool2d_backward.default(merge_channels(gradients[0]), saved, *self._geometry)
        return [split_channels(back, gradients[0].shape[0])]
