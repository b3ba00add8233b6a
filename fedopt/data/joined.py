"""Several collections of examples as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.data.examples import Examples, Sample, TensorExamples, map_tensors
from fedopt.data.population import grouped, offsets_of


def join(parts: Sequence[Examples], alike: bool = False) -> Examples:
    """Tensors of one form are concatenated, for speed. `alike` promises that lazy parts share a form."""
    if len(parts) == 1:
        return parts[0]
    wholes = [part.whole for part in parts if isinstance(part, TensorExamples)]
    if len(wholes) == len(parts) and all(form(whole) == form(wholes[0]) for whole in wholes):
        return TensorExamples(concatenate(wholes))
    return _Joined(parts, alike and all(part.uniform for part in parts))


def form(sample: Sample) -> Any:
    """What samples must share to be concatenated."""
    return tuple(sample.map(lambda tensor: (*tensor.shape[1:], tensor.is_floating_point())))


def concatenate(samples: Sequence[Sample]) -> Sample:
    return Sample(*map_tensors(_end_to_end, *samples))


def _end_to_end(*tensors: Tensor) -> Tensor:
    """Consecutive slices of one tensor, as `x.split(600)` gives, are joined without a copy."""
    first = tensors[0]
    row = first.shape[1:].numel()
    if first.stride(0) != row:
        return torch.cat(tensors)
    home = (first.untyped_storage().data_ptr(), first.dtype, first.stride())
    offset = first.storage_offset()
    for tensor in tensors:
        if (tensor.untyped_storage().data_ptr(), tensor.dtype, tensor.stride()) != home:
            return torch.cat(tensors)
        if tensor.storage_offset() != offset or tensor.is_conj() or tensor.is_neg():
            return torch.cat(tensors)
        offset += len(tensor) * row
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


class _Joined(Examples):
    def __init__(self, parts: Sequence[Examples], uniform: bool) -> None:
        self._parts, self.uniform = parts, uniform
        self.forkable = all(part.forkable for part in parts)
        self._offsets = offsets_of(np.array([len(part) for part in parts]))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        rows = index.cpu().numpy()
        homes = np.searchsorted(self._offsets, rows, side="right") - 1
        samples = [
            self._parts[home].take(torch.from_numpy(rows[homes == home] - self._offsets[home]), seed)
            for home in np.unique(homes)
        ]
        if len(samples) == 1:
            return samples[0]
        if any(form(sample) != form(samples[0]) for sample in samples):
            raise InputError(
                "clients' examples differ in shape, so they cannot share a batch, as data.validation and any "
                "partition but natural would have them do. Pad them to one shape."
            )
        back = torch.from_numpy(np.argsort(grouped(homes)))
        return concatenate(samples).map(lambda tensor: tensor[back])
