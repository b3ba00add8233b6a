"""Every private name of torch that fedopt uses. Any release of torch may change them.

Most are plain aliases, so a call costs nothing extra. tests/test_torch_internals.py checks how each behaves.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import batchnorm
from torch.utils import _pytree

# One kernel launch for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_

# An optimizer's whole step in one pass over memory: the kernels behind torch.optim's `fused=True`.
fused_sgd_ = torch._fused_sgd_
fused_adagrad_ = torch._fused_adagrad_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_

# Attention's softmax, which gives zeros, not NaN, for a row that is all minus infinity.
safe_softmax = torch._safe_softmax
# The input's gradient, from (the output's gradient, the output, the axis, the input's dtype).
softmax_backward = torch._softmax_backward_data
log_softmax_backward = torch._log_softmax_backward_data

# `onednn_linear(x, weight, None, "none", [], "")` is x @ weight.T. None in a build without oneDNN.
onednn_linear: Any = (
    torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None
)
# Given "mkldnn" and "matmul": `torch.backends.mkldnn.matmul.fp32_precision`, some microseconds sooner.
get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter
# A context that skips autograd's records of views and in-place writes, which `no_grad` still keeps.
skip_autograd_dispatch = torch._C._AutoDispatchBelowADInplaceOrView

# How often a tensor, or a view of it, has been written in place.
tensor_version: Callable[[Tensor], int] = attrgetter("_version")
# Whether a tensor is a view of another.
is_view = Tensor._is_view

# Between nested containers, such as a model's output, and the flat list of what they hold.
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves

# The base of every BatchNorm, and the base that those share with every InstanceNorm.
BatchNormBase = batchnorm._BatchNorm
NormBase = batchnorm._NormBase
# The attributes in which a module holds its children, parameters and buffers by name.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def gradient_hooks(tensor: Tensor) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The hooks from `register_hook`, and those from `register_post_accumulate_grad_hook`, by their ids."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
