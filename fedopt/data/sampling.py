"""Lets a DataLoader's sampler choose the examples of each epoch."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from fedopt.core import seeds
from fedopt.core.errors import InputError
from fedopt.data.examples import Examples, Sample, Wrapped

MOST_IDLE_PASSES = 100


@dataclass(frozen=True)
class Sampling:
    """A loader's sampler. A pass that goes on beyond `longest` indices is cut."""

    sampler: Any
    batched: bool  # whether it gives lists of indices
    longest: int

    def one_pass(self, seed: int) -> np.ndarray:
        with seeds.seeded(seed):
            drawn = iter(_reseeded(self.sampler, seed))
            return np.fromiter(
                islice(chain.from_iterable(drawn) if self.batched else drawn, self.longest), np.int64
            )

    def epoch(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """As many places in `indices` as it has. Other indices, such as those held out, are passed over."""
        count, sampler = len(indices), self.sampler
        if type(sampler).__iter__ is WeightedRandomSampler.__iter__ and sampler.replacement:
            weights = sampler.weights.cpu().numpy()[indices]
            return np.random.default_rng(seed).choice(count, count, p=weights / weights.sum())
        order, places, idle = np.argsort(indices), np.arange(0), 0
        while len(places) < count:
            drawn = self.one_pass(seed := seeds.derive(seed, "sampler"))
            found = order[np.searchsorted(indices, drawn, sorter=order).clip(max=count - 1)]
            found = found[indices[found] == drawn]
            if (idle := 0 if len(found) else idle + 1) > MOST_IDLE_PASSES:
                raise InputError("the DataLoader's sampler gives none of this client's examples")
            places = np.concatenate([places, found])
        return places[:count]


class Sampled(Wrapped):
    """Row i came from a loader with `samplings[loaders[i]]`, which knows it as `indices[i]`."""

    def __init__(
        self, source: Examples, samplings: Sequence[Sampling | None], loaders: np.ndarray, indices: np.ndarray
    ) -> None:
        super().__init__(source)
        self._samplings, self._loaders, self._indices, self.sampled = samplings, loaders, indices, True
        self.forkable = source.forkable and all(
            type(own.sampler).__module__.startswith("torch.") for own in samplings if own
        )

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        return self._source.take(index, seed)

    def epoch(self, rows: np.ndarray, seed: int) -> np.ndarray | None:
        loaders, places = self._loaders[rows], np.arange(len(rows))
        distinct = np.unique(loaders).tolist()
        for loader in distinct:
            if (sampling := self._samplings[loader]) is not None:
                own = np.flatnonzero(loaders == loader)
                places[own] = own[
                    sampling.epoch(self._indices[rows[own]], seeds.derive(seed, "loader", loader))
                ]
        if len(distinct) > 1:  # clients' examples were pooled, and each loader has drawn its share
            return np.random.default_rng(seed).permutation(places)
        return None if self._samplings[distinct[0]] is None else places

    def to(self, device: torch.device, dtype: torch.dtype) -> Examples:
        return Sampled(self._source.to(device, dtype), self._samplings, self._loaders, self._indices)

    def select(self, rows: np.ndarray) -> Examples:
        return Sampled(self._source.select(rows), self._samplings, self._loaders[rows], self._indices[rows])


def _reseeded(sampler: Any, seed: int) -> Any:
    """A copy whose own generators follow from `seed`, so that a resumed run or a worker draws the same."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    sampler = copy.copy(sampler)
    for name, value in vars(sampler).items():
        if isinstance(value, torch.Generator):
            vars(sampler)[name] = torch.Generator().manual_seed(seed)
        elif isinstance(value, np.random.Generator):
            vars(sampler)[name] = np.random.default_rng(seed)
        elif isinstance(value, np.random.RandomState):
            vars(sampler)[name] = np.random.RandomState(seed % 2**32)
        elif isinstance(value, random.Random):
            vars(sampler)[name] = random.Random(seed)
        elif isinstance(value, torch.utils.data.Sampler):
            vars(sampler)[name] = _reseeded(value, seed)
    return sampler
