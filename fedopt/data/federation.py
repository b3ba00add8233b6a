"""All the data of a simulated run, dealt out to clients."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedopt.core import seeds
from fedopt.core.errors import InputError, SettingsError
from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.holdout import held_out, sides, split_clients, split_local_test
from fedopt.data.partition import Natural, Partition
from fedopt.data.population import Population
from fedopt.data.source import DataSplits, Source


@dataclass(frozen=True)
class Federation:
    description: Description
    partition: Partition
    train: Population
    local_test: Population | None = None
    test: Examples | None = None
    validation: Examples | None = None
    labels: np.ndarray | None = None  # the class of each of `train.examples`, where there is one
    natural: bool = False  # whether the data has clients of its own, however it was dealt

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


def federate(
    source: Source, partition: Partition | None, seed: int, corpus: DataSplits | None = None
) -> Federation:
    """`corpus` is what `source.load` gives, where that is at hand. It is left unchanged."""
    run_seed, seed = seed, source.seed_or(seed)
    corpus = corpus or source.load(seed)
    if not len(corpus.train):
        raise InputError("no client has any training examples")
    description = _with_class_counts(corpus.description, corpus.labels)
    partition = (partition or Partition.model_validate({})).suited_to(corpus)
    if (own := corpus.local_test) is not None and not isinstance(partition, Natural):
        # The data's clients are dissolved, so what they held out becomes the server's.
        corpus = replace(corpus, test=corpus.test or own.examples.select(own.order), local_test=None)
    corpus, validation = _hold_back(_subset(corpus, source, seed), source, seed)
    # With local tests the data's seed draws the partition too: who holds an example decides its side.
    partition_seed = seed if partition.local_test else run_seed
    with seeds.seeded(seeds.derive(partition_seed, "partition")):  # a user's own may ignore its `rng`
        train = partition.population(corpus, seeds.generator(partition_seed, "partition"))
    if corpus.labels is not None and len(train.order) < len(corpus.train):
        description = _with_class_counts(description, corpus.labels[train.order])
    local_test = corpus.local_test
    if share := partition.local_test:
        if local_test is not None:
            raise SettingsError(
                "partition.local_test: these clients hold out test examples already. See data.test_fraction."
            )
        if corpus.keys is None:
            train, local_test = split_local_test(train, share, corpus.labels, seed)
        elif isinstance(partition, Natural):
            train, local_test = split_clients(train, share, source, seed, corpus.keys, "local test")
        else:  # a person's examples may have been dealt to several clients
            train, local_test = sides(
                train, held_out(corpus.keys[train.order], share, source, seed, "local test")
            )
        if not len(local_test.order):
            raise SettingsError("partition.local_test: the clients are too small to spare an example")
    natural = corpus.owners is not None
    return Federation(
        description, partition, train, local_test, corpus.test, validation, corpus.labels, natural
    )


def limit_test(test: Examples | None, source: Source, seed: int) -> Examples | None:
    if test is None or (source.test_examples or len(test)) >= len(test):
        return test
    return test.select(_draw(len(test), source.test_examples, seed, "test subset"))


def _with_class_counts(description: Description, labels: np.ndarray | None) -> Description:
    if labels is None:
        return description
    counts = np.bincount(labels, minlength=len(description.classes))
    return description.model_copy(update={"class_counts": tuple(counts.tolist())})


def _subset(corpus: DataSplits, source: Source, seed: int) -> DataSplits:
    if (source.train_examples or len(corpus.train)) < len(corpus.train):
        corpus = corpus.select(_draw(len(corpus.train), source.train_examples, seed, "train subset"))
    return replace(corpus, test=limit_test(corpus.test, source, seed))


def _hold_back(corpus: DataSplits, source: Source, seed: int) -> tuple[DataSplits, Examples | None]:
    if not (fraction := source.validation):
        return corpus, None
    total = len(corpus.train)
    if corpus.keys is None:
        held = _draw(total, round(total * fraction), seed, "validation")
    else:
        held = np.flatnonzero(held_out(corpus.keys, fraction, source, seed, "validation"))
    if not 0 < len(held) < total:
        raise SettingsError(f"data.validation: {fraction} of {total:,} examples leaves one side with none")
    return corpus.select(np.delete(np.arange(total), held)), corpus.train.select(held)


def _draw(total: int, count: int | None, seed: int, purpose: str) -> np.ndarray:
    return np.sort(seeds.generator(seed, purpose).permutation(total)[:count])
