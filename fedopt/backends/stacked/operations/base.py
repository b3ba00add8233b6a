"""The contract of a stacked operation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedopt.backends.stacked.graph import Value
from fedopt.backends.stacked.operations.masks import Masks

if TYPE_CHECKING:
    from fedopt.backends.stacked.operations.dense import DenseWeight

Gradients = Sequence[Tensor | None]


@dataclass(slots=True)
class Run:
    """What one pass over a stack's rows is given."""

    rows: slice
    dense: dict[str, DenseWeight]
    masks: Masks | None = None  # if the model has dropout
    # Dense layers deliver their own weight's gradient in the first of these ways that is set: into `held`,
    # as input and output gradient; as a step, times `alpha`; into `targets`, in place of or added to them.
    held: list[tuple[DenseWeight, Tensor, Tensor]] | None = None
    alpha: float | None = None  # minus the rate
    targets: dict[str, Tensor] | None = None
    adding: bool = False
    with_gradients: bool = True
    stepped: set[int] = field(default_factory=set)  # the tables that have taken their own step
    owns_gradient: bool = False  # whether the operation now going back may overwrite the gradient it is given


class Operation:
    """Works on `[clients, *shape]` for each of its values, with any strides. It keeps no state."""

    calls = 1  # roughly how many simple layers it equals in Python's time
    fresh = False  # its output is a new tensor that it does not save, so its only reader may overwrite it
    hands_on = False  # its gradients may be views, and not new tensors
    uses_autograd = False
    light = False  # vmap does as well on it, so it does not interrupt a run of mapped calls

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs = [value.index for value in inputs]
        self.outputs = [value.index for value in outputs]
        self.needs = [value.needs_gradient for value in inputs]
        self.differentiable = any(value.needs_gradient for value in outputs)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        """What `backward` will need, then the outputs."""
        raise NotImplementedError

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        """The gradient of each input that `needs` one."""
        raise NotImplementedError
