"""Decompositions of torch's fused calls into simpler ones that have stacked forms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.backends.stacked.graph import NotStackableError
from fedopt.backends.stacked.operations.images import per_axis
from fedopt.backends.stacked.operations.recurrent import gru_states
from fedopt.core.torch_internals import safe_softmax

LONGEST_ATTENTION = 512  # beyond it, the attention matrix takes too much memory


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
    """`scaled_dot_product_attention` decomposed, so that each client can draw its own dropout mask."""
    if enable_gqa or key.size(-2) > LONGEST_ATTENTION:
        raise NotStackableError("its attention is grouped, or over long sequences")
    logits = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=query.device).tril()
    softmax: Callable[..., Tensor] = torch.softmax
    if attn_mask is not None:
        masked = attn_mask.dtype == torch.bool
        logits = logits.masked_fill(~attn_mask, -math.inf) if masked else logits + attn_mask
        softmax = safe_softmax
    return F.dropout(softmax(logits, -1), dropout_p) @ value


def _conv1d(*args: Any, **named: Any) -> Any:
    """`conv1d` as `conv2d` on an image of one row."""
    if named or len(args) != 7 or args[0].ndim != 3:
        return NotImplemented
    x, weight, bias, stride, padding, dilation, groups = args
    padding = padding if isinstance(padding, str) else (0, per_axis(padding)[0])
    steps, gaps = ((1, per_axis(size)[0]) for size in (stride, dilation))
    return F.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, steps, padding, gaps, groups).squeeze(2)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` as `max_pool2d` on an image of one row."""
    if input.ndim != 3 or return_indices:
        return NotImplemented
    kernel, steps, gaps = ((1, per_axis(size)[0]) for size in (kernel_size, stride or kernel_size, dilation))
    return F.max_pool2d(
        input.unsqueeze(2), kernel, steps, (0, per_axis(padding)[0]), gaps, ceil_mode
    ).squeeze(2)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Without running statistics it is GroupNorm with a group for each channel."""
    if running_mean is not None or running_var is not None or not use_input_stats:
        return NotImplemented
    return F.group_norm(input, input.size(1), weight, bias, eps)


def _gru(*args: Any) -> Any:
    """One recurrence for each layer and direction. Packed sequences and GPUs keep torch's kernel."""
    if isinstance(args[2], Tensor) or not args[0].is_cpu:
        return NotImplemented
    x, starts, parameters, _, layers, dropout, training, bidirectional, batch_first = args
    x, per_cell = x.transpose(0, 1) if batch_first else x, len(parameters) // len(starts)
    ends: list[Tensor] = []
    for layer in range(layers):
        x, states = F.dropout(x, dropout, training) if layer else x, []
        for reverse in (False, True) if bidirectional else (False,):
            cell = len(ends)
            own = parameters[cell * per_cell : (cell + 1) * per_cell]  # weight_ih, weight_hh, then the biases
            states.append(gru_states(reverse, F.linear(x, *own[::2]), starts[cell], *own[1::2]))
            ends.append(states[-1][0 if reverse else -1])
        x = torch.cat(states, 2) if bidirectional else states[0]
    return x.transpose(0, 1) if batch_first else x, torch.stack(ends)


# Each gives NotImplemented for a call that it leaves as it is.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "conv1d": _conv1d,
    "max_pool1d": _max_pool1d,
    "instance_norm": _instance_norm,
    "gru": _gru,
}
