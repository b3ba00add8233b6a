"""Finds the tensors in whatever a DataLoader gives as a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class PerExample(list[Any]):
    """A list with an item for each example, as a detector's pictures are. A model gets it whole."""


def is_graph(value: Any) -> bool:
    """Whether it is a graph of PyTorch Geometric, or a batch of them."""
    return hasattr(type(value), "node_stores")


def map_nested(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with `change` applied to each tensor, also inside graphs and other objects."""
    if value is None:
        return None
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_nested(change, value[key]) for key in value}
    if isinstance(value, PackedSequence):  # torch wants its batch sizes on the host
        data, order, back = map_nested(change, (value.data, value.sorted_indices, value.unsorted_indices))
        return value._replace(data=data, sorted_indices=order, unsorted_indices=back)
    if isinstance(value, tuple | list):
        items = [map_nested(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if is_graph(value):
        return copy.copy(value).apply(lambda item: map_nested(change, item))
    if not (names := _attributes(value)):
        return value
    changed = copy.copy(value)
    for name in names:
        object.__setattr__(changed, name, map_nested(change, getattr(value, name)))
    return changed


def _attributes(value: Any) -> list[str]:
    """Those of a dataclass, or of an object that holds tensors."""
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    own = getattr(value, "__dict__", {})
    return list(own) if any(isinstance(item, Tensor) for item in own.values()) else []
