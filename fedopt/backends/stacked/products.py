"""Matrix products by the quickest kernel for their size.

torch's default BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is then twice as fast.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.backends.stacked.kernels import flags, rounded
from fedopt.backends.stacked.replay import as_one_call
from fedopt.core.torch_internals import get_fp32_precision, onednn_linear, set_fp32_precision

Result = TypeVar("Result")

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
WORTH_A_CALL = 3 << 19  # multiplications: below that, oneDNN's set-up costs more than it saves
WORTH_COPYING = 64  # uses of each number
WORTH_TRANSPOSING = 128
# oneDNN compiles a kernel for each shape, which takes half a millisecond and keeps about a MiB. Among
# ragged clients, shapes are kept few: lengths go in steps, and a stack of more than so many is not a batch.
LENGTH_STEP, MOST_RAGGED = 256, 32


@functools.cache
def can_batch() -> bool:
    """Whether oneDNN can take a whole stack in one call, in full float32.

    torch hands it a stack only when allowed to round to bfloat16. oneDNN uses that leave only on processors
    with AMX, so on others the switch selects the kernel and costs no precision, which a trial confirms.
    The switch is the whole process's, so only a thread that computes alone in it may use it.
    """
    features = torch.cpu.get_capabilities()
    if not (_ONEDNN and features.get("avx512_bf16")) or features.get("amx_tile", True):
        return False
    numbers = torch.linspace(1, 2, 2 * 64 * 128, dtype=torch.float32, device="cpu").view(2, 64, 128)
    identity = torch.eye(128).to(numbers).repeat(2, 1, 1)
    return torch.equal(switched(torch.bmm, numbers, identity), numbers)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, or two stacks of them."""
    if flags.bf16:
        return (rounded(left) @ rounded(right)).to(left.dtype)
    large = left.numel() * right.shape[-1] >= WORTH_A_CALL
    if large and left.ndim == 3 and _as_a_batch(left, right):
        return switched(torch.bmm, left, right)
    if not (large and _one_by_one(left, right)):
        return torch.bmm(left, right) if left.ndim == 3 else torch.mm(left, right)
    if left.ndim == 2:
        # With gaps between its rows, oneDNN takes a reference kernel that is a hundred times slower.
        right = right if right.T.is_contiguous() else right.contiguous()
        result: Tensor = onednn_linear(left, right.T, None, "none", [], "")
        return result
    products = [product(*pair) for pair in zip(left.contiguous(), right, strict=True)]
    return torch.stack(products) if len(products) > 1 else products[0].unsqueeze(0)


def add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1, keep: bool = True) -> None:
    """`total += alpha * left @ right` over a stack or, without `keep`, `total = left @ right`."""
    if total.stride(2) != 1:
        total, left, right = total.mT, right.mT, left.mT
    # The default BLAS is at its best when it adds.
    large = left.numel() * right.shape[2] >= (2 if keep else 1) * WORTH_A_CALL
    if flags.bf16:
        _deposit(total, rounded(left) @ rounded(right), alpha, keep)
    elif large and _as_a_batch(left, right) and total.stride()[1:] == (total.shape[2], 1):
        switched(Tensor.baddbmm_, total, left, right, alpha=alpha, beta=int(keep))
    elif not (large and _one_by_one(left, right)):
        total.baddbmm_(left, right, alpha=alpha, beta=int(keep))
    else:
        for own, *pair in zip(total, left.contiguous(), right, strict=True):
            _deposit(own, product(*pair), alpha, keep)


def _deposit(total: Tensor, result: Tensor, alpha: float, keep: bool) -> None:
    if keep:
        total.add_(result, alpha=alpha)
    else:
        total.copy_(result)


def shared_product(stack: Tensor, matrix: Tensor) -> Tensor:
    """Every client's examples times one matrix."""
    rows = stack.flatten(0, 1)
    parts = [product(part, matrix) for part in _in_common_lengths(rows, matrix.shape[1])]
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole[: len(rows)].unflatten(0, stack.shape[:2])


def add_joint_product(total: Tensor, left: Tensor, right: Tensor, keep: bool) -> None:
    """Like `add_product` of `left.mT` and `right`, with one row of `total` for the sum over the stack."""
    lefts = _in_common_lengths(left.flatten(0, 1), right.shape[2])
    rights = _in_common_lengths(right.flatten(0, 1), left.shape[2])
    for place, (own_left, own_right) in enumerate(zip(lefts, rights, strict=True)):
        add_product(total, own_left.T[None], own_right[None], keep=keep or place > 0)


def _in_common_lengths(rows: Tensor, columns: int) -> list[Tensor]:
    """The rows in one or two parts, the last filled up with zeros. `columns` is the other factor's width."""
    count = rows.shape[0]
    if not (flags.ragged and suits_onednn(rows) and rows.numel() * columns >= WORTH_A_CALL):
        return [rows]
    step = max(LENGTH_STEP, 1 << max(0, count.bit_length() - 4))
    head, tail = rows[: count - count % step], rows[count - count % step :]
    if missing := -tail.shape[0] % (step // 8):
        tail = F.pad(tail, (0, 0, 0, missing))
    return [part for part in (head, tail) if part.shape[0]]


def _as_a_batch(left: Tensor, right: Tensor) -> bool:
    clients, rows, inner = left.shape
    columns = right.shape[2]
    return (
        flags.alone
        and can_batch()
        and not (flags.ragged and clients > MOST_RAGGED)
        and min(rows, columns) >= 4
        and inner >= 8
        and suits_onednn(left)
        and (columns >= WORTH_COPYING or _is_dense(left))
        and (rows >= WORTH_COPYING or _is_dense(right))
    )


def _one_by_one(left: Tensor, right: Tensor) -> bool:
    *_, rows, inner = left.shape
    columns = right.shape[-1]
    return (
        rows * inner * columns >= WORTH_A_CALL
        and min(rows, inner) >= 24
        # oneDNN first copies a transposed left side, which only a wide right side pays for.
        and (left.stride(-1) == 1 or columns >= WORTH_TRANSPOSING)
        and suits_onednn(left)
    )


def suits_onednn(tensor: Tensor) -> bool:
    return _ONEDNN and tensor.is_cpu and tensor.dtype == torch.float32


def _is_dense(stack: Tensor) -> bool:
    return stack.is_contiguous() or stack.mT.is_contiguous()


@as_one_call
def switched(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """With torch's products sent to oneDNN. `can_batch` says when that is safe."""
    before = get_fp32_precision("mkldnn", "matmul")
    set_fp32_precision("mkldnn", "matmul", "bf16")
    try:
        return function(*args, **kwargs)
    finally:
        set_fp32_precision("mkldnn", "matmul", before)
