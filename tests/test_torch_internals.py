"""Each private name of torch behaves as fedopt expects, and only one module uses any."""

import ast
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedopt.core import torch_internals as internals

ROOT = Path(internals.__file__).parents[2]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_foreach_calls_work_in_place_on_each_tensor():
    xs, ys = [random(2, 3), random(4)], [random(2, 3, seed=1), random(4, seed=1)]
    copies = [torch.empty_like(x) for x in xs]
    internals.foreach_copy_(copies, xs)
    internals.foreach_add_(copies, ys, alpha=-0.5)
    internals.foreach_addcmul_(copies, ys, [torch.full((2, 1), 2.0), torch.full((1,), 2.0)], -1)
    assert_close(copies, [x - 2.5 * y for x, y in zip(xs, ys, strict=True)])


ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
SGD = {"momentum": 0.9, "dampening": 0, "nesterov": True}


@pytest.mark.parametrize(
    ("reference", "settings", "step"),
    [
        (
            "SGD",
            SGD,
            lambda x, g, m, v, t, **kw: internals.fused_sgd_(x, g, m, is_first_step=False, **SGD, **kw),
        ),
        (
            "Adagrad",
            {},
            lambda x, g, m, v, t, **kw: internals.fused_adagrad_(x, g, v, t, lr_decay=0, eps=1e-10, **kw),
        ),
        ("Adam", {}, lambda x, g, m, v, t, **kw: internals.fused_adam_(x, g, m, v, [], t, **ADAM, **kw)),
        ("AdamW", {}, lambda x, g, m, v, t, **kw: internals.fused_adamw_(x, g, m, v, [], t, **ADAM, **kw)),
    ],
)
def test_fused_steps_match_torch_optim_and_leave_the_step_count(reference, settings, step):
    shared = {"lr": 0.1, "weight_decay": 0.2, "maximize": False}
    x, expected, mean, square = random(20), random(20), torch.zeros(20), torch.zeros(20)
    optimizer = getattr(torch.optim, reference)([expected], **settings, **shared)
    for number in (1.0, 2.0, 3.0):
        expected.grad, count = random(20, seed=int(number)), torch.tensor(number)
        step([x], [expected.grad.clone()], [mean], [square], [count], **shared)
        optimizer.step()
        assert count == number
    assert_close(x, expected)


def test_safe_softmax_gives_zeros_for_a_masked_row():
    logits = torch.tensor([[0, math.log(3)], [-math.inf, -math.inf]])
    assert_close(internals.safe_softmax(logits, -1), torch.tensor([[0.25, 0.75], [0, 0]]))
    assert internals.safe_softmax.__name__ == "_safe_softmax"  # a trace knows it by this name


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_backwards_match_autograd(name):
    x, gradient = random(3, 4).requires_grad_(), random(3, 4, seed=1)
    y = getattr(torch, name)(x, 1)
    found = getattr(internals, f"{name}_backward")(gradient, y.detach(), 1, y.dtype)
    assert_close(found, torch.autograd.grad(y, x, gradient)[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_linear_is_a_matrix_product():
    x, weight = random(5, 3), random(4, 3, seed=1)
    assert_close(internals.onednn_linear(x, weight, None, "none", [], ""), x @ weight.T)


def test_fp32_precision_is_the_public_setting():
    before = internals.get_fp32_precision("mkldnn", "matmul")
    assert before == torch.backends.mkldnn.matmul.fp32_precision
    try:
        internals.set_fp32_precision("mkldnn", "matmul", "bf16")
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        internals.set_fp32_precision("mkldnn", "matmul", before)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_versions_count_writes_through_views():
    x = torch.zeros(4)
    before = internals.tensor_version(x)
    assert internals.is_view(x[:2]) and not internals.is_view(x + 1)
    assert internals.tensor_version(x) == before
    x[:2].add_(1)
    assert internals.tensor_version(x) == before + 1


def test_skipping_autograd_dispatch_computes_the_same_and_keeps_no_record():
    x = torch.zeros(4)
    with internals.skip_autograd_dispatch():
        x[:2].add_(1)
    assert x.tolist() == [1, 1, 0, 0] and internals.tensor_version(x) == 0
    x.add_(1)
    assert internals.tensor_version(x) == 1


def test_trees_flatten_in_order_and_come_back():
    leaves, structure = internals.tree_flatten(tree := {"b": (1, [2]), "a": None})
    assert leaves == internals.tree_leaves(tree) == [1, 2, None]
    assert internals.tree_unflatten("xyz", structure) == {"b": ("x", ["y"]), "a": "z"}


def test_norm_bases_cover_the_public_layers():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(kind, internals.BatchNormBase) and issubclass(kind, internals.NormBase)
    assert issubclass(nn.InstanceNorm2d, internals.NormBase)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNormBase)


def test_module_registries_hold_children_parameters_and_buffers():
    module = nn.BatchNorm1d(2, track_running_stats=True)
    module.child = nn.ReLU()
    found = [list(vars(module)[name]) for name in internals.MODULE_REGISTRIES]
    assert found == [["child"], ["weight", "bias"], ["running_mean", "running_var", "num_batches_tracked"]]


def test_gradient_hooks_are_the_registered_ones():
    x = nn.Parameter(torch.zeros(2))
    assert internals.gradient_hooks(x) == ({}, {})
    handle = x.register_hook(torch.neg)
    x.register_post_accumulate_grad_hook(print)
    assert [list(hooks.values()) for hooks in internals.gradient_hooks(x)] == [[torch.neg], [print]]
    handle.remove()
    assert not internals.gradient_hooks(x)[0]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


PRIVATE_ATTRIBUTES = {name for name in (*dir(torch.Tensor), *dir(nn.Module())) if is_private(name)}


def private_uses(source):
    """Private names below `torch`, and private attributes of tensors and modules on anything but `self`."""
    nodes = list(ast.walk(ast.parse(source)))
    from_torch = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, path.split("."))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node.value)
            if root.split(".")[0] in {*from_torch, "aten"} or (
                node.attr in PRIVATE_ATTRIBUTES and root != "self"
            ):
                yield node.attr


def test_the_search_finds_private_uses():
    source = "import torch._dynamo\ntorch._C.f(x._version, self._version, row._replace())"
    assert sorted(private_uses(source)) == ["_C", "_dynamo", "_version"]


def test_no_other_module_uses_a_private_name_of_torch():
    folders = ("fedopt", "server/fedopt_server", "client/fedopt_client")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    found = {str(file.relative_to(ROOT)): set(private_uses(file.read_text("utf-8"))) for file in files}
    users = {file: names for file, names in found.items() if names}
    assert list(users) == ["fedopt/core/torch_internals.py"], users
