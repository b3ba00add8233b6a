"""Takes a DataLoader apart: its Dataset, the items that it reaches, its collate function and its sampler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data

from fedopt.core import seeds
from fedopt.core.errors import FedoptError, InputError, describe
from fedopt.data.examples import Sample, map_tensors, tensors_in
from fedopt.data.sampling import Sampling
from fedopt.data.structures import is_graph

MOST_STREAMED_ITEMS, MOST_STREAMED_BYTES = 1_000_000, 4 << 30
MEASURED_ITEMS = 1000  # later ones are taken to be as large, since measuring is slower than reading
MOST_DRAWS, MOST_IDLE_DRAWS = 50, 10  # for each item, in the search for those that a sampler reaches


class LoaderParts(NamedTuple):
    dataset: Any
    indices: np.ndarray
    collate: Callable[[list[Any]], Any] | None = None
    sampling: Sampling | None = None  # None: every item once an epoch


def take_apart(given: Any, party: str) -> LoaderParts:
    """A Dataset or a DataLoader. Streams are read into memory, since an epoch needs its length."""
    try:
        return _take_apart(given, party)
    except FedoptError:
        raise
    except Exception as error:
        raise InputError(f"{party}: reading its {type(given).__name__} failed: {describe(error)}") from error


def _take_apart(given: Any, party: str) -> LoaderParts:
    if not isinstance(loader := given, torch_data.DataLoader):
        if is_graph(given):
            given = [given]
        elif isinstance(given, torch_data.IterableDataset):
            given = _streamed(given, party)
        elif not hasattr(given, "__getitem__"):  # what a training loop would iterate over
            given = _unbatched(given, party)
        elif not hasattr(given, "__len__"):
            raise InputError(f"{party}: a Dataset needs __len__")
        return LoaderParts(given, np.arange(len(given)))
    sampler: Any = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    if loader.batch_sampler is None and not isinstance(sampler, torch_data.BatchSampler):
        return _take_apart(_unbatched(loader, party), party)
    stock = loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)
    collate = None if stock else loader.collate_fn
    if getattr(loader, "filter_per_worker", True) is False:  # PyTorch Geometric's node and link loaders
        collate = partial(_filtered, loader)
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return _take_apart(loader.dataset, party)._replace(collate=collate)
    batched = type(sampler) is not torch_data.BatchSampler
    size = len(loader.dataset)  # type: ignore[arg-type]
    indices, sampling = _reached(sampler if batched else sampler.sampler, batched, size)
    if len(indices) and not -size <= indices.min() <= indices.max() < size:
        raise InputError(f"{party}: its sampler gives indices beyond the Dataset's {size:,} items")
    return LoaderParts(loader.dataset, indices, collate, sampling)


def same_collate(one: Any, other: Any) -> bool:
    """Whether one can do the other's work. Loaders that are built in a loop each have their own."""
    if one is other:
        return True
    if inspect.isfunction(one) and inspect.isfunction(other):
        bound = any(own.__closure__ or own.__defaults__ or own.__kwdefaults__ for own in (one, other))
        return one.__code__ is other.__code__ and not bound
    if type(one) is type(other) and type(one).__module__ == "torch_geometric.loader.dataloader":
        return bool((one.follow_batch, one.exclude_keys) == (other.follow_batch, other.exclude_keys))
    return False


def _filtered(loader: Any, items: list[Any]) -> Any:
    return loader.filter_fn(loader.collate_fn(items))


def _reached(sampler: Any, batched: bool, size: int) -> tuple[np.ndarray, Sampling | None]:
    """The indices that a sampler gives, which are the client's examples. Clients may share a Dataset."""
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return np.arange(size), None
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return np.asarray(sampler.indices, np.int64), None
    sampling = Sampling(sampler, batched, MOST_DRAWS * size)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        if (sampler.weights < 0).any() or not sampler.weights.isfinite().all():
            raise ValueError("the sampler's weights must be finite and not negative")
        return np.flatnonzero(sampler.weights.cpu()), sampling
    first, second = sampling.one_pass(0), sampling.one_pass(1)
    reached, drawn, since_new = np.unique(first), len(first), 0
    sampling = Sampling(sampler, batched, max(size, min(len(first), 2 * size)))
    if len(reached) == len(first) and np.array_equal(reached, np.sort(second)):  # each of them once
        return (first, None) if np.array_equal(first, second) and not batched else (reached, sampling)
    # A random sampler may give only some in a pass, so passes go on until they bring nothing new.
    while since_new < MOST_IDLE_DRAWS * len(reached) and drawn < MOST_DRAWS * size:
        known, more = len(reached), sampling.one_pass(drawn)
        reached, count = np.union1d(reached, more), max(1, len(more))
        drawn, since_new = drawn + count, since_new + count if len(reached) == known else 0
    return reached, sampling


def _streamed(stream: Iterable[Any], party: str) -> list[Any]:
    items, size = [], 0
    with seeds.seeded(0):
        for item in stream:
            items.append(item)
            size += _bytes_of(item) if len(items) <= MEASURED_ITEMS else size // (len(items) - 1)
            if len(items) > MOST_STREAMED_ITEMS or size > MOST_STREAMED_BYTES:
                raise InputError(
                    f"{party}: a stream is read into memory, and this one goes on beyond the limit of "
                    f"{MOST_STREAMED_ITEMS:,} items or {MOST_STREAMED_BYTES >> 30} GiB. "
                    "Give a Dataset with __len__ and __getitem__."
                )
    return items


def _bytes_of(item: Any) -> int:
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else [item]
    return sum(
        own.nbytes if isinstance(own, np.ndarray) else sum(t.nbytes for t in tensors_in(Sample(own, None)))
        for own in parts
    )


def _unbatched(batches: Iterable[Any], party: str) -> Any:
    """The examples in a stream of ready batches, as a Dataset."""
    items: list[Any] = []
    for batch in _streamed(batches, party):
        batch = torch_data.default_convert(batch)
        lengths = {tensor.shape[:1] for tensor in tensors_in(batch)}
        if len(lengths) != 1 or lengths == {()}:
            raise InputError(
                f"{party}: it gives ready batches, whose tensors must each have a row for each example. "
                "Give the Dataset, or a DataLoader with a batch_size and your collate_fn."
            )
        batch = tuple(batch) if isinstance(batch, list) else batch
        items += (
            map_tensors(partial(torch.select, dim=0, index=row), batch) for row in range(*lengths.pop())
        )
    return items
