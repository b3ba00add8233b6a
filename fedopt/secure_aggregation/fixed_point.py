"""From an update to whole numbers, and from their sum back to an update.

A large field is rounded to a step that all clients share. Its clients also add up, exactly, their largest
magnitudes. That total proves that the sum has not wrapped and is fine enough, or else gives the right step.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic
import torch
from torch import Tensor

from fedopt.core.messages import Field, Tensors, Updates, Weighting
from fedopt.core.sum_terms import SumTerms
from fedopt.secure_aggregation.words import EXACT_BYTES, EXACT_FRACTION_BITS, Words, to_exact

MOST_EXACT = 64  # numbers in a field that is not rounded at all
CHUNK = 1 << 15  # numbers
HEADROOM_BITS = 4  # how far the magnitudes may grow from one round to the next
# By the bits of a word: a sum is taken again if its step is over 2**-this of the magnitudes.
LEAST_PRECISION = {32: 20, 64: 50}


class Scale(NamedTuple):
    bits: Literal[32, 64] = 64  # of a word. Until the magnitudes are known, a wide one covers a wide range
    exponent: Annotated[int, pydantic.Field(ge=-1200, le=1200)] = -40  # the step is 2**exponent


Scales = dict[str, Scale]


@dataclass(frozen=True)
class Total:
    """What the server learns."""

    examples: int
    loss: float  # the mean over examples
    tensors: Tensors  # a row each, as in `Updates.summed`
    usable: bool  # False if a field was summed at the wrong scale
    scales: Scales  # that suit these magnitudes


class FixedPoint:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = dict(sorted(fields.items()))
        self._sizes = {name: math.prod(field.shape) for name, field in self._fields.items()}
        self._exact = [name for name, size in self._sizes.items() if size <= MOST_EXACT]
        self.rounded = [name for name, size in self._sizes.items() if size > MOST_EXACT]

    def first_scales(self) -> Scales:
        return dict.fromkeys(self.rounded, Scale())

    def scales_for(self, terms: SumTerms, clients: int) -> Scales:
        """Such a sum cannot be taken twice, so its scale follows from the terms alone."""
        top = math.frexp(terms.bound * clients)[1] + 1
        bits = 32 if 2.0 ** (top - 31) <= terms.step else 64
        return dict.fromkeys(self.rounded, Scale(bits, top + 1 - bits))  # type: ignore[arg-type]

    def wire_fields(self, scales: Scales) -> dict[str, Field]:
        """The tensors of `Words` at these scales."""
        count = 2 + len(self.rounded) + sum(self._sizes[name] for name in self._exact)
        return {"exact": Field((count * EXACT_BYTES,), torch.uint8)} | {
            f"arrays/{name}": Field((self._sizes[name],), getattr(torch, f"int{scales[name].bits}"))
            for name in self.rounded
        }

    def encode(
        self, updates: Updates, row: int, weighting: Weighting, scales: Scales, terms: SumTerms | None = None
    ) -> Words:
        """One client's update, times its weight. Raises ArithmeticError if it is not finite."""
        examples = int(updates.examples[row])
        weight = examples if weighting == "examples" else 1
        weights = {name: 1 if field.reduction == "sum" else weight for name, field in self._fields.items()}
        flat = {name: _flat(updates.tensors[name][row]) for name in self._fields}
        largest = {name: float(max(flat[name].max(), -flat[name].min())) for name in self.rounded}
        numbers = [(examples, 1), (float(updates.stats["loss"][row]), examples)]
        numbers += [(terms.bound, 1) if terms else (largest[name], weights[name]) for name in self.rounded]
        if terms:  # the last bits of an exact sum would tell of single clients' numbers
            step = 2.0 ** (math.frexp(terms.step)[1] - 1)
            flat |= {name: np.rint(flat[name].astype(np.float64) / step) * step for name in self._exact}
        numbers += [(value, weights[name]) for name in self._exact for value in flat[name].tolist()]
        if not all(map(math.isfinite, [*largest.values(), *(value for value, _ in numbers)])):
            raise ArithmeticError("its update is not finite")
        arrays = {n: _rounded(flat[n], weights[n], largest[n], scales[n]) for n in self.rounded}
        return Words([to_exact(value) * times for value, times in numbers], arrays)

    def decode(self, words: Words, scales: Scales, clients: int) -> Total:
        """The sum of so many clients' words."""
        numbers = iter(words.signed())
        examples, loss = next(numbers), next(numbers)
        usable, better, tensors = True, {}, {}
        for name in self.rounded:
            magnitude, scale = next(numbers), scales[name]
            bits = 32 if self._fields[name].dtype in (torch.float32, torch.float16, torch.bfloat16) else 64
            # The magnitude is below 2**top. Each client's rounding adds under one step.
            top = magnitude.bit_length() - EXACT_FRACTION_BITS
            steps = _shifted(magnitude, -EXACT_FRACTION_BITS - scale.exponent)
            fits = steps + (steps >> 20) + clients < 1 << (scale.bits - 1)
            usable &= fits and (not magnitude or steps >= 1 << LEAST_PRECISION[bits])
            better[name] = Scale(bits, top + HEADROOM_BITS + 1 - bits) if magnitude else Scale()  # type: ignore[arg-type]
            with np.errstate(over="ignore"):
                tensors[name] = _scaled(words.arrays[name], scale.exponent, self._sum_type(name))
        for name in self._exact:
            values = [_quotient(next(numbers), 1 << EXACT_FRACTION_BITS) for _ in range(self._sizes[name])]
            tensors[name] = torch.tensor(values, dtype=self._sum_type(name))
        rows = {name: tensors[name].view(1, *field.shape) for name, field in self._fields.items()}
        return Total(examples >> EXACT_FRACTION_BITS, _quotient(loss, examples or 1), rows, usable, better)

    def _sum_type(self, name: str) -> torch.dtype:
        return dtype if (dtype := self._fields[name].dtype).is_floating_point else torch.float64


def _flat(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().reshape(-1)
    return (tensor if tensor.dtype == torch.float32 else tensor.double()).numpy()


def _rounded(values: np.ndarray, weight: int, largest: float, scale: Scale) -> np.ndarray:
    words, ring = np.empty(len(values), f"int{scale.bits}"), 2.0**scale.bits
    ordinary = abs(scale.exponent) < 80 and largest * weight < 2.0 ** (scale.bits - 2 + scale.exponent)
    for start in range(0, len(values), CHUNK):
        chunk = values[start : start + CHUNK]
        if ordinary:
            scaled = np.rint(chunk * (weight * 2.0**-scale.exponent))
        else:  # it wraps. Clipping would tell the server by how much this client is over
            with np.errstate(over="ignore"):
                scaled = np.rint(np.ldexp(chunk.astype(np.float64), -scale.exponent) * weight)
            scaled = np.fmod(np.nan_to_num(scaled, posinf=0, neginf=0), ring)
            scaled -= ring * ((scaled >= ring / 2).astype(np.float64) - (scaled < -ring / 2))
        words[start : start + CHUNK] = scaled
    return words


def _scaled(words: np.ndarray, exponent: int, dtype: torch.dtype) -> Tensor:
    values = words.astype(np.float32 if dtype == torch.float32 else np.float64)
    if abs(exponent) < 80:
        return torch.from_numpy(values).mul_(2.0**exponent).to(dtype)
    return torch.from_numpy(np.ldexp(values, exponent)).to(dtype)


def _shifted(number: int, bits: int) -> int:
    return number << bits if bits >= 0 else number >> -bits


def _quotient(numerator: int, denominator: int) -> float:
    try:
        return numerator / denominator
    except OverflowError:
        return math.inf
