"""Stacked forms of convolution and pooling.

Images keep the clients beside the channels, and both innermost: a stack of convolutions is then one grouped
convolution, and pooling and normalisation fill their vector registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node, Value
from fedopt.stacking.kernels import rounded
from fedopt.stacking.operation import Gradients, Operation, Run
from fedopt.stacking.products import suits_onednn
from fedopt.stacking.reorder import contiguous, in_order
from fedopt.stacking.replay import as_one_call

aten = torch.ops.aten
LANES = 16
CONVOLUTIONS = {"conv2d": 2, "conv3d": 3, "conv_transpose2d": 2, "conv_transpose3d": 3}  # and their axes


def channels_last(ndim: int) -> tuple[int, ...]:
    return 0, *range(2, ndim), 1


def merge_channels(x: Tensor) -> Tensor:
    """`[clients, batch, channels, ...]` as `[batch, clients * channels, ...]`, channels last."""
    if x.ndim < 5:
        return x.transpose(0, 1).flatten(1, 2).contiguous()
    clients, batch, channels, *sides = x.shape
    dense, merged = contiguous(x.permute(1, *range(3, x.ndim), 0, 2)), clients * channels
    # Spelled out, because torch reads the layout from the strides, also those of axes of one.
    outermost, *strides = (merged * math.prod(sides[axis:]) for axis in range(len(sides) + 1))
    return dense.as_strided((batch, merged, *sides), (outermost, 1, *strides))


def split_channels(x: Tensor, clients: int) -> Tensor:
    batch, merged, *sides = x.shape
    return x.view(batch, clients, merged // clients, *sides).transpose(0, 1)


def per_axis(size: int | Sequence[int], axes: int = 2) -> list[int]:
    sizes = [size] if isinstance(size, int) else list(size)
    return sizes * axes if len(sizes) == 1 else sizes


def convolution_arguments(node: Node) -> tuple[list[Value], list[list[int]], int] | None:
    """The input, weight and any bias; stride, padding and dilation; groups. None for unusual calls."""
    names, axes = ("input", "weight"), CONVOLUTIONS.get(node.name, 2)
    if "transpose" in node.name:
        x, weight, bias, stride, padding, _, groups, dilation = node.bind(
            *names, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
        )
    else:
        x, weight, bias, stride, padding, dilation, groups = node.bind(
            *names, bias=None, stride=1, padding=0, dilation=1, groups=1
        )
    if len(x.shape) != axes + 2:
        return None
    if padding == "same":
        steps = per_axis(dilation, axes)
        spans = [step * (size - 1) for step, size in zip(steps, weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    geometry = [per_axis(sizes, axes) for sizes in (stride, 0 if padding == "valid" else padding, dilation)]
    return [x, weight, *([bias] if bias else [])], geometry, groups


def pooling_arguments(node: Node) -> tuple[Any, ...]:
    """The input, then the rest in the form that torch's kernel takes."""
    x, kernel, stride, padding, dilation, ceil = node.bind(
        "input", "kernel_size", stride=None, padding=0, dilation=1, ceil_mode=False
    )
    return x, per_axis(kernel), per_axis(stride or kernel), per_axis(padding), per_axis(dilation), ceil


class Convolution(Operation):
    fresh = True

    def __init__(self, node: Node, tensors: list[Value], geometry: list[list[int]], groups: int) -> None:
        super().__init__(tensors, node.outputs)
        transposed = "transpose" in node.name
        extra = (
            node.bind("input", "weight", bias=None, stride=1, padding=0, output_padding=0)[5]
            if transposed
            else 0
        )
        self._geometry = (*geometry, transposed, per_axis(extra, len(geometry[0])))
        self._groups, self._outputs = groups, node.outputs[0].shape[1]
        self._narrow = (
            node.name == "conv2d" and self.needs[0] and _too_narrow(tensors[0], tensors[1], geometry, groups)
        )

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        clients = inputs[0].shape[0]
        x = merge_channels(inputs[0])
        weight = inputs[1].movedim(2, -1).contiguous().flatten(0, 1).movedim(-1, 1)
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
            gradient, x, weight, [self._outputs * clients], *self._geometry, self._groups * clients, mask
        )

    def _by_batch(self, gradient: Tensor, x: Tensor, weight: Tensor, clients: int) -> Tensor:
        """The input's gradient, with the examples in a vector's lanes where the channels are too few.

        Convolution commutes, so the kernels can play the images and the images the kernels.
        """
        (batch, _, *sides), channels = x.shape, weight.shape[1]
        images, kernels = (in_order(each.transpose(0, 1), channels_last(4)) for each in (weight, gradient))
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


class Channelwise(Operation):
    """Any call that treats each channel by itself takes the clients' channels together, under autograd."""

    NAMES = frozenset(
        ["interpolate", "max_pool3d"]
        + [f"{kind}_pool{axes}d" for kind in ("avg", "adaptive_avg", "adaptive_max") for axes in (2, 3)]
    )
    uses_autograd = hands_on = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function = lambda x: node.function(x, *node.args[1:], **node.kwargs)

    @classmethod
    def suits(cls, node: Node) -> bool:
        (x, *others), (_, *more) = node.inputs, node.outputs
        batched = len(x.shape) >= (5 if node.name.endswith("3d") else 4)
        return node.name in cls.NAMES and batched and node.args[:1] == (x,) and not (others or more)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x, y = _with_graph(
            self._function, merge_channels(inputs[0]), self.differentiable and run.with_gradients
        )
        return (x, y), split_channels(y.detach(), inputs[0].shape[0])

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (x, y), (gradient,) = saved, gradients
        (back,) = as_one_call(torch.autograd.grad)(y, x, merge_channels(gradient))
        return [split_channels(back, gradient.shape[0])]


@as_one_call
def _with_graph(function: Callable[[Tensor], Tensor], x: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_(wanted)
    with torch.enable_grad():
        return x, function(x)
