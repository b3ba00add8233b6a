"""torch's fused calls spelled out in smaller ones, which have stacked forms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from fedopt.stacking.graph import NotStackableError

LONGEST_ATTENTION = 512  # beyond it, the written-out form takes too much memory


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` written out, so that its dropout is a call of its own."""
    if enable_gqa or key.size(-2) > LONGEST_ATTENTION:
        raise NotStackableError("its attention is grouped, or over long sequences")
    logits = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=query.device).tril()
    softmax: Callable[..., Tensor] = torch.softmax
    if attn_mask is not None:
        masked = attn_mask.dtype == torch.bool
        logits = logits.masked_fill(~attn_mask, -math.inf) if masked else logits + attn_mask
        softmax = torch._safe_softmax  # zeros, not NaN, for a row that is masked whole
    return F.dropout(softmax(logits, -1), dropout_p) @ value


def _lstm(
    x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """Each layer is a linear layer over all positions, and a recurrence."""
    if isinstance(first, Tensor) or first[0].shape != first[1].shape:
        raise NotStackableError("its LSTM has packed inputs or a projection")
    biased, layers, dropout, training, both_ways, batch_first = settings
    x = x.transpose(0, 1) if batch_first else x
    states: list[Tensor] = []
    count, cells = 4 if biased else 2, []
    for layer in range(layers):
        x, directions = F.dropout(x, dropout, training) if layer else x, []
        for backwards in range(1 + both_ways):
            place = len(states)
            weight, recurrent, *biases = weights[place * count : (place + 1) * count]
            gates = F.linear(x.flip(0) if backwards else x, weight, biases[0] + biases[1] if biased else None)
            y, cell = recurrence(gates, first[0][place], first[1][place], recurrent)
            directions.append(y.flip(0) if backwards else y)
            states.append(y[-1])
            cells.append(cell)
        x = torch.cat(directions, 2) if both_ways else directions[0]
    return x.transpose(0, 1) if batch_first else x, torch.stack(states), torch.stack(cells)


def recurrence(gates: Tensor, state: Tensor, cell: Tensor, weight: Tensor) -> Any:
    """The states at all positions and the last cell, from the inputs' share of the gates.

    A recording needs only their shapes and what they depend on, so that is all that this gives.
    """
    tensors = (gates, state, cell, weight)
    if has_torch_function(tensors):
        return handle_torch_function(recurrence, tensors, *tensors)
    states = (gates + F.linear(state, weight)).unflatten(2, (4, -1)).mean(2) + cell
    return states, states[-1].clone()


SPELLED: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _attention, "lstm": _lstm}
