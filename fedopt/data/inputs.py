"""New input for a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedopt.core.errors import InputError, describe
from fedopt.data.description import Description
from fedopt.data.examples import Examples, Sample, TensorExamples, tensors_in
from fedopt.data.reading.arrays import as_tensors
from fedopt.data.reading.transforms import transformed


@dataclass(frozen=True)
class Inputs:
    examples: Examples  # encoded as in training; their targets are never read
    shown: Mapping[str, Any] = field(default_factory=dict)  # columns that tell them apart, such as `file`


def array_inputs(given: Any, description: Description) -> Inputs:
    """Input that is already as the model takes it: an array, a tuple or dict of them, or a .npy file."""
    try:
        if isinstance(given, str | PathLike):
            with Path(given).expanduser().open("rb") as file:
                given = np.lib.format.read_array(file)
        inputs = as_tensors(given, "the input")
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        raise InputError(f"this run predicts from arrays or a .npy file ({describe(error)})") from None
    if len({tensor.shape[:1] for tensor in tensors_in(inputs)}) != 1:
        raise InputError("each of the inputs must have one row an example")
    shape = description.input_shape
    if isinstance(inputs, torch.Tensor) and shape:
        if inputs.shape[1:].numel() != np.prod(shape) or _reordered(inputs, shape):
            raise InputError(f"the input has shape {list(inputs.shape)}; expected [examples, *{list(shape)}]")
        inputs = inputs.reshape(len(inputs), *shape)
    if "normalize" in description.encoding and not (
        isinstance(inputs, torch.Tensor) and inputs.is_floating_point()
    ):
        raise InputError("this run predicts from pictures as floats, which it normalises as in training")
    return Inputs(transformed(TensorExamples(Sample(inputs, None)), description))


def _reordered(inputs: torch.Tensor, shape: tuple[int, ...]) -> bool:
    """Flat rows and a missing channel axis can be reshaped; channels in another place cannot."""
    return inputs.ndim > 2 and [n for n in inputs.shape[1:] if n != 1] != [n for n in shape if n != 1]
