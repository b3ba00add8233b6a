"""Between the `state_dict` that a plain ClientApp exchanges and a layout's flat vectors."""

from __future__ import annotations

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor, nn

from fedopt.core.errors import InputError
from fedopt.core.layout import Layout, Weights, real


class ArrayMap:
    """Which array holds which of a model's tensors. Frozen weights and unknown arrays are passed along."""

    def __init__(self, model: nn.Module, layout: Layout, initial: ArrayRecord) -> None:
        self._layout, self._initial = layout, dict(initial)
        self._tensors = model.state_dict(keep_vars=True)
        # A record made from a list of arrays has their positions as its keys.
        by_position = list(initial) == [str(place) for place in range(len(self._tensors))]
        keys = dict(zip(self._tensors, initial if by_position else self._tensors, strict=True))
        owners = {id(self._tensors[slot.name]): slot.name for slots in layout.groups for slot in slots}
        # A tied weight has one slot and several keys.
        self._names = {
            keys[name]: owners[id(tensor)]
            for name, tensor in self._tensors.items()
            if id(tensor) in owners and keys[name] in initial
        }
        if missing := sorted(set(owners.values()) - set(self._names.values())):
            raise InputError(
                f"the initial arrays lack the model's '{missing[0]}'. "
                "Pass ArrayRecord(model.state_dict()) of the model that the strategy was given."
            )

    def read(self, arrays: ArrayRecord, exact: bool = False) -> Weights:
        """Raises InputError for arrays that are not this model's. Unless `exact`, counters may be floats."""
        if unknown := [key for key in arrays if key not in self._initial]:
            raise InputError(f"the model has no array {unknown[0]!r:.80}")
        state: dict[str, Tensor] = {}
        for key, name in self._names.items():
            if key not in arrays:
                raise InputError(f"the array '{key}' is missing")
            like = self._tensors[name]
            try:
                tensor = torch.from_numpy(arrays[key].numpy())
            except Exception:  # numpy has many ways to fail on bytes that it did not write
                raise InputError(f"the array '{key}' cannot be read") from None
            fits = torch.can_cast(tensor.dtype, like.dtype) or not exact
            if tensor.shape != like.shape or tensor.is_complex() != like.is_complex() or not fits:
                raise InputError(
                    f"the array '{key}' is {list(tensor.shape)} {tensor.dtype}, "
                    f"not {list(like.shape)} {like.dtype}"
                )
            state.setdefault(name, tensor)
        return self._layout.flatten(state)

    def write(self, weights: Weights) -> ArrayRecord:
        views, arrays = self._layout.views(weights), dict(self._initial)
        for key, name in self._names.items():
            like = self._tensors[name]
            dtype = torch.float32 if like.dtype == torch.bfloat16 else like.dtype  # numpy has no bfloat16
            tensor = torch.empty(like.shape, dtype=dtype)
            real(tensor).copy_(views[name])
            arrays[key] = Array(tensor)
        return ArrayRecord(arrays)
