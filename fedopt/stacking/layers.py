"""Stacked forms of the common layers other than linear ones.

Images keep the clients beside the channels, and both innermost: a stack of convolutions is then one grouped
convolution, and pooling and normalisation fill their vector registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node, NotStackableError, Value
from fedopt.stacking.operation import Operation, Run

aten = torch.ops.aten
Gradients = Sequence[Tensor | None]


def merge_channels(x: Tensor) -> Tensor:
    """`[clients, batch, channels, ...]` as `[batch, clients * channels, ...]`, channels last."""
    if x.ndim != 5:
        return x.transpose(0, 1).flatten(1, 2).contiguous()
    clients, batch, channels, height, width = x.shape
    dense, merged = x.permute(1, 3, 4, 0, 2).contiguous(), clients * channels
    return dense.as_strided(
        (batch, merged, height, width), (height * width * merged, 1, width * merged, merged)
    )


def split_channels(x: Tensor, clients: int) -> Tensor:
    return x.unflatten(1, (clients, -1)).transpose(0, 1)


def pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]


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


class Convolution(Operation):
    def __init__(self, node: Node, tensors: list[Value], geometry: list[list[int]], groups: int) -> None:
        """`tensors` are the input, the weight and any bias; `geometry` is stride, padding and dilation."""
        super().__init__(tensors, node.outputs)
        stride, padding, _ = geometry
        # oneDNN's backward pass is slow for a strided 1 x 1 kernel, so that gets just the pixels it reads.
        self._pixels: tuple[Any, ...] | None = None
        if tensors[1].shape[2:] == (1, 1) and stride != [1, 1] and padding == [0, 0]:
            self._pixels = (..., *(slice(None, None, step) for step in stride))
            geometry = [[1, 1], *geometry[1:]]
        self._geometry, self._groups = (*geometry, False, [0, 0]), groups

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        clients = len(inputs[0])
        x = merge_channels(inputs[0][self._pixels] if self._pixels else inputs[0])
        weight = inputs[1].permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
        bias = inputs[2].flatten() if len(inputs) == 3 else None
        y = aten.convolution.default(x, weight, bias, *self._geometry, self._groups * clients)
        return (x, weight, inputs[0].shape[3:]), split_channels(y, clients)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (x, weight, sides), clients = saved, len(gradients[0])
        back, *others = aten.convolution_backward.default(
            merge_channels(gradients[0]),
            x,
            weight,
            [len(weight)],
            *self._geometry,
            self._groups * clients,
            [*self.needs, False][:3],
        )
        if self._pixels and self.needs[0]:
            read, back = back, back.new_zeros(len(x), *sides, x.shape[1]).permute(0, 3, 1, 2)
            back[self._pixels] = read
        wanted = zip(others, self.needs[1:], strict=False)
        return [
            split_channels(back, clients) if self.needs[0] else None,
            *(gradient.unflatten(0, (clients, -1)) if needed else None for gradient, needed in wanted),
        ]


class MaxPool(Operation):
    def __init__(self, node: Node) -> None:
        x, kernel, stride, padding, dilation, ceil = node.bind(
            "input", "kernel_size", stride=None, padding=0, dilation=1, ceil_mode=False
        )
        super().__init__([x], node.outputs)
        self._geometry = (pair(kernel), pair(stride or kernel), pair(padding), pair(dilation), ceil)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x = merge_channels(inputs[0])
        y, winners = aten.max_pool2d_with_indices.default(x, *self._geometry)
        return (x, winners), split_channels(y, len(inputs[0]))

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (x, winners), (gradient,) = saved, gradients
        back = aten.max_pool2d_with_indices_backward.default(
            merge_channels(gradient), x, *self._geometry, winners
        )
        return [split_channels(back, len(gradient))]


class BatchNorm(Operation):
    """Each client's channels are channels of their own, so their statistics do not mix."""

    def __init__(self, node: Node) -> None:
        *tensors, self._training, self._momentum, self._eps = node.bind(
            "input",
            "running_mean",
            "running_var",
            weight=None,
            bias=None,
            training=False,
            momentum=0.1,
            eps=1e-5,
        )
        self._places = [place for place, value in enumerate(tensors) if value]
        super().__init__([tensors[place] for place in self._places], node.outputs)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        given = dict(zip(self._places, inputs, strict=True))
        x = merge_channels(inputs[0])
        mean, variance, weight, bias = (given[n].flatten() if n in given else None for n in range(1, 5))
        y, *batch_statistics = torch.native_batch_norm(
            x, weight, bias, mean, variance, self._training, self._momentum, self._eps
        )
        if self._training and mean is not None and variance is not None:
            given[1].copy_(mean.view(given[1].shape))
            given[2].copy_(variance.view(given[2].shape))
        return (x, weight, mean, variance, *batch_statistics), split_channels(y, len(inputs[0]))

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        clients, needs = len(gradients[0]), dict(zip(self._places, self.needs, strict=True))
        wanted = [needs.get(place, False) for place in (0, 3, 4)]
        back, weight, bias = aten.native_batch_norm_backward.default(
            merge_channels(gradients[0]), *saved, self._training, self._eps, wanted
        )
        results = {3: weight, 4: bias}
        return [
            split_channels(back, clients) if wanted[0] else None,
            *(results[place].view(clients, -1) if needs[place] else None for place in self._places[1:]),
        ]
