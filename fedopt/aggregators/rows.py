"""A round's updates side by side: in memory, or in a temporary file when they exceed the budget."""

from __future__ import annotations

import functools
import math
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.problem import Problem
from fedopt.core.devices import as_float64
from fedopt.core.errors import RunError
from fedopt.core.messages import Tensors, Updates
from fedopt.core.threads import ParallelMap

# Numbers in one block of columns. On a CPU a block stays in the cache.
CPU_BLOCK, GPU_BLOCK = 1 << 20, 1 << 24
ALIGNMENT = 64  # columns
BLOCKS_AT_ONCE = 16  # whose views are made in one call
READS_IN_BUDGET = 16  # a stretch read from the file is at most this part of the budget
LONGEST_READ = 1 << 17  # bytes of one row: longer reads are no faster


class Rows(ABC):
    """One uploaded tensor of each client, as `[clients, columns]` of floats in client order.

    The arithmetic is the same wherever the rows lie, so the budget cannot change a bit of the result.
    """

    def __init__(self, like: Tensor, parallel_map: ParallelMap) -> None:
        """`like` is one client's tensor."""
        self.shape, self.columns, self.device = like.shape, like.numel(), like.device
        self.dtype = _held_as(like)
        self._parallel_map = parallel_map

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def put(self, clients: list[int], rows: Tensor) -> None: ...

    @abstractmethod
    def whole(self) -> Tensor:
        """A copy of all rows. Past the budget it is a file, which the system pages in and out of the CPU."""

    @abstractmethod
    def _each(self) -> Iterator[Tensor]: ...

    @abstractmethod
    def _blocks(self, width: int) -> Iterator[Callable[[], Tensor]]:
        """For each block of columns, a way for any thread to copy it together."""

    def map(self, work: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """`work` on each block of columns, in order. It may overwrite its block."""
        size = CPU_BLOCK if self.device.type == "cpu" else GPU_BLOCK
        width = max(1, size // self.count // ALIGNMENT) * ALIGNMENT
        parallel_map = self._parallel_map if self.columns > width else map
        return parallel_map(lambda block: work(block()), self._blocks(width))

    def by_columns(self, work: Callable[[Tensor], Tensor]) -> Tensor:
        """One client's shape, from a value for each column of each block."""
        whole, start = torch.empty(self.columns, dtype=self.dtype, device=self.device), 0
        for part in self.map(work):
            whole[start : start + len(part)] = part
            start += len(part)
        return whole.view(self.shape)

    def total(self, work: Callable[[Tensor], Tensor]) -> Tensor:
        """The sum of `work` over the blocks, in float64 on the CPU."""
        return functools.reduce(Tensor.add_, (as_float64(part) for part in self.map(work))).cpu()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = torch.zeros(self.columns, dtype=self.dtype, device=self.device)
        if self.columns:
            for row, weight in zip(self._each(), weights.tolist(), strict=True):
                if weight:
                    total.add_(row.to(self.device), alpha=weight)
        return total.view(self.shape)


class _RowsInMemory(Rows):
    """Holds on to the replies themselves: copying them together would take longer than most rules."""

    def __init__(self, like: Tensor, parallel_map: ParallelMap) -> None:
        super().__init__(like, parallel_map)
        self._stacks: dict[tuple[int, ...], Tensor] = {}  # by their clients

    @property
    def count(self) -> int:
        return sum(map(len, self._stacks))

    def put(self, clients: list[int], rows: Tensor) -> None:
        self._stacks[tuple(clients)] = rows

    def whole(self) -> Tensor:
        return torch.stack(list(self._each()))

    def _each(self) -> Iterator[Tensor]:
        rows = dict(zip(chain(*self._stacks), chain(*self._stacks.values()), strict=True))
        return (rows[client] for client in sorted(rows))

    def _blocks(self, width: int) -> Iterator[Callable[[], Tensor]]:
        groups = sorted(self._stacks)
        clients = list(chain(*groups))
        order = None if clients == sorted(clients) else torch.tensor(clients, device=self.device).argsort()

        def joined(parts: tuple[Tensor, ...]) -> Tensor:
            return torch.cat(parts) if order is None else torch.cat(parts).index_select(0, order)

        for start in range(0, self.columns, width * BLOCKS_AT_ONCE):
            stretches = (self._stacks[group][:, start : start + width * BLOCKS_AT_ONCE] for group in groups)
            for parts in zip(*(stretch.split(width, 1) for stretch in stretches), strict=True):
                yield functools.partial(joined, parts)


class _RowsInFile(Rows):
    def __init__(self, like: Tensor, parallel_map: ParallelMap, budget: int) -> None:
        super().__init__(like, parallel_map)
        self._budget = budget
        self._offsets: dict[int, int] = {}
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def count(self) -> int:
        return len(self._offsets)

    def put(self, clients: list[int], rows: Tensor) -> None:
        with _explained():
            for client, row in zip(clients, rows.cpu().contiguous().numpy(), strict=True):
                self._offsets[client] = self._file.seek(0, os.SEEK_END)
                self._file.write(row.data)
            self._file.flush()

    def whole(self) -> Tensor:
        with _explained(), tempfile.TemporaryFile() as ordered:
            ordered.writelines(row.numpy().data for row in self._each())
            mapped = np.memmap(ordered, np.uint8, "r+")
        return torch.from_numpy(mapped).view(self.dtype).view(self.count, self.columns)

    def _each(self) -> Iterator[Tensor]:
        return (self._read([client], 0, self.columns)[0] for client in sorted(self._offsets))

    def _blocks(self, width: int) -> Iterator[Callable[[], Tensor]]:
        longest = min(LONGEST_READ, self._budget // READS_IN_BUDGET // self.count) // self.dtype.itemsize
        stretch = max(1, longest // width) * width
        for start in range(0, self.columns, stretch):
            read = self._read(sorted(self._offsets), start, min(stretch, self.columns - start))
            yield from (block.contiguous for block in read.to(self.device).split(width, 1))

    def _read(self, clients: list[int], start: int, columns: int) -> Tensor:
        rows = torch.empty(len(clients), columns, dtype=self.dtype)
        for client, row in zip(clients, rows.numpy(), strict=True):
            self._file.seek(self._offsets[client] + start * self.dtype.itemsize)
            self._file.readinto(row.data)
        return rows


@dataclass(frozen=True)
class Aggregate:
    tensors: Tensors  # each uploaded field, without the client axis
    clients: list[int]
    examples: Tensor  # [clients]
    shares: Tensor | None = None  # [clients], where `delta` is the sum of the updates times these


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
        self,
        rule: Callable[[Cohort], Aggregate],
        problem: Problem,
        clients: Sequence[int],
        parallel_map: ParallelMap,
        memory_mib: float,
    ) -> None:
        self._budget = math.ceil(memory_mib * 2**20)
        self._rule, self._problem, self._parallel_map = rule, problem, parallel_map
        self._expected = len(clients)
        self._tensors: dict[str, Rows] = {}
        self._clients: list[int] = []
        self._examples: list[int] = []
        self._stats: dict[str, list[float]] = {}

    def add(self, updates: Updates) -> None:
        if not self._tensors:
            self._make_room({name: rows[0] for name, rows in updates.tensors.items()})
        for name, rows in self._tensors.items():
            rows.put(updates.clients, updates.tensors[name].unsqueeze(-1).flatten(1).to(rows.dtype))
        self._clients += updates.clients
        self._examples += updates.examples.tolist()
        for name, values in updates.stats.items():
            self._stats.setdefault(name, []).extend(values.tolist())

    def finish(self) -> Aggregate:
        clients, order = sorted(self._clients), torch.tensor(self._clients).argsort()
        tensors, self._tensors = self._tensors, {}
        stats = {name: torch.tensor(own, dtype=torch.float64)[order] for name, own in self._stats.items()}
        return self._rule(Cohort(clients, torch.tensor(self._examples)[order], tensors, stats, self._problem))

    def _make_room(self, upload: Tensors) -> None:
        budget = self._budget
        fits = (
            self._expected * sum(like.numel() * _held_as(like).itemsize for like in upload.values()) <= budget
        )
        # All or none: small tensors kept between large ones that are freed would fragment the heap.
        self._tensors = {
            name: _RowsInMemory(like, self._parallel_map)
            if fits
            else _RowsInFile(like, self._parallel_map, budget)
            for name, like in upload.items()
        }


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
