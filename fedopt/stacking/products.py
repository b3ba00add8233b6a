"""Matrix products by the quickest kernel for their size."""

import torch
from torch import Tensor

# oneDNN uses AVX-512 where torch's default BLAS may not, which doubles the rate of products this large.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
ONEDNN_PRODUCT = 1 << 21
WORTH_TRANSPOSING = 128


def _for_onednn(left: Tensor, right: Tensor) -> bool:
    large = left.shape[-2] * left.shape[-1] * right.shape[-1] >= ONEDNN_PRODUCT
    # oneDNN first copies a transposed left side, which only a wide right side pays for.
    large = large and (left.stride(-1) == 1 or right.shape[-1] >= WORTH_TRANSPOSING)
    return large and _ONEDNN and left.is_cpu and left.dtype == torch.float32 and min(left.shape[-2:]) >= 24


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, or two stacks of them."""
    if not _for_onednn(left, right):
        return torch.bmm(left, right) if left.ndim == 3 else torch.mm(left, right)
    if left.ndim == 2:
        # With gaps between its rows, oneDNN takes a reference kernel that is a hundred times slower.
        right = right if right.T.is_contiguous() else right.contiguous()
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")
        return result
    products = [product(*pair) for pair in zip(left.contiguous(), right, strict=True)]
    return torch.stack(products) if len(products) > 1 else products[0].unsqueeze(0)


def add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1, keep: bool = True) -> None:
    """`total += alpha * left @ right` over a stack or, without `keep`, `total = left @ right`."""
    if not _for_onednn(left, right):
        total.baddbmm_(left, right, alpha=alpha, beta=int(keep))
        return
    for own, *pair in zip(total, left.contiguous(), right, strict=True):
        if keep:
            own.add_(product(*pair), alpha=alpha)
        else:
            own.copy_(product(*pair))


def shared_product(stack: Tensor, matrix: Tensor) -> Tensor:
    return product(stack.flatten(0, 1), matrix).unflatten(0, stack.shape[:2])
