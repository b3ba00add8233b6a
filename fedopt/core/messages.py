"""What passes between the engine and its clients, whatever carries it."""

from __future__ import annotations

import math
import pickle
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from fedopt.core.devices import as_float64
from fedopt.core.layout import Weights

Tensors = dict[str, Tensor]


class Field(NamedTuple):
    """The shape, less the client axis, and the type of one uploaded tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Task:
    round: int
    weights: Weights
    broadcast: Tensors = field(default_factory=dict)  # what else clients need, such as a control variate
    summed: bool = False  # only the weighted sum is wanted, so a worker may add clients up


@dataclass(frozen=True)
class Updates:
    """The replies of one or more clients, a row each.

    `tensors` holds `delta`, `buffers` and `counters`, each start minus end, and whatever the algorithm adds.
    When `summed`, each of them has a single row: the sum over clients, by the aggregator's `mean_weights`.
    """

    round: int
    clients: list[int]
    examples: Tensor  # [clients] int64, on the CPU
    tensors: Tensors
    stats: Tensors  # [clients] each: `loss`, and `accuracy` where the aggregator asks for it
    summed: bool = False

    def select(self, rows: list[int]) -> Updates:
        return replace(
            self,
            clients=[self.clients[row] for row in rows],
            examples=self.examples[rows],
            tensors={name: tensor[rows] for name, tensor in self.tensors.items()},
            stats={name: values[rows] for name, values in self.stats.items()},
        )


class FailureKind(Enum):
    ERROR = auto()  # the client's code raised, or its reply was malformed or late
    UNUSABLE_DATA = auto()  # it has too few examples; the reason quotes none of them
    NOT_FINITE = auto()
    DROPPED_OUT = auto()  # simulated only


@dataclass(frozen=True)
class Failure:
    client: int
    reason: str
    kind: FailureKind = FailureKind.ERROR
    error: BaseException | None = field(default=None, compare=False)  # what was raised, if it is at hand

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """An exception that cannot be rebuilt from a pickle stays in its own process."""
        try:
            error = pickle.loads(pickle.dumps(self.error))
        except Exception:
            error = None
        return Failure, (self.client, self.reason, self.kind, error)


Reply = Updates | Failure


def is_finite(tensor: Tensor) -> bool:
    """A sum finds out in one pass, with no temporary."""
    return not tensor.numel() or math.isfinite(
        tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
    )


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Sum over the client axis. Integers are summed in float64."""
    rows = rows if rows.is_floating_point() else as_float64(rows)
    if rows.ndim == 2:  # spares tensordot's checks, which take longer than a small sum
        return weights.to(rows) @ rows
    return torch.tensordot(weights.to(rows), rows, dims=1)


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
