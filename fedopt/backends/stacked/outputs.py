"""A user's loss on a stack. It is called for each client, with what the module would have returned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedopt.backends.base import MustSplitError
from fedopt.backends.stacked.graph import Graph, Value
from fedopt.core.torch_internals import tree_unflatten
from fedopt.core.trees import substitute
from fedopt.data.examples import Batch
from fedopt.losses.base import Loss


def own_losses(loss: Loss, graph: Graph, batch: Batch, results: Sequence[Tensor]) -> tuple[Any, ...]:
    """Each client's loss, then the gradient by each result, or None for one that the loss ignores."""
    by_result = [
        [row.requires_grad_(value.needs_gradient) for row in map(Tensor.detach, result)]
        for value, result in zip(graph.results, results, strict=True)
    ]
    with torch.enable_grad():
        losses = []
        for client, own in enumerate(zip(*by_result, strict=True)):
            parts = substitute(graph.outputs, Value, dict(zip(graph.results, own, strict=True)).__getitem__)
            losses.append(loss.mean(tree_unflatten(parts, graph.structure), *batch.client(client)[1:]))
        values = torch.stack(losses)
        if values.requires_grad:
            values.sum().backward(inputs=[row for rows in by_result for row in rows if row.requires_grad])
    gradients = [[row.grad for row in rows if row.grad is not None] for rows in by_result]
    # An optimizer skips a parameter without a gradient, which a stack can do only for all its clients.
    if not gradients[0] or any(0 < len(rows) < len(values) for rows in gradients):
        raise MustSplitError("the loss leaves out the scores, or other outputs for some of the clients")
    return values.detach(), *(torch.stack(rows).contiguous() if rows else None for rows in gradients)
