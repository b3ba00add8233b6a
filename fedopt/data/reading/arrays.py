"""Reads examples that lie in memory: tensors, arrays, lists and pandas objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.data.examples import Sample, tensors_in

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def unpack(given: Any, party: str) -> Sample:
    """The parts of `(inputs, targets)`, `(inputs, targets, weights)`, a dict with labels, or bare inputs."""
    if isinstance(given, Mapping):
        key = next((key for key in TARGET_KEYS if key in given), None)
        return Sample({name: value for name, value in given.items() if name != key}, given.get(key))
    if not isinstance(given, tuple | list):
        return Sample(given, None)
    if not 1 <= len(given) <= 3:
        raise InputError(
            f"{party}: expected (inputs, targets) or a torch Dataset, not a sequence of {len(given):,}. "
            "Several inputs go in a tuple or dict of their own: ((a, b), targets)."
        )
    return Sample(*given) if len(given) > 1 else Sample(given[0], None)


def as_tensors(tree: Any, party: str) -> Any:
    """Tuples and dicts stay; each of their items becomes a tensor with a row for each example."""
    if isinstance(tree, Mapping):
        return {name: as_tensors(value, f"{party}, '{name}'") for name, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(as_tensors(value, party) for value in tree)
    if not isinstance(tree, Tensor):
        tree = _from_array(tree, party)
    if not tree.ndim:
        raise InputError(f"{party}: expected an array with a row for each example, not a single value")
    tensor = tree.detach().cpu()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    # torch can do next to nothing with these types.
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def common_length(tree: Any, party: str, *others: int) -> int:
    lengths = list(dict.fromkeys([*(tensor.shape[0] for tensor in tensors_in(tree)), *others]))
    if len(lengths) != 1:
        raise InputError(f"{party}: inputs and targets must have one row an example, but have {lengths} rows")
    return lengths[0]


def _from_array(values: Any, party: str) -> Tensor:
    if hasattr(values, "toarray"):  # scipy's sparse matrices
        values = values.toarray()
    elif hasattr(values, "columns"):
        for name, kind in values.dtypes.items():
            if kind.kind not in "biuf":
                raise InputError(f"{party}: column '{name}' is not numeric. data=table can encode it.")
        values = values.to_numpy(np.float64, na_value=np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{party}: the examples differ in shape. Pad them to one.") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{party}: inputs must be numbers, not {type(values).__name__} of {array.dtype}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
