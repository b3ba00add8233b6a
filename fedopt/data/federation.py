"""All the data of a simulated run, dealt out to clients."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fedopt import seeds
from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.partition import IID, Natural, Partition
from fedopt.data.population import Population
from fedopt.data.source import Source


@dataclass(frozen=True)
class Federation:
    description: Description
    partition: Partition
    train: Population
    local_test: Population | None = None
    test: Examples | None = None
    validation: Examples | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> Federation:
        return Federation(
            self.description,
            self.partition,
            self.train.to(device, dtype),
            None if self.local_test is None else self.local_test.to(device, dtype),
            None if self.test is None else self.test.to(device, dtype),
            None if self.validation is None else self.validation.to(device, dtype),
        )


def federate(source: Source, partition: Partition | None, seed: int) -> Federation:
    corpus = source.load(seed)
    partition = partition or (IID() if corpus.owners is None else Natural())
    train = partition.split(corpus, seeds.generator(seed, "partition"))
    return Federation(corpus.description, partition, train, test=corpus.test)
