"""Stacked operations for rows that share their weights, and that each want their own gradient of them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.backends.clipping.gradients import Factored, LookedUp, stays_factored
from fedopt.backends.kernels.products import product
from fedopt.backends.stacked.graph import Node, Value
from fedopt.backends.stacked.operations import layers, norms
from fedopt.backends.stacked.operations.base import Operation, PassContext
from fedopt.backends.stacked.operations.images import merge_channels
from fedopt.backends.stacked.reorder import contiguous

aten = torch.ops.aten


class SharedLayer(Operation):
    """What a linear layer and a convolution have in common: a product with inputs at some positions."""

    new_output = True

    def __init__(self, node: Node, tensors: list[Value], exclusive: bool, positions: int) -> None:
        """`exclusive`: whether no other call reads the weight, so that its gradient is this call's alone."""
        super().__init__(tensors, node.outputs)
        self._input_shape, self._output_shape = tensors[0].shape, node.outputs[0].shape
        outputs, inputs, *kernel = tensors[1].shape
        self._stored_shape, self._axes = (outputs, *kernel, inputs), (0, *range(2, 2 + len(kernel)), 1)
        self.factored = exclusive and stays_factored(positions, tensors[1].shape[1:].numel(), outputs)
        self.extra_numbers = positions * tensors[1].shape[1:].numel() if kernel else 0  # that a row holds

    def _affine(self, inputs: Tensor, weight: Tensor, bias: tuple[Tensor, ...]) -> Tensor:
        y = product(inputs.flatten(0, 1), weight.permute(self._axes).flatten(1).T)
        return y.add_(bias[0][0]) if bias else y

    def _of_parameters(self, inputs: Tensor, slopes: Tensor) -> list[Any]:
        results: list[Any] = [None] * (len(self.needs) - 1)
        if self.needs[1] and self.factored:
            results[0] = Factored(inputs, slopes, self._axes)
        elif self.needs[1]:
            results[0] = product(slopes.mT, inputs).view(-1, *self._stored_shape).movedim(-1, 2)
        if len(results) == 2 and self.needs[2]:
            results[1] = slopes.sum(1)
        return results


class Linear(SharedLayer):
    def __init__(self, node: Node, tensors: list[Value], exclusive: bool) -> None:
        super().__init__(node, tensors, exclusive, tensors[0].shape[:-1].numel())

    def forward(self, run: PassContext, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Any, ...]:
        x = x.reshape(len(x), -1, x.shape[-1]).contiguous()
        return (x, weight[0]), self._affine(x, weight[0], bias).view(-1, *self._output_shape)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> list[Any]:
        x, weight = saved
        slopes = gradient.reshape(len(x), -1, gradient.shape[-1]).contiguous()
        back = product(slopes.flatten(0, 1), weight).view(-1, *self._input_shape) if self.needs[0] else None
        return [back, *self._of_parameters(x, slopes)]


class Convolution(SharedLayer):
    """In two dimensions and one group, as a product with the image's patches, which each gradient needs."""

    def __init__(self, node: Node, tensors: list[Value], geometry: list[list[int]], exclusive: bool) -> None:
        output = node.outputs[0].shape
        super().__init__(node, tensors, exclusive, output.numel() // output[1])
        self._geometry = geometry

    def forward(self, run: PassContext, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Any, ...]:
        images, (batch, channels, *sides) = _as_one_batch(x), self._output_shape
        patches = self._patches(images).view(len(x), -1, weight[0, 0].numel())
        y = self._affine(patches, weight[0], bias).view(-1, batch, *sides, channels)
        return (images, patches, weight[0]), y.movedim(-1, 2)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> list[Any]:
        (images, patches, weight), slopes, back = saved, _as_one_batch(gradient), None
        if self.needs[0]:
            back = aten.convolution_backward.default(
                slopes, images, weight, None, *self._geometry, False, [0, 0], 1, [True, False, False]
            )[0].unflatten(0, (len(patches), -1))
        by_position = slopes.movedim(1, -1).reshape(*patches.shape[:2], -1)
        return [back, *self._of_parameters(patches, by_position)]

    def _patches(self, images: Tensor) -> Tensor:
        (down, across), (top, left), (gap_down, gap_across) = self._geometry
        x = images.movedim(1, -1)
        x = F.pad(x, (0, 0, left, left, top, top)) if top or left else x
        (count, height, width, channels), kernel = x.shape, self._stored_shape[1:]
        row = width * channels
        strides = (height * row, down * row, across * channels, gap_down * row, gap_across * channels, 1)
        return contiguous(x.as_strided((count, *self._output_shape[2:], *kernel), strides))


class Embedding(layers.Embedding):
    def __init__(self, node: Node, exclusive: Collection[Value]) -> None:
        super().__init__(node, exclusive)
        self.factored = self._exclusive

    def forward(self, run: PassContext, tokens: Tensor, tables: Tensor) -> tuple[Any, ...]:
        return (tokens, tables), torch.embedding(tables[0], tokens)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Any:
        if not self.factored:
            return super().backward(run, saved, gradient)
        tokens = saved[0].reshape(len(gradient), -1)
        slopes = gradient.reshape(*tokens.shape, -1)
        if self._padding is not None:
            slopes = slopes.masked_fill((tokens == self._padding).unsqueeze(2), 0)
        return [None, LookedUp(tokens, slopes)]


class ImageByImage(Operation):
    """An operation without parameters that treats each image by itself takes all rows as one batch."""

    def __init__(self, node: Node, operation: Operation) -> None:
        super().__init__(node.inputs[:1], node.outputs)
        self._operation, self.new_output = operation, operation.new_output
        self.uses_autograd, self.returns_views = operation.uses_autograd, operation.returns_views

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        saved, y = self._operation.forward(run, x.flatten(0, 1).unsqueeze(0))
        return saved, y[0].unflatten(0, x.shape[:2])

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> list[Any]:
        (back,) = self._operation.backward(run, saved, gradient.flatten(0, 1).unsqueeze(0))
        return [None if back is None else back[0].unflatten(0, gradient.shape[:2])]


class GroupNorm(Operation):
    """With a weight and a bias."""

    new_output = True

    def __init__(self, node: Node) -> None:
        x, groups, weight, bias, eps = node.bind("input", "num_groups", weight=None, bias=None, eps=1e-5)
        super().__init__([x, weight, bias], node.outputs)
        plain = replace(node, args=(x, groups), kwargs={"eps": eps})
        self._normalize = ImageByImage(plain, norms.GroupNorm(plain))
        self._by_channel, self._summed = (-1, *[1] * (len(x.shape) - 2)), (1, *range(3, len(x.shape) + 1))

    def forward(self, run: PassContext, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Any, ...]:
        saved, normal = self._normalize.forward(run, x)
        weight = weight[0].view(self._by_channel)
        return (saved, normal, weight), (normal * weight).add_(bias[0].view(self._by_channel))

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> list[Any]:
        saved, normal, weight = saved
        return [
            self._normalize.backward(run, saved, gradient * weight)[0] if self.needs[0] else None,
            normal.mul_(gradient).sum(self._summed) if self.needs[1] else None,
            gradient.sum(self._summed) if self.needs[2] else None,
        ]


def _as_one_batch(x: Tensor) -> Tensor:
    """Images of `[rows, batch, ...]` as `[rows * batch, ...]`, channels last."""
    return merge_channels(x.flatten(0, 1).unsqueeze(0))
