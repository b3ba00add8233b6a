"""Any other torch calls, run for all clients by vmap and differentiated by autograd."""

from typing import Any

import torch
from torch import Tensor

from fedopt.backends.kernels.replay import as_one_call
from fedopt.backends.stacked.graph import Node, Value
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext
from fedopt.core.trees import leaves, substitute


class Mapped(Operation):
    """Consecutive calls go through vmap and autograd together, since that overhead is most of their cost."""

    uses_autograd = returns_views = True

    def __init__(self, nodes: list[Node], outputs: list[Value]) -> None:
        made = {value for node in nodes for value in node.outputs}
        read = (value for node in nodes for value in node.inputs)
        self._given = list(dict.fromkeys(v for v in read if v not in made and v.constant is None))
        super().__init__(self._given, outputs)
        self._nodes, self._results, self.calls = nodes, outputs, len(nodes) + 4
        self._mapped = torch.vmap(self._for_one_client)

    def _for_one_client(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        known = dict(zip(self._given, inputs, strict=True))
        for node in self._nodes:
            args, kwargs = substitute((node.args, node.kwargs), Value, lambda v: known.get(v, v.constant))
            results = node.function(*args, **kwargs)
            known.update(zip(node.outputs, leaves(results, Tensor), strict=True))
        return tuple(known[value] for value in self._results)

    @as_one_call
    def forward(self, run: PassContext, *inputs: Tensor) -> tuple[Any, ...]:
        if not (self.differentiable and run.with_gradients):
            return None, *self._mapped(*inputs)
        leaf_inputs = [
            x.detach().requires_grad_(needed) for x, needed in zip(inputs, self.needs, strict=True)
        ]
        with torch.enable_grad():
            outputs = self._mapped(*leaf_inputs)
        return (leaf_inputs, outputs), *(output.detach() for output in outputs)

    @as_one_call
    def backward(self, run: PassContext, saved: Any, *gradients: Tensor | None) -> Gradients:
        inputs, outputs = saved
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None and y.requires_grad]
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(
            torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs], allow_unused=True)
        )
        return [next(found) if needed else None for needed in self.needs]
