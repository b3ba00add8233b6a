"""Feature skew: every client sees its inputs through noise of its own strength."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedopt.core.errors import SettingsError
from fedopt.data.examples import Examples, Sample, map_tensors, tensors_in
from fedopt.data.partition import IID
from fedopt.data.population import Population
from fedopt.data.source import DataSplits

STARTS = 1 << 20


class Noise(IID, name="noise"):
    """Equal random shares; client i of n, from 1, gets Gaussian noise of deviation sigma * i / n."""

    sigma: PositiveFloat = 0.1

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        dealt = super().split(corpus, rng)
        inputs = tensors_in(corpus.train.take(torch.zeros(1, dtype=torch.int64)).inputs)
        if not (sizes := [tensor.numel() for tensor in inputs if tensor.is_floating_point()]):
            raise SettingsError("partition: noise needs inputs that are floats, and these are integers")
        deviations = np.empty(len(dealt.order))
        deviations[dealt.order] = self.sigma * (dealt.owners() + 1) / self.clients
        bank = rng.standard_normal(2 * STARTS + sum(sizes), np.float32)
        starts = rng.integers(STARTS, size=len(deviations))
        noisy = NoisyExamples(corpus.train, *map(torch.from_numpy, (deviations, starts, bank)))
        return replace(dealt, examples=noisy)


@dataclass(frozen=True)
class NoisyExamples(Examples):
    """An example's noise is a fixed stretch of one long draw, so no noisy copy of the data is kept."""

    clean: Examples
    deviations: Tensor
    starts: Tensor
    bank: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "uniform", self.clean.uniform)
        object.__setattr__(self, "forkable", self.clean.forkable)
        object.__setattr__(self, "stored_on", self.clean.stored_on)

    def __len__(self) -> int:
        return len(self.clean)

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        sample = self.clean.take(index, seed)
        index, bank = index.to(self.bank.device), self.bank
        starts, deviations = self.starts[index], self.deviations[index].unsqueeze(1)

        def add_noise(values: Tensor) -> Tensor:
            nonlocal bank
            if not values.is_floating_point():
                return values
            size = values[0].numel()
            noise, bank = bank.unfold(0, size, 1).index_select(0, starts), bank[size:]
            return values + noise.mul_(deviations).to(values.dtype).view(values.shape)

        return sample._replace(inputs=map_tensors(add_noise, sample.inputs))

    def to(self, device: torch.device, dtype: torch.dtype) -> Examples:
        return NoisyExamples(
            self.clean.to(device, dtype),
            self.deviations.to(device, self.bank.dtype),
            self.starts.to(device),
            self.bank.to(device),
        )
