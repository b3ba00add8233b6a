"""Schedules, averaging, early stopping and warm starts, in whole runs."""

import pytest
import safetensors.torch
import torch
from torch import nn

import fedopt
from fedopt.optim.progress import Patience
from fedopt.optim.schedules import Cosine, Exponential
from tests.optim.helpers import CLIENTS, assert_close, flat, network, train
from tests.support import assert_same_state, random_clients

# Random labels, so that the validation loss soon rises.
OVERFITTING = {
    "model": "mlp",
    "data": {"name": "python", "clients": random_clients([30, 20]), "validation": 0.3},
    "clients": None,
    "client": {"optimizer": {"lr": 0.1}},
}
NEVER_ENOUGH = {"name": "adaptive", "patience": 2, "tolerance": 1e9}


def rates_of(side, schedule, rounds):
    """Under a loss of constant slope 1, the bias moves by the rate."""
    model = nn.Linear(6, 1).double()
    settings = {"client": {"optimizer": {"lr": 1}, "steps": 1}, "server": {}}
    settings[side]["schedule"] = schedule
    runs = [
        train(model=model, loss=lambda scores, _: scores.mean(), rounds=count, **settings).model
        for count in range(1, rounds + 1)
    ]
    return -torch.cat([each.bias.detach() for each in [model, *runs]]).diff()


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "invscaling", "power": 1}, [1, 1 / 2, 1 / 3]),
        ({"name": "exponential", "gamma": 0.5}, [1, 0.5, 0.25]),
        ({"name": "cosine", "warmup": 2, "length": 4, "floor": 0.2}, [0.5, 1, 1, 0.6, 0.2, 0.2]),
        (NEVER_ENOUGH, [1, 1, 1, 0.2, 0.2, 0.04]),
    ],
)
def test_schedules_reach_either_side(side, schedule, expected):
    assert_close(rates_of(side, schedule, len(expected)), expected)


@pytest.mark.parametrize("every", [1, 3])
def test_exponential_is_torchs(every):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    oracle = torch.optim.lr_scheduler.StepLR(optimizer, every, gamma=0.8)
    for number in range(1, 10):
        rate = Exponential(gamma=0.8, every=every).at(0.3, number, 9, 0)
        assert rate == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


def test_cosine_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    oracle = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=9, eta_min=0.03)
    for number in range(1, 10):
        assert Cosine(floor=0.1).at(0.3, number, 9, 0) == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


@pytest.mark.parametrize(("monitor", "sign"), [("validation_loss", 1), ("validation_accuracy", -1)])
def test_patience_runs_out_only_after_checks_in_a_row(monitor, sign):
    rule = Patience(monitor=monitor, patience=2, tolerance=0.1)
    state, seen = rule.start(), []
    for figure in [5, 6, 4, 3.95, 3.9, 1]:
        seen.append((rule.observe(sign * figure, state), int(state["plateaus"])))
    assert seen == [(True, 0), (False, 0), (True, 0), (True, 0), (True, 1), (True, 1)]


@pytest.mark.parametrize(
    ("averaging", "shares"),
    [
        ({"power": 0}, [1 / 4] * 4),
        ({"power": 0, "start": 2}, [0, 1 / 3, 1 / 3, 1 / 3]),
        ({"power": 1}, [0.1, 0.2, 0.3, 0.4]),
        ({"power": 0, "decay": 0.5}, [1 / 8, 1 / 8, 1 / 4, 1 / 2]),
        ({"last": 3}, [0, 1 / 3, 1 / 3, 1 / 3]),
    ],
)
def test_the_average_is_published_and_does_not_feed_back(averaging, shares):
    settings = {
        "model": nn.Sequential(nn.BatchNorm1d(6), network()).double(),
        "client": {"batch_size": "full"},
    }
    states = [train(rounds=count, **settings).model.state_dict() for count in range(1, 5)]
    averaged = train(rounds=4, server={"averaging": averaging}, **settings).model.state_dict()
    for name, value in averaged.items():
        mean = sum(share * state[name] for share, state in zip(shares, states, strict=True))
        assert_close(value, mean if value.is_floating_point() else states[-1][name])


@pytest.mark.parametrize("restore_best", [True, False])
def test_early_stopping(restore_best):
    stopping = {"patience": 3, "tolerance": 0, "restore_best": restore_best}
    result = train(rounds=50, server={"early_stopping": stopping}, **OVERFITTING)
    stopped = len(result.history)
    losses = [row["validation_loss"] for row in train(rounds=stopped, **OVERFITTING).history]
    assert stopped == losses.index(min(losses)) + 1 + 3
    kept = stopped - 3 if restore_best else stopped
    assert_same_state(result.model, train(rounds=kept, **OVERFITTING).model, 0)
    assert result.history[-1]["validation_loss"] == losses[kept - 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"server": {"averaging": True, "schedule": "invscaling"}},
        {"server": {"averaging": {"last": 3}, "optimizer": "muon"}},
        {"server": {"schedule": NEVER_ENOUGH}, "client": {"schedule": {**NEVER_ENOUGH, "patience": 3}}},
        {"server": {"early_stopping": {"patience": 4, "tolerance": 1e9}}},
        {"server": {"early_stopping": {"patience": 4, "tolerance": 1e9, "restore_best": False}}},
    ],
)
def test_resumes_to_the_same_bits(settings, tmp_path):
    settings = OVERFITTING | settings
    whole = train(rounds=6, **settings)
    for rounds in (3, 6, 6):
        resumed = train(rounds=rounds, out=tmp_path, resume=True, **settings)
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert [row | {"seconds": 0} for row in resumed.history] == [
        row | {"seconds": 0} for row in whole.history
    ]


@pytest.mark.parametrize("leaf", ["", "model.safetensors"])
def test_a_warm_start_carries_on_from_the_saved_model(leaf, tmp_path):
    train(rounds=2, out=tmp_path)
    carried_on = train(model=network(seed=1), rounds=1, server={"warm_start": tmp_path / leaf})
    assert_same_state(carried_on.model, train(rounds=3).model, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.weight": None}, "lacks the model's tensor '0.weight'"),
        ({"0.weight": torch.zeros(1, 6)}, r"'0.weight' is \[1, 6\]"),
        ({"9.weight": torch.zeros(1)}, "has a tensor '9.weight'"),
        ({"0.weight": torch.full((5, 6), torch.nan)}, "NaN"),
        ({"2.bias": torch.zeros(3)}, "frozen tensor '2.bias' differs"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(change, message, tmp_path):
    model, file = network(), tmp_path / "saved.safetensors"
    model[2].bias.requires_grad_(False)
    safetensors.torch.save_file(
        {k: v for k, v in (model.state_dict() | change).items() if v is not None}, file
    )
    with pytest.raises(fedopt.SettingsError, match=f"server.warm_start: .*{message}"):
        train(model=model, server={"warm_start": file})


def test_a_warm_start_needs_a_saved_model_of_the_same_classes(tmp_path):
    torch.save(network().state_dict(), tmp_path / "pickled.pt")
    train(clients=[(x, y % 2) for x, y in CLIENTS], out=tmp_path / "run")
    reasons = {"absent": "cannot read", "pickled.pt": "cannot read", "": "not a run folder", "run": "classes"}
    for leaf, reason in reasons.items():
        with pytest.raises(fedopt.SettingsError, match=f"server.warm_start: .*{reason}"):
            train(server={"warm_start": tmp_path / leaf})
