"""The loss that the model computes itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fedopt.core.errors import InputError
from fedopt.data.structures import is_graph
from fedopt.losses.base import Loss, call_with_labels, labelled_mean
from fedopt.losses.outputs import argument_names, own_loss
from fedopt.models.base import are_arguments, call


class ModelLoss(Loss, name="model"):
    """The scalar, `loss` or dict of losses that the model returns. It gets the targets if it takes them."""

    @property
    def is_users(self) -> bool:
        return True

    def separable(self, targets: Any) -> bool:
        return False

    def forward(self, model: Any, inputs: Any, targets: Any) -> Any:
        outputs = _call(model, inputs, targets)
        if (loss := _loss_in(outputs)) is not None:
            # Detectors give each term a name.
            return (
                outputs
                if isinstance(outputs, Tensor) or own_loss(outputs) is not None
                else {**outputs, "loss": loss}
            )
        if model.training:
            return outputs
        with _computing_losses(model):
            return {"loss": _loss_in(_call(model, inputs, targets)), "predictions": outputs}

    def uses_model_loss(self, outputs: Any) -> bool:
        return True

    def mean(self, outputs: Any, targets: Any, weights: Tensor | None = None) -> Tensor:
        if (loss := _loss_in(outputs)) is None:
            raise InputError(
                "loss=model needs the model to return a scalar, or a mapping with `loss` or of scalars"
            )
        return labelled_mean(loss, targets, weights)


def _call(model: Any, inputs: Any, targets: Any) -> Any:
    names = argument_names(model)
    if isinstance(inputs, Mapping):
        return call_with_labels(model, inputs, targets) if "labels" in names else call(model, inputs)
    if is_graph(inputs):
        return call(model, inputs)
    inputs = inputs if are_arguments(inputs) else [inputs]
    if "labels" in names[len(inputs) :]:
        return call_with_labels(model, inputs, targets)
    return model(*inputs, targets) if len(names) > len(inputs) else model(*inputs)


def _loss_in(outputs: Any) -> Tensor | None:
    if isinstance(outputs, Tensor):
        return outputs if outputs.ndim <= 1 else None
    if isinstance(outputs, Mapping) and outputs and "loss" not in outputs:
        terms = list(outputs.values())
        scalars = all(isinstance(term, Tensor) and term.shape in ((), (1,)) for term in terms)
        return sum(terms[1:], terms[0]) if scalars else None
    return own_loss(outputs)


@contextmanager
def _computing_losses(model: nn.Module) -> Iterator[None]:
    """A detector computes its losses only in training mode. Dropout and BatchNorm stay in evaluation mode."""
    switched = [
        module
        for module in model.modules()
        if not module.training
        and not any(
            kind.__module__.startswith("torch.nn.") and kind is not nn.Module for kind in type(module).__mro__
        )
    ]
    for module in switched:
        module.training = True
    try:
        yield
    finally:
        for module in switched:
            module.training = False
