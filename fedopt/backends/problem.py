"""What is trained: a model, its layout and its loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedopt.core.layout import Layout, Weights, real
from fedopt.data.description import Description
from fedopt.losses.base import Loss
from fedopt.metrics.base import Metric
from fedopt.metrics.metric_set import MetricSet
from fedopt.models.copying import clone, move


@dataclass(frozen=True)
class Problem:
    """The same on the server and on every client."""

    description: Description
    model: nn.Module  # at its initial weights, on `device`; copied, never trained
    layout: Layout
    loss: Loss
    device: torch.device
    seed: int = 0
    client_loss: Callable[[nn.Module, Any, Any], Tensor] | None = None  # a method's, in place of `loss`
    plugins: Mapping[str, object] = field(default_factory=dict)  # users' parts that run on clients, by kind
    named_metrics: tuple[Metric, ...] = ()  # the `metrics` setting

    @cached_property
    def metrics(self) -> MetricSet:
        return MetricSet(self.loss, self.named_metrics)

    @property
    def input_dtype(self) -> torch.dtype:
        floats = (p.dtype.to_real() for p in self.model.parameters() if real(p).is_floating_point())
        return next(floats)

    def to(self, device: torch.device) -> Problem:
        """The model is moved, not copied."""
        loss = self.loss.bind(self.description, device)
        return replace(self, model=move(self.model, device), loss=loss, device=device)

    def module_with(self, weights: Weights) -> nn.Module:
        model = clone(self.model, share_frozen=True)
        self.layout.write(weights, model)
        return model
