"""Normalisation layers that never leave the client."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedopt.algorithms.base import Algorithm, as_asked
from fedopt.core.errors import SettingsError
from fedopt.core.layout import Layout, Slot, Weights
from fedopt.core.messages import Field, Tensors

if TYPE_CHECKING:
    from fedopt.backends.problem import Problem
    from fedopt.config.schema import Config
    from fedopt.data.examples import Examples
    from fedopt.training.work import LocalWork

NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
UPLOADS = ("delta", "buffers", "counters")  # in the order of `Weights`
FITTING_BATCHES, FITTING_BATCH_SIZE = 8, 64


class FedBN(Algorithm, name="fedbn"):
    """FedAvg in which each client keeps its own normalisation layers (Li et al. 2021).

    A client is evaluated with its own. The server's model is that of a newcomer: the initial scales and
    shifts, with BatchNorm's statistics fitted to the inputs that the server holds.
    """

    sums: ClassVar[bool] = True

    def check(self, config: Config) -> None:
        self.refuse_section(config, "privacy", "the guarantee assumes that clients remember nothing")

    def fields(self, layout: Layout) -> dict[str, Field]:
        shared = zip(UPLOADS, _shared_columns(layout), layout.dtypes, strict=True)
        return {name: Field((_width(columns),), dtype) for name, columns, dtype in shared}

    def server_init(self, problem: Problem) -> Tensors:
        if not any(_slots(problem.layout, own=True)):
            raise SettingsError(
                "algorithm: fedbn keeps normalisation layers on the clients, and this model has none that "
                "train. Use fedavg, or a model with them, such as model.norm=batch."
            )
        if not _shared_columns(problem.layout)[0]:
            raise SettingsError("algorithm: only normalisation layers train, so fedbn would share nothing")
        return {}

    def client_update(self, work: LocalWork) -> Tensors:
        layout, copies = work.problem.layout, work.copies
        names = {slot.name for slots in _slots(layout, own=True) for slot in slots}
        _recall(copies.views(names), work.memory, layout)
        work.run_steps()
        work.memory.update(_remembered(copies.views(names), len(work.clients), work.problem))
        work.memory["has_trained"] = torch.ones(len(work.clients), 1, dtype=torch.bool)
        buffers, counters = copies.buffer_changes()
        changes = {"delta": work.delta(), **as_asked(work, {"buffers": buffers, "counters": counters})}
        shared = zip(UPLOADS, _shared_columns(layout), strict=True)
        return {name: _take(changes[name], columns) for name, columns in shared}

    def widen(self, change: Tensors, layout: Layout) -> Tensors:
        whole = {}
        for name, size, columns in zip(UPLOADS, layout.sizes, _shared_columns(layout), strict=True):
            whole[name] = change[name].new_zeros(size)
            for part, values in _split(change[name], columns):
                whole[name][part] = values
        return whole

    def personalize(self, weights: Weights, memory: Tensors, layout: Layout) -> Weights:
        own = Weights(*(vector.clone().unsqueeze(0) for vector in weights))
        _recall(layout.views(own), memory, layout)
        return own.rows(0)

    @torch.no_grad()
    def publish(self, weights: Weights, problem: Problem, examples: Examples | None) -> Weights:
        if not examples or not any(map(_gathers_statistics, problem.model.modules())):
            return weights
        model = problem.module_with(weights)
        layers = list(filter(_gathers_statistics, model.modules()))
        model.eval()
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None  # the plain mean over batches
            layer.train()
        # Every batch spans all the examples, which may be sorted by class or by site.
        index = torch.arange(FITTING_BATCHES * FITTING_BATCH_SIZE).view(-1, FITTING_BATCHES).T
        for batch in index * len(examples) // index.numel():
            problem.loss.forward(model, *examples.take(batch)[:2])
        return weights._replace(buffers=problem.layout.read(model, problem.device).buffers)


def _gathers_statistics(layer: nn.Module) -> TypeGuard[_BatchNorm]:
    return isinstance(layer, _BatchNorm) and layer.track_running_stats and layer.training


def _slots(layout: Layout, own: bool) -> list[list[Slot]]:
    """For each vector of `Weights`, the normalisation layers' tensors, or all the others."""
    return [[s for s in slots if issubclass(layout.layers[s.name], NORMS) == own] for slots in layout.groups]


def _shared_columns(layout: Layout) -> list[list[slice]]:
    return [[slice(slot.start, slot.stop) for slot in slots] for slots in _slots(layout, own=False)]


def _width(columns: list[slice]) -> int:
    return sum(part.stop - part.start for part in columns)


def _take(rows: Tensor, columns: list[slice]) -> Tensor:
    return torch.cat([rows[..., :0], *(rows[..., part] for part in columns)], dim=-1)


def _split(rows: Tensor, columns: list[slice]) -> zip[tuple[slice, Tensor]]:
    """The inverse of `_take`: each piece, with its place."""
    return zip(columns, rows.split_with_sizes([part.stop - part.start for part in columns], -1), strict=True)


def _remembered(stack: Tensors, count: int, problem: Problem) -> Tensors:
    """Each client's own layers, as a row for each vector of `Weights`."""
    layout, memory = problem.layout, {}
    for name, dtype, slots in zip(Weights._fields, layout.dtypes, _slots(layout, own=True), strict=True):
        none = torch.empty(count, 0, dtype=dtype, device=problem.device)
        memory[f"own_{name}"] = torch.cat([none, *(stack[slot.name].reshape(count, -1) for slot in slots)], 1)
    return memory


def _recall(stack: Tensors, memory: Tensors, layout: Layout) -> None:
    """Give each client that has trained before its own layers back."""
    if "has_trained" not in memory:
        return
    for name, slots in zip(Weights._fields, _slots(layout, own=True), strict=True):
        parts = memory[f"own_{name}"].split_with_sizes([slot.stop - slot.start for slot in slots], 1)
        for slot, kept in zip(slots, parts, strict=True):
            rows = stack[slot.name]
            has_trained = memory["has_trained"].to(rows.device).view(-1, *[1] * len(slot.shape))
            rows.copy_(kept.to(rows.device).view(rows.shape).where(has_trained, rows))
