"""ModelStack that change the order of a tensor's axes in memory."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

WORTH_SHUFFLING = 1 << 14  # numbers


def contiguous(x: Tensor) -> Tensor:
    """Where the innermost axis changes, torch's copy takes one number at a time.

    Its channel shuffle is a vectorised transposition, and two of those are still quicker.
    """
    if x.is_contiguous():
        return x
    plan = _plan(x.shape, x.stride()) if x.is_cpu and x.numel() >= WORTH_SHUFFLING else None
    if plan is None:
        return x.contiguous()
    shape = x.shape
    for rows, size in plan:
        x = torch.channel_shuffle(
            x.as_strided((shape.numel() // size, size, 1, 1), (size, 1, size, size)), rows
        )
    return x.view(shape)


def in_order(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The same tensor, dense with `axes` from the outermost in."""
    return contiguous(x.permute(*axes)).permute(*sorted(range(len(axes)), key=axes.__getitem__))


def memory_order(x: Tensor) -> list[int]:
    """The axes from the outermost in."""
    return sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)


def laid_like(other: Tensor, x: Tensor) -> Tensor:
    """`x` itself, or a copy in the order of `other` if they differ in their innermost axis.

    An elementwise kernel would take two such tensors one number at a time.
    """
    if x.stride() == other.stride() or 0 in x.stride() or _innermost(x) == _innermost(other):
        return x
    return in_order(x, memory_order(other))


def _innermost(x: Tensor) -> int:
    return min(range(x.ndim), key=lambda axis: x.stride(axis) if x.shape[axis] > 1 else math.inf)


@functools.lru_cache(maxsize=1024)
def _plan(shape: torch.Size, strides: tuple[int, ...]) -> list[tuple[int, int]] | None:
    """The rows and the size of the matrices that each shuffle transposes."""
    wanted = [axis for axis, size in enumerate(shape) if size > 1]
    order = sorted(wanted, key=lambda axis: -strides[axis])
    sizes = [shape[axis] for axis in order]
    dense = all(strides[axis] == math.prod(sizes[place + 1 :]) for place, axis in enumerate(order))
    if not dense or order[-1] == wanted[-1]:
        return None
    plan = []
    for place, axis in enumerate(wanted):
        if (found := order.index(axis)) > place:
            sizes = [shape[each] for each in order[place:]]
            plan.append((math.prod(sizes[: found - place]), math.prod(sizes)))
            order[place:] = order[found:] + order[place:found]
    return plan if len(plan) <= 2 else None
