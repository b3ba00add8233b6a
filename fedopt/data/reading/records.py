"""One party's examples with their targets as it wrote them, before all parties agree on an encoding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.data.description import Description
from fedopt.data.examples import IGNORED, Examples, tensors_in
from fedopt.data.reading.site_schema import MOST_CLASSES, SiteSchema, Task


@dataclass(frozen=True)
class Records:
    party: str  # for messages: "client 3", or a path
    examples: Examples
    schema: SiteSchema
    targets: np.ndarray | None  # from `read_targets`; None where `examples` have theirs already
    has_own_labels: bool = False  # whether `examples` give labels too, as a transform may change them

    def __len__(self) -> int:
        return len(self.examples)

    def encode(self, description: Description) -> tuple[Examples, np.ndarray | None]:
        """The examples, and a class index for each where there is one."""
        if self.targets is None:
            return self.examples, None
        targets = encode_targets(self.targets, description, self.party)
        labels = targets if description.classes and targets.ndim == 1 and IGNORED not in targets else None
        if self.has_own_labels and description.encoding.get("labels") == "indices":
            return self.examples, labels
        return self.examples.with_targets(torch.from_numpy(targets)), labels


def read_targets(values: Any, task: Task, party: str) -> np.ndarray:
    """Targets as int64, floats or strings, with no column axis around single labels."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    targets = np.array(values, order="C")
    if targets.dtype == object:
        items = targets.ravel().tolist()
        if (gap := next((row for row, item in enumerate(items) if _missing(item)), None)) is not None:
            raise InputError(f"{party}: example {gap} has no label")
        targets = np.array(items).reshape(targets.shape)
    kind = targets.dtype.kind
    if kind not in "biufcUS" or not targets.ndim:
        raise InputError(f"{party}: targets must be numbers or text, one for each example")
    if kind in "US":
        if task == "regression" or targets.size != len(targets):
            raise InputError(
                f"{party}: text such as {targets.flat[0].item()!r} can only be one class label each"
            )
        return targets.astype(str).reshape(-1)
    single = targets.size == len(targets)
    if task == "classification" and kind == "f" and single:
        if (whole := np.isfinite(targets) & (targets == np.floor(targets))).all():
            kind = "i"
        elif not 0 <= targets.min() <= targets.max() <= 1:
            raise InputError(f"{party}: {targets[~whole][0]} is neither a class label nor a probability")
    if kind in "fc":
        return targets.astype(targets.dtype.newbyteorder("="), copy=False)
    if task == "regression":
        return targets.astype(np.float64)
    return (targets.reshape(-1) if single and task != "raw" else targets).astype(np.int64)


def infer_schema(targets: np.ndarray | None, task: Task, party: str, inputs: Any = None) -> SiteSchema:
    """The schema of a party's `targets` and `inputs`. One batch of the inputs is enough."""
    tensors = tensors_in(inputs)
    only = tensors[0] if len(tensors) == 1 else None
    integers = only is not None and not (only.is_floating_point() or only.is_complex())
    labels: list[Any] = []
    shape = () if targets is None or targets.size == len(targets) else targets.shape[1:]
    if targets is not None and targets.dtype.kind == "U":
        labels = np.unique(targets).tolist()
    elif targets is not None and targets.dtype.kind == "i":
        known = targets[targets != IGNORED]
        negative = known.min(initial=0) < 0
        if task == "raw" and (negative or targets.max() >= MOST_CLASSES):
            labels = []
        elif targets.max() >= MOST_CLASSES:
            raise InputError(
                f"{party}: label {targets.max():,} is over the limit of {MOST_CLASSES:,} classes. "
                "For regression give floats, or set data.task=regression."
            )
        elif shape and negative:
            raise InputError(f"{party}: labels at each position count from 0, with {IGNORED} for none")
        else:
            labels = [int(known.max(initial=0))] if shape or not len(known) else np.unique(known).tolist()
    try:
        return SiteSchema(
            input_shape=() if only is None else tuple(only.shape[1:]) or (1,),
            tokens=max(1, int(only.max()) + 1) if only is not None and integers else 0,
            target_shape=shape,
            labels=tuple(labels),
            sparse=task == "auto" and not shape,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{party}: an axis is empty, or a label is over 1,000 characters long") from error


def encode_targets(targets: np.ndarray, description: Description, party: str) -> np.ndarray:
    labelled = targets.dtype.kind in "iU"
    if not description.classes and targets.dtype.kind != "U":
        return targets
    if not labelled:
        raise InputError(f"{party} has float targets where the others have class labels")
    if description.encoding.get("labels") == "indices" and targets.dtype.kind == "i":
        lowest = targets[targets != IGNORED].min(initial=0)
        if lowest < 0 or targets.max(initial=0) >= len(description.classes):
            raise _unknown(lowest if lowest < 0 else targets.max(), description, party)
        return targets
    distinct, inverse = np.unique(targets, return_inverse=True)
    index = {str(IGNORED): IGNORED} | {name: number for number, name in enumerate(description.classes)}
    for label in distinct:
        if str(label) not in index:
            raise _unknown(label, description, party)
    return np.array([index[str(label)] for label in distinct], np.int64)[inverse].reshape(targets.shape)


def _unknown(label: object, description: Description, party: str) -> InputError:
    known = ", ".join(description.classes[:20]) + (", ..." if len(description.classes) > 20 else "")
    return InputError(f"{party}: the label '{label}' is not one of the run's classes ({known})")


def _missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float) and item != item)
