"""Metric sums: named float64 tensors that merge exactly across batches and clients.

Most are added up. A name that ends in `ranks` is a table of scores (see `ranks.py`), and one that ends in
`kept` holds values of single examples. Those two merge by joining their rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedopt.core.messages import Tensors
from fedopt.metrics import ranks

Arrays = dict[str, np.ndarray]

RANKS, KEPT = "ranks", "kept"
LENGTHS = "#"  # after the name of joined rows: how many belong to each client
ROWS_IN_A_MESSAGE = 48_000  # of tables of scores; 1.5 MB


def is_joined(name: str) -> bool:
    """Whether the sum of this name merges by joining rows."""
    return name.endswith((RANKS, KEPT))


@dataclass(frozen=True)
class ClientSums:
    """The metric sums of several clients, each tensor with a row for each client.

    Joined rows stand client after client, beside their lengths.
    """

    tensors: Tensors

    @classmethod
    def of(cls, clients: Iterable[Tensors]) -> ClientSums:
        """From each client's own sums. There must be at least one."""
        return cls.concatenate([cls(as_tensors(with_client_axis(as_arrays(own)))) for own in clients])

    @classmethod
    def concatenate(cls, parts: Sequence[ClientSums]) -> ClientSums:
        """The clients of all `parts`, in order. A sum that some of them lack counts as zero there."""
        if len(parts) == 1:
            return parts[0]
        arrays, joined = [part.arrays for part in parts], {}
        for name in dict.fromkeys(name for own in arrays for name in own):
            present = [own[name] for own in arrays if name in own]
            if not is_joined(name):
                shape = _widest(array.shape[1:] for array in present)
                present = [_padded(own.get(name), (len(own["examples"]), *shape)) for own in arrays]
            joined[name] = np.concatenate(present)
        return cls(as_tensors(joined))

    def __len__(self) -> int:
        return len(self.tensors["examples"])

    @property
    def arrays(self) -> Arrays:
        return as_arrays(self.tensors)

    @property
    def examples(self) -> np.ndarray:
        """How many each client has."""
        return self.tensors["examples"].numpy().astype(np.int64)

    def client(self, row: int) -> Tensors:
        """One client's sums."""
        return as_tensors(of_client(self.arrays, row))

    def total(self) -> Tensors:
        """The sums of all the clients' examples together."""
        if len(self) == 1:
            return self.client(0)
        arrays = {name: array for name, array in self.arrays.items() if not name.endswith(LENGTHS)}
        return as_tensors({k: _joined(k, v) if is_joined(k) else v.sum(0) for k, v in arrays.items()})


def merge(all_sums: Iterable[Tensors]) -> Tensors:
    """The metric sums of several batches or clients together. Tables of classes may differ in length."""
    total: Arrays = {}
    rows: dict[str, list[np.ndarray]] = {}
    for sums in all_sums:
        for name, value in as_arrays(sums).items():
            if is_joined(name):
                rows.setdefault(name, []).append(value)
            elif name not in total:
                total[name] = value
            else:
                shape = _widest([total[name].shape, value.shape])
                total[name] = _padded(total[name], shape) + _padded(value, shape)
    for name, parts in rows.items():
        total[name] = parts[0] if len(parts) == 1 else _joined(name, np.concatenate(parts))
    return as_tensors(total)


def bounded(sums: Tensors) -> Tensors:
    """`sums` that fit in a message: a table of scores that is too long has its neighbours averaged."""
    tables = {name: value.numpy() for name, value in sums.items() if name.endswith(RANKS)}
    most = ROWS_IN_A_MESSAGE // max(1, len(tables))
    long = {name: ranks.grouped(table, 1, most) for name, table in tables.items() if len(table) > most}
    return sums | as_tensors(long)


def as_arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def as_tensors(arrays: Arrays) -> Tensors:
    return {name: torch.from_numpy(np.asarray(array, np.float64, "C")) for name, array in arrays.items()}


def with_client_axis(sums: Arrays) -> Arrays:
    """One client's sums in the form of `ClientSums`."""
    lengths = {name + LENGTHS: np.array([len(rows)]) for name, rows in sums.items() if is_joined(name)}
    return {name: value if is_joined(name) else value[None] for name, value in sums.items()} | lengths


def of_client(sums: Arrays, row: int) -> Arrays:
    """One client's part of sums in the form of `ClientSums`."""
    own = {}
    for name, value in sums.items():
        if is_joined(name):
            lengths = sums[name + LENGTHS]
            start = int(lengths[:row].sum())
            own[name] = value[start : start + int(lengths[row])]
        elif not name.endswith(LENGTHS):
            own[name] = value[row]
    return own


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where the denominator is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis of the values that are not NaN, or NaN if there are none."""
    defined = ~np.isnan(values)
    return ratio(np.where(defined, values, 0).sum(-1), defined.sum(-1))


def _joined(name: str, rows: np.ndarray) -> np.ndarray:
    return ranks.table(*rows.T)[0] if name.endswith(RANKS) else rows


def _widest(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))


def _padded(array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    if array is None:
        return np.zeros(shape)
    if array.shape == shape:
        return array
    return np.pad(array, [(0, wanted - has) for wanted, has in zip(shape, array.shape, strict=True)])
