"""Tensors as a list of specs and one sequence of bytes, which can travel in chunks of any size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fedopt.core.messages import Tensors

ALIGNMENT = 64
MOST_AXES = 16
LONGEST_AXIS = 1 << 40
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for names in (
        ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
        ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        ("complex64", "complex128"),
    )
    for name in names
}
# For the types that numpy lacks.
_SAME_BITS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.int8}


class ProtocolError(ValueError):
    """The other side sent what it should not have."""


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


def specs_of(tensors: Tensors) -> list[TensorSpec]:
    return [
        TensorSpec(name, dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()
    ]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def packed_size(specs: Sequence[TensorSpec]) -> int:
    """In bytes. It refuses impossible specs, so call it first on those of another party."""
    total = 0
    for name, dtype, shape in specs:
        if dtype not in DTYPES or len(shape) > MOST_AXES or math.prod(filter(None, shape)) > LONGEST_AXIS:
            raise ProtocolError(f"the type or shape of {name!r:.80} is impossible")
        total += _padded(math.prod(shape) * DTYPES[dtype].itemsize)
    if len({spec.name for spec in specs}) < len(specs):
        raise ProtocolError("two tensors have one name")
    return total


def pack(tensors: Tensors, chunk_bytes: int) -> Iterator[list[memoryview]]:
    """The bytes in chunks, each a few views of the tensors' own memory."""
    chunk: list[memoryview] = []
    free = chunk_bytes
    for view in _byte_views(tensors.values()):
        while len(view) >= free:
            yield [*chunk, view[:free]]
            chunk, view, free = [], view[free:], chunk_bytes
        if view:
            chunk.append(view)
            free -= len(view)
    if chunk:
        yield chunk


def unpack(specs: Sequence[TensorSpec], packed: np.ndarray) -> Tensors:
    """Views of `packed`, which holds `packed_size(specs)` bytes."""
    tensors, start = {}, 0
    for name, kind, shape in specs:
        dtype = DTYPES[kind]
        if count := math.prod(shape):
            flat = torch.frombuffer(packed, dtype=dtype, count=count, offset=start)
            tensors[name] = flat if len(shape) == 1 else flat.view(shape)
        else:
            tensors[name] = torch.empty(shape, dtype=dtype)
        start += _padded(count * dtype.itemsize)
    return tensors


def _byte_views(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    for tensor in tensors:
        if size := tensor.nbytes:
            readable = tensor.view(_SAME_BITS[tensor.dtype]) if tensor.dtype in _SAME_BITS else tensor
            yield readable.numpy(force=True).ravel().view(np.uint8).data
            yield memoryview(bytes(_padded(size) - size))


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
