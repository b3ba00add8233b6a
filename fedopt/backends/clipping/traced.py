"""Each row's gradient from one backward pass of the model's stacked program."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedopt.backends.clipping import operations
from fedopt.backends.clipping.base import RowBackend
from fedopt.backends.clipping.gradients import Explicit, RowGradients
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.graph import Graph, Node, NotStackableError, Value
from fedopt.backends.stacked.operations import convolution, pooling
from fedopt.backends.stacked.operations.base import Operation, PassContext
from fedopt.backends.stacked.operations.masks import Masks, QuickMasks, TorchMasks
from fedopt.backends.stacked.outputs import own_losses
from fedopt.backends.stacked.program import Program
from fedopt.backends.stacked.programs import remember
from fedopt.backends.stacked.rewrites import simplify
from fedopt.backends.stacked.trace import trace
from fedopt.backends.stacked.translation import Translation
from fedopt.core.layout import Slot, Weights
from fedopt.data.examples import Batch, Sample, tensors_in
from fedopt.models.base import call
from fedopt.models.copying import clone


class TracedRows(RowBackend):
    """Its methods raise NotStackableError for a shape at which the model cannot be traced."""

    name = "stacked"

    def __init__(self, problem: Problem, draws: bool) -> None:
        super().__init__(problem, draws)
        self._programs: dict[object, _SharedProgram | None] = {}
        self.torch_masks = False  # for a trial: dropout draws what torch would, from each row's seed

    def backward(self, weights: Weights, batch: Batch) -> tuple[Tensor, dict[Slot, RowGradients]]:
        problem, program, count = self._problem, self._program(batch.client(0)), len(batch.sizes)
        graph, layout, run = program.graph, problem.layout, PassContext(batch.rows, {})
        values: list[Any] = [None] * len(graph.values)
        for value in program.constants:
            values[value.index] = value.constant.expand(count, *value.shape)  # type: ignore[union-attr]
        for name, view in layout.views(weights).items():
            values[graph.stored[name].index] = view.to(graph.stored[name].dtype).expand(count, *view.shape)
        for value, tensor in zip(graph.inputs, tensors_in(batch.inputs), strict=True):
            values[value.index] = tensor
        if program.draws:
            run.masks = (TorchMasks if self.torch_masks else _JointMasks)(batch.seeds, problem.device)
        with program.dispatch():
            tape = program.forward(run, values)
        results = [values[value.index] for value in graph.results]
        if problem.loss.is_users or problem.loss.user_code() is not None:
            losses, *slopes = own_losses(problem.loss, graph, batch, results)
        else:
            losses, *slopes = problem.loss.stacked(results[0], batch)
        with program.dispatch():
            found: dict[int, Any] = program.backward(run, tape, slopes)
        return losses, {
            slot: Explicit(own) if isinstance(own, Tensor) else own
            for slot in layout.parameters
            if (own := found.get(graph.stored[slot.name].index)) is not None
        }

    def _row_bytes(self, row: Sample) -> int:
        return self._program(row).row_bytes

    def _program(self, row: Sample) -> _SharedProgram:
        problem, key = self._problem, tuple(tensor.shape for tensor in tensors_in(row.inputs))
        if key not in self._programs:
            remember(self._programs, key, None)
            model, whole = clone(problem.model, share_frozen=True), problem.loss.user_code() is not None
            graph = trace(model, problem.layout, row.inputs, problem.device, whole, call)
            self._programs[key] = _SharedProgram(graph)
        if (program := self._programs[key]) is None:
            raise NotStackableError("it cannot be traced at this shape")
        return program


class _SharedProgram(Program):
    def __init__(self, graph: Graph) -> None:
        if graph.updated:
            raise NotStackableError("it changes a buffer")
        super().__init__(graph, False, ())
        self.constants = [value for value in graph.values if value.constant is not None]
        factored = {own.inputs[1] for own in self._operations if getattr(own, "factored", False)}
        explicit = (v for v in graph.stored.values() if v.needs_gradient and v.index not in factored)
        numbers = sum(value.shape.numel() for value in explicit)
        numbers += sum(getattr(own, "extra_numbers", 0) for own in self._operations)
        activations = self.example_bytes() * graph.inputs[0].shape[0]
        self.row_bytes = activations + numbers * graph.results[0].dtype.itemsize

    def _translate(self, graph: Graph, with_winograd: bool, may_be_dense: Collection[str]) -> Translation:
        simplify(graph, fuse=False)
        return _SharedTranslation(graph, with_winograd, may_be_dense)


class _SharedTranslation(Translation):
    """Any other stacked operation gives each row's gradient as it is, since it gives each client's."""

    def _hand_written(self, node: Node) -> Operation | None:
        operation = super()._hand_written(node)
        if operation is None:
            return None
        if isinstance(operation, pooling.MaxPool | pooling.Channelwise):
            return operations.ImageByImage(node, operation)
        if node.name == "linear":
            tensors = [value for value in node.bind("input", "weight", bias=None) if value]
            if self._all_share(tensors[1:]):
                return operations.Linear(node, tensors, tensors[1] in self._exclusive)
        if node.name == "conv2d" and (arguments := convolution.convolution_arguments(node)):
            tensors, geometry, groups = arguments
            if groups == 1 and self._all_share(tensors[1:]):
                return operations.Convolution(node, tensors, geometry, tensors[1] in self._exclusive)
        if node.function is F.embedding and self._all_share(node.bind("input", "weight")[1:]):
            return operations.Embedding(node, self._exclusive)
        if node.function is F.group_norm and len(node.inputs) == 3 and self._all_share(node.inputs[1:]):
            return operations.GroupNorm(node)
        return operation

    def _all_share(self, values: list[Value]) -> bool:
        return all(value in self._names or value.constant is not None for value in values)


class _JointMasks:
    """All rows' dropout from one generator, since setting one up takes longer than a row's masks."""

    def __init__(self, seeds: np.ndarray, device: Any) -> None:
        self._masks: Masks = (QuickMasks if device.type == "cpu" else TorchMasks)(seeds[:1], device)

    def fill(self, masks: Tensor, kept: float) -> None:
        self._masks.fill(masks.as_strided((1, masks.numel()), (masks.numel(), 1)), kept)
