"""`Strategy` against plain ClientApps, with their messages carried in this process."""

import math

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import fedopt
from fedopt.flower import Strategy
from tests.bridges.fake_grid import FakeGrid, inside_flower  # noqa: F401


def run(strategy, arrays, change, nodes=3, rounds=1):
    """`change(index, state, metrics)` stands for a client's training, and works in place."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        state, metrics = message.content["arrays"].to_torch_state_dict(), {"num-examples": 1}
        change(context.node_config["index"], state, metrics)
        record = ArrayRecord({k: v if isinstance(v, Array) else Array(v) for k, v in state.items()})
        return Message(RecordDict({"arrays": record, "metrics": MetricRecord(metrics)}), reply_to=message)

    grid = FakeGrid(app, [{"index": index} for index in range(nodes)])
    return strategy.start(grid, ArrayRecord(arrays), rounds)


def ours(model, *arguments, **options):
    return Strategy(model, *arguments, fraction_evaluate=0, **options)


def scalar():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 1000), min_size=2, max_size=5))
def test_by_default_it_is_flowers_fedavg(sizes):
    def change(index, state, metrics):
        for tensor in state.values():
            tensor.mul_(0.5).add_(index)
        metrics.update({"num-examples": sizes[index], "train_loss": float(index)})

    model = nn.Linear(3, 2).double()
    mine, theirs = (
        run(strategy, model.state_dict(), change, len(sizes), rounds=2)
        for strategy in (ours(model), FedAvg(fraction_evaluate=0))
    )
    torch.testing.assert_close(mine.arrays.to_torch_state_dict(), theirs.arrays.to_torch_state_dict())
    assert dict(mine.train_metrics_clientapp[2]) == pytest.approx(dict(theirs.train_metrics_clientapp[2]))


def test_ida_of_0_1_and_5_also_with_arrays_by_position():
    strategy = ours(scalar(), "ida")
    result = run(
        strategy, [np.zeros((1, 1), "f4")], lambda index, state, _: state["0"].fill_((0, 1, 5)[index])
    )
    assert result.arrays["0"].numpy().item() == pytest.approx(16 / 11)
    assert strategy.shares[1] == pytest.approx({100: 3 / 11, 101: 6 / 11, 102: 2 / 11})


def test_buffers_are_averaged_and_never_stepped():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[2].running_var.fill_(0.05)
    model.register_buffer("constant", torch.tensor(2**24 + 1))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))

    def change(index, state, metrics):
        metrics["num-examples"] = (1, 3)[index]
        state["2.running_var"].fill_(0.01)
        state["2.running_mean"].fill_((0, 4)[index])
        for name in ("2.num_batches_tracked", "0.weight", "1.weight", "0.bias"):
            state[name] += 1

    optimizer = {"name": "adam", "lr": 0.1, "weight_decay": 0.01}
    result = run(ours(model, server={"optimizer": optimizer}), model.state_dict(), change, nodes=2)
    expected = model.state_dict() | {
        "2.running_var": torch.full([2], 0.01),
        "2.running_mean": torch.full([2], 3.0),
        "2.num_batches_tracked": torch.tensor(1),
        **dict.fromkeys(["0.weight", "1.weight"], model[0].weight.detach() + 0.1),
    }
    state = result.arrays.to_torch_state_dict()
    assert list(state) == list(expected) and torch.equal(state["0.bias"], model[0].bias)
    for name in expected.keys() - {"1.bias", "2.weight", "2.bias"}:
        torch.testing.assert_close(state[name], expected[name])


FAULTS = {
    "not finite": lambda state, metrics: state["weight"].fill_(math.nan),
    "'weight' is [1]": lambda state, metrics: state.update(weight=torch.ones(1)),
    "'weight' is missing": lambda state, metrics: state.clear(),
    "no array 'extra'": lambda state, metrics: state.update(extra=torch.ones(1)),
    "cannot be read": lambda state, _: state.update(weight=Array("float32", (1, 1), "numpy.ndarray", b"?")),
    "claims 0 examples": lambda state, metrics: metrics.update({"num-examples": 0}),
    "claims inf examples": lambda state, metrics: metrics.update({"num-examples": math.inf}),
    "no number 'num-examples'": lambda state, metrics: metrics.clear(),
    "ZeroDivisionError": lambda state, metrics: 1 / 0,
}


def test_bad_updates_are_left_out_and_named():
    def change(index, state, metrics):
        state["weight"].fill_(2 if index == len(FAULTS) else 100)
        if index < len(FAULTS):
            list(FAULTS.values())[index](state, metrics)

    strategy = ours(model := scalar())
    assert run(strategy, model.state_dict(), change, len(FAULTS) + 1).arrays["weight"].numpy() == 2
    for node, reason in enumerate(FAULTS, 100):
        assert reason in strategy.refused[1][node]
    with pytest.raises(fedopt.RunError, match=r"round 1 failed: no usable update.*node 100.*not finite"):
        run(strategy, model.state_dict(), change, 3)


def test_clients_train_from_the_latest_model_while_flower_gets_the_average():
    seen = []

    def change(index, state, metrics):
        seen.append(state["weight"].item())
        state["weight"] += 1

    strategy = ours(model := scalar(), server={"averaging": {}})
    result = run(strategy, model.state_dict(), change, nodes=2, rounds=4)
    assert seen[::2] == [0, 1, 2, 3] and 1 < result.arrays["weight"].numpy() < 4


def test_what_a_strategy_cannot_do_is_refused():
    for algorithm in ("scaffold", "fedprox", "fedsgd", "fednova", "fedbn"):
        with pytest.raises(fedopt.SettingsError, match="changes what clients do"):
            ours(nn.BatchNorm1d(2), algorithm)
    with pytest.raises(fedopt.SettingsError, match="fraction_train"):
        ours(scalar(), server={"clients_per_round": 2})
    with pytest.raises(fedopt.InputError, match="lack the model's 'weight'"):
        run(ours(scalar()), {"other": torch.ones(1)}, None)
