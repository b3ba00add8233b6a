"""What holds for every registered optimizer."""

import pytest
import safetensors.torch
import torch

from fedopt.optim.base import Optimizer
from tests.optim.helpers import Bowls, Descent, assert_close, flat, layout_of, train

LAYOUT = layout_of((4, 3), (4,), (2, 2, 2), ())
BUILT_IN = {
    name: part for name, part in Optimizer.registered().items() if part.__module__.startswith("fedopt.")
}
# Settings that suit a quadratic of unit scale, where the defaults are meant for networks.
SUITED = {
    "adagrad": {"lr": 0.5},
    "adagrad-norm": {"lr": 0.3},
    "adadelta": {"eps": 1e-3},
    "adam": {"lr": 0.1},
    "adamw": {"lr": 0.1, "weight_decay": 1e-4},
    "l4": {"lr": 0.5},
    "rmsprop": {"lr": 0.02},
    "yogi": {"lr": 0.1},
    "torch": {"type": "NAdam", "lr": 0.1},
}
every_optimizer = pytest.mark.parametrize("name", sorted(BUILT_IN))


def descent(name, **options):
    return Descent({"name": name, **SUITED.get(name, {})}, LAYOUT, **options)


@every_optimizer
def test_solves_a_quadratic(name):
    bowls, run = Bowls.random(2, LAYOUT.size), descent(name, rows=2)
    start = bowls.loss(run.x)
    assert (bowls.loss(run.run(bowls, 200)) < 1e-3 * start).all()


@every_optimizer
@pytest.mark.parametrize("same_batch", [True, False])
def test_rows_do_not_affect_each_other(name, same_batch):
    bowls = Bowls.random(3, LAYOUT.size)
    bowls.centre[1] *= 30
    stack = descent(name, rows=3, same_batch=same_batch)
    together = stack.run(bowls, 6)
    assert all(len(tensor) == 3 for tensor in stack.state.values())
    for row in range(3):
        assert_close(descent(name, same_batch=same_batch).run(bowls.row(row), 6)[0], together[row])


@every_optimizer
def test_resumes_from_stored_state(name):
    bowls = Bowls.random(1, LAYOUT.size)
    first, second = descent(name, same_batch=False), descent(name, same_batch=False)
    first.run(bowls, 5)
    second.x, second.number = first.x.clone(), first.number
    second.state = safetensors.torch.load(safetensors.torch.save(first.state))
    assert torch.equal(second.run(bowls, 7), first.run(bowls, 7))


@every_optimizer
@pytest.mark.parametrize("size", [0, 1e-30])
def test_stays_put_on_vanishing_gradients(name, size):
    run = descent(name, dtype=torch.float32)
    for _ in range(12):
        run.feed(torch.full_like(run.x, size))
    assert run.x.abs().max() < 1e-9


@every_optimizer
def test_settings_survive_a_config_file(name):
    optimizer = descent(name).optimizer
    assert Optimizer.model_validate(optimizer.dump()) == optimizer


@pytest.mark.parametrize("name", [name for name in sorted(BUILT_IN) if BUILT_IN[name].only_on != "server"])
def test_a_stack_of_unequal_clients_equals_one_client_at_a_time(name):
    client = {"optimizer": {"name": name, **SUITED.get(name, {})}, "epochs": 2}
    stacked, single = (flat(train(client=client, rounds=1, stack=stack).model) for stack in (True, False))
    assert_close(stacked, single, 1e-9)


@pytest.mark.parametrize("name", [name for name in sorted(BUILT_IN) if BUILT_IN[name].only_on != "client"])
def test_a_run_resumes_to_the_same_bits(name, tmp_path):
    settings = {"algorithm": "fedsgd", "server": {"optimizer": {"name": name, **SUITED.get(name, {})}}}
    train(rounds=3, out=tmp_path, **settings)
    resumed = train(rounds=6, out=tmp_path, resume=True, **settings)
    assert torch.equal(flat(resumed.model), flat(train(rounds=6, **settings).model))


@every_optimizer
@pytest.mark.cuda
def test_a_gpu_takes_the_same_steps(name):
    bowls, there = Bowls.random(2, LAYOUT.size), descent(name, rows=2)
    there.x = there.x.cuda()
    there.state = there.optimizer.init(there.x, LAYOUT)
    reached = there.run(Bowls(bowls.centre.cuda(), bowls.curvature.cuda()), 6)
    assert_close(reached.cpu(), descent(name, rows=2).run(bowls, 6), 1e-5)
