"""All the data of a simulated run, split among its clients."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedopt.core import seeds
from fedopt.core.errors import InputError, SettingsError
from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.holdout import held_out, split_by_mask, split_clients, split_local_test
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
    natural: bool = False  # whether the data has clients of its own, whatever the partition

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
    source: Source, partition: Partition | None, seed: int, data: DataSplits | None = None
) -> Federation:
    """Load the data, hold out validation and test examples, and partition the rest.

    Args:
        source: the run's `data`.
        partition: the run's `partition`; None for `auto`.
        seed: the run's seed.
        data: what `source.load` gives, if it is already loaded. It is left unchanged.
    """
    run_seed, seed = seed, source.seed_or(seed)
    data = data or source.load(seed)
    if not len(data.train):
        raise InputError("no client has any training examples")
    description = _with_class_counts(data.description, data.labels)
    partition = (partition or Partition.model_validate({})).suited_to(data)
    if (own := data.local_test) is not None and not isinstance(partition, Natural):
        # The data's own clients are pooled, so their test examples become the server's.
        data = replace(data, test=data.test or own.examples.select(own.order), local_test=None)
    data, validation = _split_validation(_subset(data, source, seed), source, seed)
    # With local tests the data's seed draws the partition too: who holds an example decides its side.
    partition_seed = seed if partition.local_test else run_seed
    with seeds.seeded(seeds.derive(partition_seed, "partition")):  # a user's own may ignore its `rng`
        train = partition.population(data, seeds.generator(partition_seed, "partition"))
    if data.labels is not None and len(train.order) < len(data.train):
        description = _with_class_counts(description, data.labels[train.order])
    local_test = data.local_test
    if share := partition.local_test:
        if local_test is not None:
            raise SettingsError(
                "partition.local_test: these clients hold out test examples already. See data.test_fraction."
            )
        if data.keys is None:
            train, local_test = split_local_test(train, share, data.labels, seed)
        elif isinstance(partition, Natural):
            train, local_test = split_clients(train, share, source, seed, data.keys, "local test")
        else:  # a person's examples may have gone to several clients
            train, local_test = split_by_mask(
                train, held_out(data.keys[train.order], share, source, seed, "local test")
            )
        if not len(local_test.order):
            raise SettingsError("partition.local_test: the clients are too small to spare an example")
    natural = data.owners is not None
    return Federation(description, partition, train, local_test, data.test, validation, data.labels, natural)


def limit_test(test: Examples | None, source: Source, seed: int) -> Examples | None:
    """At most `data.test_examples` of them."""
    if test is None or (source.test_examples or len(test)) >= len(test):
        return test
    return test.select(_sample_rows(len(test), source.test_examples, seed, "test subset"))


def _with_class_counts(description: Description, labels: np.ndarray | None) -> Description:
    if labels is None:
        return description
    counts = np.bincount(labels, minlength=len(description.classes))
    return description.model_copy(update={"class_counts": tuple(counts.tolist())})


def _subset(data: DataSplits, source: Source, seed: int) -> DataSplits:
    if (source.train_examples or len(data.train)) < len(data.train):
        data = data.select(_sample_rows(len(data.train), source.train_examples, seed, "train subset"))
    return replace(data, test=limit_test(data.test, source, seed))


def _split_validation(data: DataSplits, source: Source, seed: int) -> tuple[DataSplits, Examples | None]:
    if not (fraction := source.validation):
        return data, None
    total = len(data.train)
    if data.keys is None:
        held = _sample_rows(total, round(total * fraction), seed, "validation")
    else:
        held = np.flatnonzero(held_out(data.keys, fraction, source, seed, "validation"))
    if not 0 < len(held) < total:
        raise SettingsError(f"data.validation: {fraction} of {total:,} examples leaves one side with none")
    return data.select(np.delete(np.arange(total), held)), data.train.select(held)


def _sample_rows(total: int, count: int | None, seed: int, purpose: str) -> np.ndarray:
    return np.sort(seeds.generator(seed, purpose).permutation(total)[:count])
