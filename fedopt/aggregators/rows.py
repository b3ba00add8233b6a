"""A round's updates side by side: in memory, or in a temporary file when they exceed the budget."""

from __future__ import annotations

import functools
import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedopt.errors import RunError
from fedopt.messages import Tensors, Updates, weighted_sum

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate, Spread
    from fedopt.problem import Problem

# Numbers in one block of columns. On a CPU a block stays in the cache.
CPU_BLOCK, GPU_BLOCK = 1 << 18, 1 << 24
NARROWEST_BLOCK = 64
BLOCKS_IN_BUDGET = 16  # a stretch read from the file is at most this part of the budget
LONGEST_READ = 1 << 18  # bytes of one row: longer reads are no faster


class Rows:
    """One uploaded tensor of each client, as `[clients, columns]` of floats, read in blocks of columns.

    The blocks are the same wherever the rows lie, so the budget cannot change a bit of the result.
    """

    def __init__(self, like: Tensor, count: int, spread: Spread) -> None:
        """`like` is one client's tensor."""
        self.shape, self.columns, self.device = like.shape, like.numel(), like.device
        self.dtype = _held_as(like)
        self.count, self._spread = count, spread

    def put(self, places: list[int], rows: Tensor) -> None:
        raise NotImplementedError

    def whole(self) -> Tensor:
        """All rows as one tensor. Past the budget it is on the CPU, and the system pages it in and out."""
        raise NotImplementedError

    def _blocks(self, width: int) -> Iterator[Tensor]:
        raise NotImplementedError

    def _move(self, old: int, new: int) -> None:
        raise NotImplementedError

    def keep(self, places: list[int]) -> None:
        """Close the gaps left by clients that sent nothing. `places` must rise."""
        for new, old in enumerate(places):
            if new != old:
                self._move(old, new)
        self.count = len(places)

    def map(self, work: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """`work` on each block of columns, in order."""
        size = CPU_BLOCK if self.device.type == "cpu" else GPU_BLOCK
        return self._spread(
            work, self._blocks(max(1, size // self.count // NARROWEST_BLOCK) * NARROWEST_BLOCK)
        )

    def by_columns(self, work: Callable[[Tensor], Tensor]) -> Tensor:
        """One client's shape, from a value for each column of each block."""
        return torch.cat(list(self.map(work))).view(self.shape)

    def total(self, work: Callable[[Tensor], Tensor]) -> Tensor:
        """The sum of `work` over the blocks, in float64 on the CPU."""
        return functools.reduce(Tensor.add_, (part.double() for part in self.map(work))).cpu()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = weights.to(self.device, self.dtype)
        return self.by_columns(lambda block: weighted_sum(block, weights))

    def gram(self) -> Tensor:
        """All inner products of rows. float64 keeps both huge updates and small distances between them."""

        def products(block: Tensor) -> Tensor:
            block = block.double()
            return block @ block.T

        return self.total(products)


class _RowsInMemory(Rows):
    def __init__(self, like: Tensor, count: int, spread: Spread) -> None:
        super().__init__(like, count, spread)
        self._rows = torch.empty(count, self.columns, dtype=self.dtype, device=self.device)

    def put(self, places: list[int], rows: Tensor) -> None:
        self._rows.index_copy_(0, torch.tensor(places, device=self.device), rows)

    def whole(self) -> Tensor:
        return self._rows[: self.count]

    def _blocks(self, width: int) -> Iterator[Tensor]:
        return iter(self.whole().split(width, 1))

    def _move(self, old: int, new: int) -> None:
        self._rows[new] = self._rows[old]


class _RowsInFile(Rows):
    def __init__(self, like: Tensor, count: int, spread: Spread, budget: int) -> None:
        super().__init__(like, count, spread)
        self._budget = budget
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(count * self.columns * self.dtype.itemsize)

    def put(self, places: list[int], rows: Tensor) -> None:
        with _explained():
            for place, row in zip(places, rows.cpu().contiguous().numpy(), strict=True):
                self._seek(place, 0)
                self._file.write(row.data)
            self._file.flush()

    def whole(self) -> Tensor:
        mapped = np.memmap(self._file, np.uint8, "r+", shape=(self.count, self.columns * self.dtype.itemsize))
        return torch.from_numpy(mapped).view(self.dtype)

    def _move(self, old: int, new: int) -> None:
        self.put([new], self._read(range(old, old + 1), 0, self.columns))

    def _blocks(self, width: int) -> Iterator[Tensor]:
        longest = min(LONGEST_READ, self._budget // BLOCKS_IN_BUDGET // self.count) // self.dtype.itemsize
        stretch = max(1, longest // width) * width
        for start in range(0, self.columns, stretch):
            read = self._read(range(self.count), start, min(stretch, self.columns - start))
            yield from read.to(self.device).split(width, 1)

    def _read(self, places: range, start: int, columns: int) -> Tensor:
        rows = torch.empty(len(places), columns, dtype=self.dtype)
        for place, row in zip(places, rows.numpy(), strict=True):
            self._seek(place, start)
            self._file.readinto(row.data)
        return rows

    def _seek(self, place: int, column: int) -> None:
        self._file.seek((place * self.columns + column) * self.dtype.itemsize)


@dataclass(frozen=True)
class Cohort:
    """All of a round's updates, a row each, in client order."""

    clients: list[int]
    examples: Tensor  # as claimed
    tensors: dict[str, Rows]
    stats: Tensors
    problem: Problem


class Gathering:
    """The aggregation of a rule that needs all updates at once."""

    def __init__(
        self, rule: Callable[[Cohort], Aggregate], problem: Problem, clients: Sequence[int], spread: Spread
    ) -> None:
        self._rule, self._problem, self._spread = rule, problem, spread
        self._places = {client: place for place, client in enumerate(sorted(clients))}
        self._tensors: dict[str, Rows] = {}
        self._clients: list[int] = []
        self._examples: list[Tensor] = []
        self._stats: list[Tensors] = []

    def add(self, updates: Updates) -> None:
        if not self._tensors:
            self._make_room({name: rows[0] for name, rows in updates.tensors.items()})
        places = [self._places[client] for client in updates.clients]
        for name, rows in self._tensors.items():
            if rows.columns:
                rows.put(places, updates.tensors[name].reshape(len(places), -1).to(rows.dtype))
        self._clients += updates.clients
        self._examples.append(updates.examples)
        self._stats.append(updates.stats)

    def finish(self) -> Aggregate:
        clients, order = sorted(self._clients), torch.tensor(self._clients).argsort()
        tensors, self._tensors = self._tensors, {}
        for rows in tensors.values():
            rows.keep([self._places[client] for client in clients])
        stats = {name: torch.cat([own[name] for own in self._stats])[order] for name in self._stats[0]}
        return self._rule(Cohort(clients, torch.cat(self._examples)[order], tensors, stats, self._problem))

    def _make_room(self, upload: Tensors) -> None:
        count = len(self._places)
        left = budget = math.ceil(self._problem.config.gather_mib * 2**20)
        for name, like in upload.items():
            size = count * like.numel() * _held_as(like).itemsize
            if size <= left:
                self._tensors[name], left = _RowsInMemory(like, count, self._spread), left - size
            else:
                self._tensors[name] = _RowsInFile(like, count, self._spread, budget)


def _held_as(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.float64


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"the round's updates exceed gather_mib, and the temporary folder cannot take them "
            f"({error.strerror}). Raise gather_mib, or set TMPDIR to a disk with room"
        ) from None
