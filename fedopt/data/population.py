"""The clients of a run, and the examples that each holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fedopt.data.examples import Examples
from fedopt.data.keys import people_in


@dataclass(frozen=True)
class Population:
    """Client `first + i` holds `examples[order[offsets[i]:offsets[i + 1]]]`.

    A simulation has every client here. A deployed site has only itself, with its number as `first`.
    """

    examples: Examples
    order: np.ndarray
    offsets: np.ndarray
    names: Sequence[str] | None = None
    first: int = 0
    people: np.ndarray | None = None  # a key for each of `examples`, equal for one person's; None: not known

    @classmethod
    def single(cls, examples: Examples, name: str = "", number: int = 0) -> Population:
        """One client that holds all of `examples`."""
        return cls(examples, np.arange(len(examples)), np.array([0, len(examples)]), [name], number)

    @classmethod
    def by_owner(cls, examples: Examples, owners: np.ndarray, names: Sequence[str]) -> Population:
        """From a client number for each example."""
        return cls(
            examples, stable_argsort(owners), offsets_of(np.bincount(owners, minlength=len(names))), names
        )

    def with_people(self, keys: np.ndarray | None) -> Population:
        """`keys` are those of `examples`. Hashes of their content name no people."""
        return replace(self, people=people_in(keys))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def name(self, client: int) -> str:
        return str(client) if self.names is None else self.names[client - self.first]

    def starts(self, clients: np.ndarray) -> np.ndarray:
        return np.asarray(self.offsets[clients - self.first])

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return np.asarray(self.starts(clients + 1) - self.starts(clients))

    def share(self, client: int) -> np.ndarray:
        place = client - self.first
        return self.order[self.offsets[place] : self.offsets[place + 1]]

    def owners(self) -> np.ndarray:
        """The client, counted from `first`, at each position of `order`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def only(self, client: int) -> Population:
        """One client, without the others' examples."""
        share = self.share(client)
        offsets, names = np.array([0, len(share)]), [self.name(client)]
        return Population(self.examples.keep(share), share, offsets, names, client, self.people)

    def to(self, device: torch.device, dtype: torch.dtype) -> Population:
        return replace(self, examples=self.examples.to(device, dtype))


class ClientSplits(NamedTuple):
    """The same clients' training, test and validation examples."""

    train: Population
    test: Population | None = None
    validation: Population | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> ClientSplits:
        """Examples that several splits share are moved once."""
        distinct = {id(split.examples): split.examples for split in self if split is not None}
        moved = {key: examples.to(device, dtype) for key, examples in distinct.items()}
        splits: list[Any] = [
            None if split is None else replace(split, examples=moved[id(split.examples)]) for split in self
        ]
        return ClientSplits(*splits)

    def only(self, client: int) -> ClientSplits:
        """One client, without the others' examples."""
        splits: list[Any] = [None if split is None else split.only(client) for split in self]
        return ClientSplits(*splits)


class Numbered(Sequence[str]):
    """The names "0", "1" and so on, without a string for each of a million clients."""

    def __init__(self, count: int) -> None:
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index]
        return list(map(str, found)) if isinstance(found, range) else str(found)


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


def stable_argsort(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of integers below 2**31. Packing each with its index lets numpy use its SIMD sort."""
    packed = keys.astype(np.int64) << 32 | np.arange(len(keys))
    packed.sort()
    return np.asarray(packed & 0xFFFFFFFF)
