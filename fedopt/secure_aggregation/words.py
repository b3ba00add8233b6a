"""An upload as whole numbers, which add up with wrap-around."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from fedopt.core.messages import Tensors, prefixed, under

# An exact word counts in units of the least float64. It has room for the largest, times 2**77.
EXACT_FRACTION_BITS, EXACT_BYTES = 1074, 272
EXACT_RING = 1 << (8 * EXACT_BYTES)


@dataclass
class Words:
    exact: list[int]  # for counts and other single numbers
    arrays: dict[str, np.ndarray]  # flat, int32 or int64

    def add(self, other: Words) -> Words:
        self.exact = [own + theirs for own, theirs in zip(self.exact, other.exact, strict=True)]
        for name, array in self.arrays.items():
            array += other.arrays[name]
        return self

    def add_exact(self, packed: bytes, sign: int = 1) -> None:
        self.exact = [own + sign * word for own, word in zip(self.exact, _unpack(packed), strict=True)]

    def signed(self) -> list[int]:
        """The exact words, with the upper half of the ring taken as negative."""
        return [(word + EXACT_RING // 2) % EXACT_RING - EXACT_RING // 2 for word in self.exact]

    def tensors(self) -> Tensors:
        packed = bytearray().join((word % EXACT_RING).to_bytes(EXACT_BYTES) for word in self.exact)
        arrays = {name: torch.from_numpy(array) for name, array in self.arrays.items()}
        return {"exact": torch.frombuffer(packed, dtype=torch.uint8), **prefixed("arrays", arrays)}

    @classmethod
    def of(cls, tensors: Tensors) -> Words:
        arrays = {name: tensor.numpy() for name, tensor in sorted(under("arrays", tensors).items())}
        return cls(_unpack(tensors["exact"].numpy().tobytes()), arrays)


def to_exact(value: float) -> int:
    numerator, denominator = value.as_integer_ratio()
    return (numerator << EXACT_FRACTION_BITS) // denominator


def _unpack(packed: bytes) -> list[int]:
    return [int.from_bytes(packed[at : at + EXACT_BYTES]) for at in range(0, len(packed), EXACT_BYTES)]
