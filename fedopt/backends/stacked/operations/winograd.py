"""Convolutions with about half the multiplications, by Winograd's method along the image's rows.

A tile of m outputs of a kernel k wide needs only m + k - 1 products: input and kernel are transformed to
their values at that many points, multiplied there, and transformed back (Lavin and Gray 2016). The transforms
are products with constant matrices. Between them runs an ordinary convolution along the columns, with a group
for each point.
"""

from typing import Any

import torch
from torch import Tensor

from fedopt.backends.kernels.products import product
from fedopt.backends.stacked.graph import Node, Value
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext
from fedopt.backends.stacked.operations.images import merge_channels, split_channels

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity. More would cost precision.
WIDEST_IMAGE = 40  # the constant matrices span a whole row
WEIGHT_ORDER = (3, 0, 2, 1)  # the weight's axes in memory, outermost first


def best_tile(tensors: list[Value], geometry: list[list[int]], groups: int, result: Value) -> int | None:
    """The tile width that saves most time, if any does. The constants are measured, in multiplications."""
    (batch, _, _, wide), (outputs, inputs, tall, kernel) = tensors[0].shape, tensors[1].shape
    if geometry[0] != [1, 1] or geometry[2] != [1, 1] or groups > 1 or wide > WIDEST_IMAGE:
        return None
    rows, across, per_column = batch * result.shape[2], result.shape[3], inputs * outputs * tall
    costs: dict[int | None, float] = {None: 0.85 * rows * across * kernel * per_column}
    for tile in range(2, len(POINTS) + 3 - kernel):
        points = tile + kernel - 1
        transforms = rows * across * (inputs + outputs) * (35 + 1.7 * wide) + 35 * points * per_column
        costs[tile] = 1.33 * rows * -(-across // tile) * points * per_column + transforms
    return min(costs, key=costs.__getitem__)


def _vandermonde(points: int, count: int) -> Tensor:
    """The Vandermonde matrix, `[points, count]`, of the first `points - 1` of POINTS and infinity."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64).unsqueeze(1) ** torch.arange(count)
    return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])


class Winograd(Operation):
    new_output = True
    calls = 2

    def __init__(self, node: Node, tensors: list[Value], padding: list[int], tile: int) -> None:
        super().__init__(tensors, node.outputs)
        wide, kernel, across = tensors[0].shape[3], tensors[1].shape[3], node.outputs[0].shape[3]
        points, tiles = tile + kernel - 1, -(-across // tile)
        transform = torch.zeros(tiles, points, tiles * tile + kernel - 1, dtype=torch.float64)
        for place, own in enumerate(transform):
            own[:, place * tile : place * tile + points] = _vandermonde(points, points).inverse().T
        dtype = node.outputs[0].dtype
        self._input_transform = (
            transform.flatten(0, 1)[:, padding[1] : padding[1] + wide].to(dtype).contiguous()
        )
        self._output_transform = torch.block_diag(*[_vandermonde(points, tile).T] * tiles)[:across].to(dtype)
        self._weight_transform = _vandermonde(points, kernel).to(dtype)
        # Rows of tiles are laid end to end, because oneDNN is slow on images a few pixels wide.
        self._geometry = ([1, 1], [0, padding[0] * tiles], [1, tiles], False, [0, 0])
        self._points, self._tiles = points, tiles

    def forward(self, run: PassContext, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Any, ...]:
        clients, outputs, channels, tall, kernel = weight.shape
        tiled = self._tiled(self._input_transform, x)
        by_column = weight.permute(4, 0, 1, 3, 2).reshape(kernel, -1)
        kernels = (self._weight_transform @ by_column).view(-1, 1, tall, channels).permute(0, 3, 1, 2)
        y = torch.convolution(tiled, kernels, None, *self._geometry, self._points * clients)
        y = self._untiled(self._output_transform, y, clients)
        return (tiled, kernels), y.add_(bias[0].view(clients, 1, outputs, 1, 1)) if bias else y

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        tiled, kernels = saved
        clients, (_, channels, _, tall) = gradient.shape[0], kernels.shape
        back, by_kernel, _ = torch.ops.aten.convolution_backward.default(
            self._tiled(self._output_transform.T, gradient),
            tiled,
            kernels,
            None,
            *self._geometry,
            self._points * clients,
            [*self.needs[:2], False],
        )
        results = [self._untiled(self._input_transform.T, back, clients) if self.needs[0] else None, None]
        if self.needs[1]:
            by_column = self._weight_transform.T @ by_kernel.permute(0, 2, 3, 1).reshape(self._points, -1)
            results[1] = by_column.view(len(by_column), clients, -1, tall, channels).permute(1, 2, 4, 3, 0)
        if len(self.needs) == 3:
            results.append(
                merge_channels(gradient).sum((0, 2, 3)).view(clients, -1) if self.needs[2] else None
            )
        return results

    def _tiled(self, matrix: Tensor, images: Tensor) -> Tensor:
        """From a stack's images to `[batch, points * clients * channels, 1, rows * tiles]`, channels last."""
        rows = merge_channels(images).permute(0, 2, 3, 1).flatten(0, 1)
        tiled = _times_each(matrix, rows).view(images.shape[1], 1, images.shape[3] * self._tiles, -1)
        return tiled.permute(0, 3, 1, 2)

    def _untiled(self, matrix: Tensor, tiled: Tensor, clients: int) -> Tensor:
        batch, merged = tiled.shape[0], tiled.shape[1] // self._points
        rows = _times_each(matrix, tiled.permute(0, 2, 3, 1).reshape(-1, matrix.shape[1], merged))
        return split_channels(rows.unflatten(0, (batch, -1)).permute(0, 3, 1, 2), clients)


def _times_each(matrix: Tensor, rows: Tensor) -> Tensor:
    return product(matrix.contiguous().expand(rows.shape[0], -1, -1).contiguous(), rows)
