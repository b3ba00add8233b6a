"""How a cohort is split, and which kernels multiply."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedopt.local.stacks import split
from fedopt.stacking import kernels, products, reorder


@given(
    work=st.lists(st.integers(1, 500), min_size=1, max_size=40),
    workers=st.integers(1, 5),
    capacity=st.integers(1, 12),
    overhead=st.sampled_from([0, 1, 4.5]),
)
def test_every_client_is_in_one_stack_that_fits(work, workers, capacity, overhead):
    stacks = [range(len(work))[own] for own in split(sorted(work)[::-1], workers, capacity, overhead)]
    assert sorted(place for stack in stacks for place in stack) == list(range(len(work)))
    assert all(1 <= len(stack) <= capacity for stack in stacks)


def test_a_few_large_clients_balance_many_small_ones():
    assert split([90, 80, *[30] * 8], 2, 10, 1) == [slice(2, 10), slice(0, 2)]
    assert split([5] * 10, 2, 3, 1) == [slice(0, 3), slice(5, 8), slice(3, 5), slice(8, 10)]


@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 5, 16, 37]), min_size=2, max_size=4))
def test_reordering_equals_torchs_copy(data, shape):
    shape = [*shape, -(-reorder.WORTH_SHUFFLING // math.prod(shape))]
    dtype, step = (
        data.draw(st.sampled_from([torch.float32, torch.float64])),
        data.draw(st.sampled_from([1, 1, 2])),
    )
    x = torch.randn(2, *shape, dtype=dtype)[1, ::step].permute(data.draw(st.permutations(range(len(shape)))))
    copy = reorder.contiguous(x)
    assert copy.is_contiguous() and torch.equal(copy, x)


def laid_out(way, clients, rows, columns):
    if way == "transposed":
        return torch.randn(clients, columns, rows).mT
    if way == "in a flat vector":
        return torch.randn(clients, rows * columns + 7)[:, 3:-4].unflatten(1, (rows, columns))
    return torch.randn(clients, rows, columns + 3 * (way == "with gaps"))[..., :columns]


WAYS = st.sampled_from(["dense", "transposed", "in a flat vector", "with gaps"])
SIDES = st.sampled_from([1, 10, 33, 130, 300])


@pytest.mark.parametrize("alone", [False, True])
@given(
    clients=st.sampled_from([1, 3, 8]), sides=st.tuples(SIDES, SIDES, SIDES), ways=st.tuples(WAYS, WAYS, WAYS)
)
def test_products_keep_full_precision_and_leave_torchs_settings_alone(alone, clients, sides, ways):
    rows, inner, columns = sides
    shapes = [(rows, inner), (inner, columns), (rows, columns)]
    left, right, total = (laid_out(way, clients, *shape) for way, shape in zip(ways, shapes, strict=True))
    exact, before = left.double() @ right.double(), total.double()
    with kernels.allowed(alone):
        result = products.product(left, right)
        products.add_product(total, left, right, alpha=-0.5)
    # Rounding to bfloat16 would miss by a hundred times more.
    torch.testing.assert_close(result.double(), exact, atol=2e-4, rtol=0)
    torch.testing.assert_close(total.double(), before - exact / 2, atol=2e-4, rtol=0)
    assert torch.get_float32_matmul_precision() == "highest"
