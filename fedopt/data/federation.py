"""All the data of a simulated run, dealt out to clients."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedopt import seeds
from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.partition import IID, Natural, Partition
from fedopt.data.population import Population, grouped, offsets_of
from fedopt.data.source import Corpus, Source
from fedopt.errors import InputError, SettingsError


@dataclass(frozen=True)
class Federation:
    description: Description
    partition: Partition
    train: Population
    local_test: Population | None = None
    test: Examples | None = None
    validation: Examples | None = None
    labels: np.ndarray | None = None  # the class of each of `train.examples`, where there is one

    def to(self, device: torch.device, dtype: torch.dtype) -> Federation:
        train, local_test = self.train.to(device, dtype), self.local_test
        if local_test is not None:
            shared = local_test.examples is self.train.examples
            local_test = (
                replace(local_test, examples=train.examples) if shared else local_test.to(device, dtype)
            )
        return replace(
            self,
            train=train,
            local_test=local_test,
            test=None if self.test is None else self.test.to(device, dtype),
            validation=None if self.validation is None else self.validation.to(device, dtype),
        )


def federate(source: Source, partition: Partition | None, seed: int) -> Federation:
    corpus = source.load(seed)
    if not len(corpus.train):
        raise InputError("no client has any training examples")
    corpus, validation = _hold_back(_subset(corpus, source, seed), source.validation, seed)
    partition = partition or (IID() if corpus.owners is None else Natural())
    train = partition.split(corpus, seeds.generator(seed, "partition"))
    local_test = corpus.local_test if isinstance(partition, Natural) else None
    if partition.local_test:
        if local_test is not None:
            raise SettingsError("partition.local_test: the clients of this data have test examples already")
        train, local_test = split_local_test(train, partition.local_test, corpus.labels, seed)
    return Federation(
        corpus.description, partition, train, local_test, corpus.test, validation, corpus.labels
    )


def split_local_test(
    whole: Population, fraction: float, labels: np.ndarray | None, seed: int
) -> tuple[Population, Population]:
    """Each client's training and test examples, with the same mix of labels. One always stays to train on.

    A client's split depends on its own examples alone, so a site makes the same one as a simulation.
    """
    sizes, owners = np.diff(whole.offsets), whole.owners()
    place = np.arange(len(owners)) - whole.offsets[owners]
    own_seeds = seeds.client_seeds(seed, "local test", 0, whole.first + np.arange(len(whole)))
    lineup = grouped(seeds.scramble(own_seeds[owners], place) >> np.uint64(33))
    if labels is not None:
        lineup = lineup[grouped(labels[whole.order[lineup]])]
    lineup = lineup[grouped(owners[lineup])]
    # Evenly spaced picks from a line-up by class take the same share of every class.
    tested = np.minimum(np.rint(sizes * fraction).astype(np.int64), np.maximum(sizes - 1, 0))
    phase = (own_seeds % np.maximum(sizes, 1).astype(np.uint64)).astype(np.int64)
    held = np.empty(len(owners), bool)
    held[lineup] = (place * tested[owners] + phase[owners]) % sizes[owners] < tested[owners]
    if not held.any():
        raise SettingsError(f"partition.local_test: {fraction} of so few examples leaves none for testing")
    return (
        replace(whole, order=whole.order[~held], offsets=offsets_of(sizes - tested)),
        replace(whole, order=whole.order[held], offsets=offsets_of(tested)),
    )


def limit_test(test: Examples | None, source: Source, seed: int) -> Examples | None:
    if test is None or (source.test_examples or len(test)) >= len(test):
        return test
    return test.select(_draw(len(test), source.test_examples, seed, "test subset"))


def _subset(corpus: Corpus, source: Source, seed: int) -> Corpus:
    if (source.train_examples or len(corpus.train)) < len(corpus.train):
        corpus = corpus.select(_draw(len(corpus.train), source.train_examples, seed, "train subset"))
    return replace(corpus, test=limit_test(corpus.test, source, seed))


def _hold_back(corpus: Corpus, fraction: float, seed: int) -> tuple[Corpus, Examples | None]:
    if not fraction:
        return corpus, None
    total = len(corpus.train)
    if not 0 < (count := round(total * fraction)) < total:
        raise SettingsError(f"data.validation: {fraction} of {total:,} examples leaves one side with none")
    held = _draw(total, count, seed, "validation")
    return corpus.select(np.delete(np.arange(total), held)), corpus.train.select(held)


def _draw(total: int, count: int | None, seed: int, purpose: str) -> np.ndarray:
    return np.sort(seeds.generator(seed, purpose).permutation(total)[:count])
