"""A traced graph as stacked operations, with its forward and backward sweeps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from fedopt.backends.stacked.graph import Graph
from fedopt.backends.stacked.operations import views
from fedopt.backends.stacked.operations.base import Operation, PassContext
from fedopt.backends.stacked.rewrites import simplify
from fedopt.backends.stacked.trace import DROPOUTS
from fedopt.backends.stacked.translation import Translation
from fedopt.core.torch_internals import skip_autograd_dispatch

_COPY_NOTHING = {*views.RESHAPES, *views.PERMUTATIONS, views.PARTS, "unbind", "expand", "relu"}

Tape = list[tuple[Operation, Any]]


class Program:
    """For one batch shape. Threads share it."""

    def __init__(self, graph: Graph, with_winograd: bool, may_be_dense: Collection[str]) -> None:
        translation = self._translate(graph, with_winograd, may_be_dense)
        self.graph, self._operations = graph, translation.operations
        self.dense, self.orders = translation.dense, translation.orders
        self.draws = any(node.name in DROPOUTS for node in graph.nodes)
        # Memory that is freed early is still in the cache when the next tensor takes it.
        kept = {value.index for value in (*graph.stored.values(), *graph.updated.values(), *graph.results)}
        last_reader = {index: operation for operation in self._operations for index in operation.inputs}
        self._spent: dict[Operation, list[int]] = {operation: [] for operation in self._operations}
        for index in last_reader.keys() - kept:
            self._spent[last_reader[index]].append(index)
        self.calls = sum(operation.calls for operation in self._operations)
        # Autograd's bookkeeping is a twentieth of a small step even when it is off.
        needed = any(operation.uses_autograd for operation in self._operations)
        self.dispatch = nullcontext if needed else skip_autograd_dispatch

    def _translate(self, graph: Graph, with_winograd: bool, may_be_dense: Collection[str]) -> Translation:
        simplify(graph)
        return Translation(graph, with_winograd, may_be_dense)

    def example_bytes(self) -> int:
        """Roughly what a forward pass holds for each example."""
        copying = (node for node in self.graph.nodes if node.name not in _COPY_NOTHING)
        # The inputs of a method's `client_loss` include whole models, which do not grow with the batch.
        inputs = [value for value in self.graph.inputs if value.shape[:1] == self.graph.inputs[0].shape[:1]]
        made = [*inputs, *(value for node in copying for value in node.outputs)]
        return sum(value.shape.numel() * value.dtype.itemsize for value in made) // made[0].shape[0]

    def forward(self, run: PassContext, values: list[Any]) -> Tape:
        """Fills in `values`, which starts with the inputs, the stored tensors and the constants."""
        tape = []
        for operation in self._operations:
            saved, *outputs = operation.forward(run, *[values[index] for index in operation.inputs])
            for index, output in zip(operation.outputs, outputs, strict=True):
                values[index] = output
            if operation.differentiable and run.with_gradients:
                tape.append((operation, saved))
            for index in self._spent[operation]:
                values[index] = None
        return tape

    def backward(self, run: PassContext, tape: Tape, gradients: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """From the results' gradients to the parameters', by value index, but for the dense weights."""
        known = {v.index: g for v, g in zip(self.graph.results, gradients, strict=True) if g is not None}
        owned: set[int] = set()  # the values whose gradient shares its memory with nothing
        while tape:
            operation, saved = tape.pop()
            arrived = [known.pop(index, None) for index in operation.outputs]
            if arrived[0] is None and all(each is None for each in arrived):
                continue
            run.owns_gradient = operation.outputs[0] in owned
            for index, result in zip(operation.inputs, operation.backward(run, saved, *arrived), strict=True):
                if result is None:
                    continue
                if index in known or not operation.returns_views:
                    owned.add(index)
                if index in known:
                    result = known[index] + result if operation.returns_views else result.add_(known[index])
                known[index] = result
        return known
