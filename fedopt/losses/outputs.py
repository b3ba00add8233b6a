"""Reading whatever a model returns."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def scores(outputs: Any) -> Tensor:
    """The predictions in a model's outputs: the tensor itself, its `logits`, or the first of several."""
    if isinstance(outputs, Mapping):
        outputs = [outputs["logits"]] if "logits" in outputs else list(outputs.values())
    if isinstance(outputs, tuple | list):
        # A scalar among them is a loss.
        return scores(next((part for part in outputs if getattr(part, "ndim", None) != 0), outputs[0]))
    return outputs


def own_loss(outputs: Any) -> Tensor | None:
    """The loss in a model's outputs, if any: their `loss`, or a scalar that stands before the others."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    if isinstance(outputs, tuple | list) and isinstance(outputs[0], Tensor) and outputs[0].ndim == 0:
        return outputs[0]
    return None


def by_label(scores: Tensor, labels: Tensor) -> Tensor:
    """A row of scores for each label. Their class axis may be last, second as torch has it, or absent."""
    if scores.ndim > labels.ndim and scores.shape[:-1] != labels.shape:
        scores = scores.movedim(1, -1)
    if scores.numel() == labels.numel():
        return scores.reshape(-1, 1)
    if scores.shape[:-1].numel() != labels.numel():
        raise ValueError(f"outputs of {list(scores.shape)} do not fit labels of {list(labels.shape)}")
    return scores.flatten(0, -2)


def best_classes(scores: Tensor) -> Tensor:
    """The predicted class of each row. A single score is that of class 1 against class 0."""
    return (scores.squeeze(-1) > 0).long() if scores.shape[-1] == 1 else scores.argmax(-1)


def hits(predictions: Tensor, targets: Tensor) -> Tensor:
    """Which labels are predicted rightly."""
    return best_classes(by_label(predictions, targets)).view(targets.shape) == targets


def argument_names(model: Any) -> list[str]:
    """The argument names of a module's `forward`."""
    return _argument_names(getattr(model.forward, "__func__", None))


@functools.lru_cache(maxsize=64)
def _argument_names(method: Any) -> list[str]:
    try:
        arguments = list(inspect.signature(method).parameters.values())[1:]
    except (TypeError, ValueError):  # TorchScript has no signature
        return []
    return [argument.name for argument in arguments if argument.kind != argument.VAR_KEYWORD]
