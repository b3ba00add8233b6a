"""What a config and a description of the data amount to: the model, its layout and its loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedopt.config.schema import Config
from fedopt.core import seeds
from fedopt.core.devices import choose_device
from fedopt.core.errors import SettingsError, describe
from fedopt.core.layout import Layout, Weights, real
from fedopt.core.messages import Field
from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.losses.base import Loss
from fedopt.losses.standard import default_loss
from fedopt.models.base import clone


@dataclass(frozen=True)
class Problem:
    """The same on the server and on every client."""

    config: Config
    description: Description
    model: nn.Module  # at its initial weights, on `device`; copied, never trained
    layout: Layout
    loss: Loss
    device: torch.device

    @property
    def input_dtype(self) -> torch.dtype:
        floats = (p.dtype.to_real() for p in self.model.parameters() if real(p).is_floating_point())
        return next(floats)

    def to(self, device: torch.device) -> Problem:
        """The model is moved, not copied."""
        loss = _loss(self.config, self.description, device)
        return replace(self, model=_move(self.model, device), loss=loss, device=device)

    def upload_fields(self) -> dict[str, Field]:
        """What one client's upload holds as it travels."""
        fields = self.config.algorithm.fields(self.layout)
        for transform in self.config.transforms:
            fields = transform.fields(fields)
        return fields

    def payload(self) -> dict[str, int]:
        """The bytes of the tensors that one client sends and receives in a round."""
        weights = zip(self.layout.sizes, self.layout.dtypes, strict=True)
        broadcast = self.config.algorithm.server_init(self).values()
        return {
            "up": sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.upload_fields().values()),
            "down": sum(size * dtype.itemsize for size, dtype in weights) + sum(t.nbytes for t in broadcast),
        }

    def module_with(self, weights: Weights) -> nn.Module:
        model = clone(self.model, share_frozen=True)
        self.layout.write(weights, model)
        return model


def prepare(config: Config, description: Description, examples: Examples | None = None) -> Problem:
    """`examples` are needed only to give lazy layers their shapes."""
    device = choose_device(config.device)
    loss = _loss(config, description, device)
    with seeds.seeded(seeds.derive(config.seed, "model"), device):
        model = config.model.build(description.model_copy(update={"outputs": loss.outputs(description)}))
        if examples is not None and any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                first = examples.to(torch.device("cpu"), next(model.parameters()).dtype)
                loss.forward(model.eval(), *first.take(torch.zeros(1, dtype=torch.int64))[:2])
    # A model in training mode may have layers that its owner switched to evaluation on purpose.
    if not model.training:
        model.train()
    try:
        _move(model, device)
    except (RuntimeError, TypeError) as error:
        raise SettingsError(f"device: {device} cannot hold the model ({describe(error)})") from error
    return Problem(config, description, model, Layout(model), loss, device)


def _move(model: nn.Module, device: torch.device) -> nn.Module:
    """For a backend from outside torch, `to` makes new parameters, which are untied and have no hooks."""
    before, moved = dict(model.named_parameters(remove_duplicate=False)), dict[int, nn.Parameter]()
    for name, new in dict(model.to(device).named_parameters(remove_duplicate=False)).items():
        if new is not (old := before[name]):
            for hook in (old._backward_hooks or {}).values():
                new.register_hook(hook)
            for hook in (old._post_accumulate_grad_hooks or {}).values():
                new.register_post_accumulate_grad_hook(hook)
            holder, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(holder), attribute, moved.setdefault(id(old), new))
    return model


def _loss(config: Config, description: Description, device: torch.device) -> Loss:
    return (config.loss or default_loss(description)).bind(description, device)
