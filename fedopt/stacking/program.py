"""A traced graph as stacked operations, with its forward and backward sweeps."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedopt.stacking import images, layers, pooled
from fedopt.stacking.dense import Linear
from fedopt.stacking.graph import Graph, Node, NotStackableError, Value
from fedopt.stacking.mapped import Mapped
from fedopt.stacking.operation import Operation, Run
from fedopt.stacking.rewrites import simplify
from fedopt.stacking.trace import DROPOUTS

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_VIEWS = {"transpose", "permute", "__getitem__", "chunk", "split", "unbind", "expand", "contiguous"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# Their output is a new tensor that they do not save, so a ReLU may overwrite it.
_FRESH = (Linear, images.Convolution, pooled.PooledConvolution, images.MaxPool, images.BatchNorm, layers.Add)
# vmap does as well on these, so they do not interrupt a run of mapped calls.
_LIGHT = (layers.Reshape, layers.ReLU, layers.Activation, layers.Add, layers.AddNumber)

WIDE_OUTPUTS = 32

Tape = list[tuple[Operation, Any]]


class Program:
    """For one batch shape. Threads share it."""

    def __init__(self, graph: Graph) -> None:
        simplify(graph)
        self.graph = graph
        self.dense: set[str] = set()  # the weights that their linear layer alone reads
        self.orders: dict[str, tuple[int, ...]] = {}  # of the axes in memory, where a kernel has a liking
        self.draws = any(node.name in DROPOUTS for node in graph.nodes)
        self.mapped_calls = 0
        self._uses = graph.uses()
        self._names = {value: name for name, value in graph.stored.items()}
        self._fresh: set[Value] = set()
        self._operations: list[Operation] = []
        waiting: list[Node] = []
        for node in graph.nodes:
            operation = self._hand_written(node)
            if operation is None or (waiting and isinstance(operation, _LIGHT)):
                waiting.append(_free_of_strides(node))
                continue
            self._add_mapped(waiting)
            waiting = []
            self._operations.append(operation)
            if isinstance(operation, _FRESH):
                self._fresh.update(node.outputs)
        self._add_mapped(waiting)

    def example_bytes(self) -> int:
        """Roughly what a forward pass holds for each example."""
        copying = (node for node in self.graph.nodes if node.name not in _RESHAPES | _VIEWS | {"relu"})
        made = [*self.graph.inputs, *(value for node in copying for value in node.outputs)]
        return sum(value.shape.numel() * value.dtype.itemsize for value in made) // made[0].shape[0]

    def forward(self, run: Run, values: list[Any]) -> Tape:
        """Fills in `values`, which starts with the inputs, the stored tensors and the constants."""
        tape = []
        for operation in self._operations:
            saved, *outputs = operation.forward(run, *[values[index] for index in operation.inputs])
            for index, output in zip(operation.outputs, outputs, strict=True):
                values[index] = output
            if operation.differentiable and run.with_gradients:
                tape.append((operation, saved))
        return tape

    def backward(self, run: Run, tape: Tape, gradient: Tensor) -> dict[int, Tensor]:
        """The gradients of the parameters, by value index, other than the dense weights'."""
        known = {self.graph.results[0].index: gradient}
        while tape:
            operation, saved = tape.pop()
            arrived = [known.pop(index, None) for index in operation.outputs]
            if all(each is None for each in arrived):
                continue
            for index, result in zip(operation.inputs, operation.backward(run, saved, *arrived), strict=True):
                if result is not None:
                    known[index] = known[index] + result if index in known else result
        return known

    def _add_mapped(self, nodes: list[Node]) -> None:
        if nodes:
            self.mapped_calls += len(nodes)
            inside = Counter(value for node in nodes for value in node.inputs)
            outputs = [value for node in nodes for value in node.outputs if self._uses[value] > inside[value]]
            self._operations.append(Mapped(nodes, outputs))

    def _hand_written(self, node: Node) -> Operation | None:
        name, first, output = node.name, node.inputs[0], node.outputs[0]
        if name in _RECURRENT:
            raise NotStackableError(f"torch's fused {name} has no stacked form")
        if name in _RESHAPES and first.dtype == output.dtype:
            return layers.Reshape(node)
        if name == "relu":
            return layers.ReLU(node, in_place=first in self._fresh and self._uses[first] == 1)
        defaults = len(node.args) == 1 and all(value in (False, "none") for value in node.kwargs.values())
        if name in layers.Activation.KERNELS and defaults:
            return layers.Activation(node)
        if name == "add" and len(node.args) == 2 and not node.kwargs:
            if isinstance(node.args[1], int | float):
                return layers.AddNumber(node)
            alike = all((value.shape, value.dtype) == (output.shape, output.dtype) for value in node.inputs)
            return layers.Add(node.inputs, node.outputs) if alike and len(node.inputs) == 2 else None
        if name in DROPOUTS:
            return layers.Dropout(node)
        if name == "linear":
            return self._linear(node)
        if name == pooled.NAME:
            return pooled.PooledConvolution(node)
        if name == "conv2d" and (arguments := images.convolution_arguments(node)):
            if (weight := arguments[0][1]) in self._names:
                self.orders[self._names[weight]] = images.CHANNELS_LAST
            return images.Convolution(node, *arguments)
        if name == "max_pool2d" and len(first.shape) == 4:
            return images.MaxPool(node)
        if node.function is torch.nn.functional.embedding:
            return layers.Embedding(node)
        return images.BatchNorm(node) if node.function is torch.nn.functional.batch_norm else None

    def _linear(self, node: Node) -> Operation | None:
        x, weight, bias = node.bind("input", "weight", bias=None)
        if len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
            return None
        exclusive = self._uses[weight] == 1 and weight.needs_gradient and self._reaches_scores(node)
        name = self._names.get(weight) if exclusive else None
        if name:
            self.dense.add(name)
            if not x.needs_gradient and weight.shape[0] >= WIDE_OUTPUTS:
                self.orders[name] = (1, 0)  # only x W^T reads it, which then needs no transposing
        return Linear(node, x, weight, bias, name)

    def _reaches_scores(self, start: Node) -> bool:
        """Whether a gradient flows back to this call, with no `detach` in the way."""
        reached = set(start.outputs)
        for node in self.graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(value for value in node.outputs if value.needs_gradient)
        return self.graph.results[0] in reached


def _free_of_strides(node: Node) -> Node:
    """A stack's strides differ from the traced ones, so calls that rely on them are replaced."""
    first, output = node.inputs[0], node.outputs[0]
    if node.name == "adaptive_avg_pool2d" and output.shape[-2:] == (1, 1):
        return Node("mean", torch.mean, (first, (-2, -1), True), {}, node.outputs)
    if node.name not in _RESHAPES or first.dtype != output.dtype:
        return node
    if node.name.endswith("_as"):
        return replace(node, function=Tensor.reshape_as)
    return Node(node.name, torch.reshape, (first, output.shape), {}, node.outputs)
