"""Reads torch Datasets, an item at a time unless they are tensors underneath."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from fedopt.core import seeds
from fedopt.core.errors import FedoptError, InputError, describe
from fedopt.data.examples import IGNORED, Examples, Sample, map_tensors, tensors_in
from fedopt.data.reading.arrays import unpack
from fedopt.data.reading.records import Records, infer_schema, read_targets
from fedopt.data.reading.site_schema import Task

PROBED, SCAN_BATCH = 8, 256


def is_dataset(given: Any) -> bool:
    if isinstance(given, torch_data.Dataset | torch_data.DataLoader):
        return True
    if isinstance(given, list):  # of (input, target) items, rather than [inputs, targets]
        return bool(given) and all(isinstance(item, tuple | Mapping) for item in (given[0], given[-1]))
    plain = isinstance(given, tuple | Mapping | str | bytes) or hasattr(given, "ndim")
    return not plain and hasattr(given, "__getitem__") and hasattr(given, "__len__")


@dataclass(frozen=True)
class DatasetExamples(Examples):
    dataset: Any
    rows: np.ndarray
    party: str
    collate: Callable[[list[Any]], Any] | None = None
    task: Task = "raw"
    next_token: bool = False

    @classmethod
    def of(cls, given: Any, party: str) -> DatasetExamples:
        """Unwraps DataLoaders and Subsets. Of a loader, only the choice of items and `collate_fn` count."""
        collate = None
        if isinstance(loader := given, torch_data.DataLoader):
            given = loader.dataset
            collate = None if loader.collate_fn is torch_data.default_collate else loader.collate_fn
            if not isinstance(given, torch_data.IterableDataset):
                given = torch_data.Subset(given, _sampled(loader, party))
        if isinstance(given, torch_data.IterableDataset) or not hasattr(given, "__len__"):
            raise InputError(f"{party}: a Dataset needs __len__ and __getitem__. Wrap a stream in list().")
        rows = np.arange(len(given))
        while type(given) is torch_data.Subset:
            rows, given = np.asarray(given.indices, np.int64)[rows], given.dataset
        if len(rows) and not -len(given) <= rows.min() <= rows.max() < len(given):
            raise InputError(f"{party}: its Subset has indices beyond the Dataset's {len(given):,} items")
        return cls(given, rows % max(1, len(given)), party, collate)

    @cached_property
    def forkable(self) -> bool:
        """Users' code may keep a file or a connection open, unless they say otherwise."""
        loader = getattr(self.dataset, "loader", self.dataset)
        stock = self._is_torchvisions() and getattr(loader, "__module__", "").startswith("torchvision.")
        known = not self.collate and (stock or type(self.dataset) is list)
        return bool(getattr(self.dataset, "forkable", known))

    def _is_torchvisions(self) -> bool:
        owner = next(kind for kind in type(self.dataset).__mro__ if "__getitem__" in vars(kind))
        return owner.__module__.startswith("torchvision.")

    def tensors(self) -> Sample | None:
        """A TensorDataset's tensors, which are quicker to read than its items. None for other Datasets."""
        if type(self.dataset) is not torch_data.TensorDataset or self.collate:
            return None
        whole = np.array_equal(self.rows, np.arange(len(self.dataset)))
        return _split_item([t if whole else t[torch.from_numpy(self.rows)] for t in self.dataset.tensors])

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        inputs, targets, _ = self.read(index.cpu().numpy(), seed)
        if isinstance(targets, Tensor) and self.task != "raw":
            targets = torch.from_numpy(read_targets(targets, self.task, self.party))
        elif isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.is_complex()):
            targets = targets.long()
        if self.next_token:
            targets = shifted(targets)
        return Sample(inputs, torch.zeros(len(index)) if targets is None else targets)

    def read(self, index: np.ndarray, seed: int | None = None) -> Sample:
        # A Dataset's transforms cannot be switched off, so without a seed they get a fixed one.
        with seeds.seeded(seed or 0):
            try:
                items = [self.dataset[row] for row in self.rows[index].tolist()]
                batch = (self.collate or _collate)(items)
            except FedoptError as error:
                raise InputError(f"{self.party}: {error}") from error
            except Exception as error:
                raise InputError(f"{self.party}: reading its Dataset failed: {describe(error)}") from error
        inputs, targets, _ = _split_item(batch)
        if isinstance(inputs, Mapping):  # names and other notes about an example are no input
            inputs = {key: value for key, value in inputs.items() if tensors_in(value)}
        if not tensors_in(inputs):
            raise InputError(f"{self.party}: its Dataset must give tensors or arrays as inputs")
        return Sample(map_tensors(Tensor.detach, inputs), targets)

    def records(self, task: Task) -> Records:
        """Reads a few items, and every label unless the Dataset lists them."""
        probed = np.unique(np.linspace(0, len(self) - 1, PROBED).astype(np.int64))
        inputs, targets, _ = self.read(probed)
        lazy = replace(
            self, task=task, next_token=task == "classification" and repeats_tokens(inputs, targets)
        )
        if targets is None or (tensors_in(targets) and not isinstance(targets, Tensor)):
            return Records(self.party, lazy, infer_schema(None, task, self.party, inputs), None)
        seen = read_targets(targets, task, self.party)
        schema = infer_schema(seen, task, self.party, inputs)
        if not schema.labels:
            return Records(self.party, lazy, schema, None)
        every = None if schema.tokens else self._listed_labels(probed, seen, task)
        if every is None:
            pieces, tokens = [], schema.tokens
            for index in np.split(np.arange(len(self)), range(SCAN_BATCH, len(self), SCAN_BATCH)):
                inputs, targets, _ = self.read(index)
                labels = read_targets(targets, task, self.party)
                tokens = max(tokens, infer_schema(None, task, self.party, inputs).tokens)
                pieces.append(np.array([labels.max()]) if schema.target_shape else labels)
            every, schema = np.concatenate(pieces), schema.model_copy(update={"tokens": tokens})
        if schema.target_shape:
            return Records(
                self.party, lazy, schema.model_copy(update={"labels": (max(0, int(every.max())),)}), None
            )
        found = infer_schema(every, task, self.party).labels
        return Records(
            self.party, lazy, schema.model_copy(update={"labels": found}), every, has_own_labels=True
        )

    def _listed_labels(self, probed: np.ndarray, seen: np.ndarray, task: Task) -> np.ndarray | None:
        """torchvision's `targets`, which saves decoding every picture. None unless they match the items."""
        listed = getattr(self.dataset, "targets", None)
        changed = self.collate or getattr(self.dataset, "target_transform", None)
        if listed is None or changed or not self._is_torchvisions():
            return None
        labels = read_targets(listed, task, self.party)[self.rows]
        return labels if np.array_equal(labels[probed], seen) else None


def repeats_tokens(inputs: Any, targets: Any) -> bool:
    """Whether labels are the `input_ids` again: transformers' way of asking for the next token.

    Such a model lines them up itself when it computes the loss, but not when a loss is named.
    """
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    if not (isinstance(ids, Tensor) and isinstance(targets, Tensor) and ids.shape == targets.shape):
        return False
    return bool(((ids == targets) | (targets == IGNORED)).all() and (ids == targets).any())


def shifted(labels: Tensor) -> Tensor:
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _split_item(batch: Any) -> Sample:
    """The last of a tuple is the target, and all before it are inputs."""
    if isinstance(batch, tuple | list) and len(batch) > 2:
        return Sample(tuple(batch[:-1]), batch[-1])
    return unpack(batch, "")


def _collate(items: list[Any], depth: int = 0) -> Any:
    """As torch's default, but a list of numbers within an item is one tensor."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _collate([item[key] for item in items], depth + 1) for key in first}
    numbers = isinstance(first, list) and depth and not (first and isinstance(first[0], Tensor | np.ndarray))
    if isinstance(first, tuple | list) and not numbers:
        return tuple(_collate(list(column), depth + 1) for column in zip(*items, strict=True))
    if isinstance(first, str) or first is None:
        return None if first is None else np.array(items)
    if not isinstance(first, Tensor | np.ndarray | np.generic | int | float | list):
        raise InputError(
            f"its Dataset gives a {type(first).__name__}. Add a transform that makes a tensor of it."
        )
    if len(shapes := {tuple(np.shape(item)) for item in items}) > 1:
        raise InputError(
            f"its examples differ in shape ({list(min(shapes))} and {list(max(shapes))}). Pad them, or give "
            "a DataLoader whose collate_fn does."
        )
    if isinstance(first, Tensor):
        return torch.stack(items)
    array = np.array(items)
    return array if array.dtype.kind == "U" else torch.from_numpy(array)


def _sampled(loader: torch_data.DataLoader[Any], party: str) -> Any:
    sampler = loader.sampler
    if loader.batch_size is not None and isinstance(sampler, torch_data.SubsetRandomSampler):
        return sampler.indices
    if loader.batch_size is not None and type(sampler) in (
        torch_data.SequentialSampler,
        torch_data.RandomSampler,
    ):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    raise InputError(f"{party}: fedopt draws the batches itself, so give a DataLoader no sampler of your own")
