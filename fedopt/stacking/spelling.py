"""torch's fused calls spelled out in smaller ones, which have stacked forms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.stacking.graph import NotStackableError
from fedopt.stacking.images import pair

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


def _convolution(*args: Any, **named: Any) -> Any:
    """A strided 1 x 1 convolution, as in a ResNet's shortcuts, is slow in oneDNN. It is a linear layer."""
    if named or args[4:] != ((0, 0), (1, 1), 1):  # no padding, dilation or groups, as nn.Conv2d says it
        return NotImplemented
    (x, weight, bias), (down, across) = args[:3], pair(args[3])
    if x.ndim != 4 or weight.shape[2:] != (1, 1) or down == across == 1:
        return NotImplemented
    pixels = x[..., ::down, ::across].permute(0, 2, 3, 1)
    return F.linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2).contiguous()


# Each gives NotImplemented for a call that it leaves as it is.
SPELLED: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "conv2d": _convolution,
}
