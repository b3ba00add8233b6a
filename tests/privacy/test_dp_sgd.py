"""Privacy for each example or person, simulated: what is really added, and what it is said to cost."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedopt
from fedopt.privacy.randomness import Secret, Seeded, poisson_sample
from tests.privacy.test_clipping import one_by_one
from tests.support import random_clients

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is", "ignore:divide by zero.*:RuntimeWarning")
QUIET = {"unit": "example", "noise_multiplier": 1e-6, "secret": False}
WHOLE = {"steps": 1, "batch_size": "full", "optimizer": {"lr": 1}}
SCHEMA = {"name": "table", "label": "ill", "classes": [0, 1], "features": {"a": {}, "b": {}}}


class Distilling(fedopt.Algorithm, name="distilling"):
    def client_loss(self, model, batch, context):
        outputs = model(batch[0])
        return context.loss(outputs, batch[1]) + F.mse_loss(outputs, context.global_model(batch[0]))


def network(width=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3)).double()


def vector(model):
    return parameters_to_vector(model.parameters()).detach()


def run(**settings):
    return fedopt.simulate(**{"algorithm": "fedavg", "rounds": 1, "client": WHOLE, **settings})


def visits(people, seed=0):
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(people), rng.integers(1, 5, people))
    a, b = rng.normal(size=(2, len(patient)))
    ill = (a + 0.3 * rng.normal(size=len(a)) > 0).astype(int)
    return pd.DataFrame({"patient": [f"p{seed}-{n}" for n in patient], "a": a, "b": b, "ill": ill})


@pytest.mark.parametrize("secure", [None, {"min_clients": 3}], ids=["own noise", "shared noise"])
@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_one_step_a_round_is_dp_sgd_on_the_pooled_examples(algorithm, secure):
    model, clients = network(), random_clients([30, 7, 13])
    trained = run(
        model=model,
        clients=clients,
        algorithm=algorithm,
        rounds=3,
        client=WHOLE | {"optimizer": {"lr": 0.5}},
        server={"optimizer": {"name": "sgd", "lr": 0.5 if algorithm == "fedsgd" else 1, "momentum": 0.9}},
        privacy=QUIET | {"clip": 0.7, "examples": 50},
        secure_aggregation=secure,
    ).model
    (x, y), velocity = map(torch.cat, zip(*clients, strict=True)), 0
    for _ in range(3):
        velocity = 0.9 * velocity + one_by_one(model, x, y, np.arange(50)[:, None], 0.7) / 50
        vector_to_parameters(vector(model) - 0.5 * velocity, model.parameters())
    torch.testing.assert_close(vector(trained), vector(model), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "algorithm", ["fedprox", "scaffold", "fednova", "feddyn", "fedper", "distilling", "kept adam"]
)
def test_without_noise_or_clipping_a_method_does_what_it_does_without_privacy(algorithm):
    client = {"steps": 3, "batch_size": "full"}
    if algorithm == "kept adam":
        algorithm, client = (
            "fedavg",
            client | {"optimizer": {"name": "adam", "eps": 0.1}, "keep_optimizer": True},
        )
    settings = {"model": network(), "clients": random_clients([8, 8, 8]), "algorithm": algorithm, "rounds": 2}
    private = run(**settings, client=client, privacy=QUIET | {"clip": 20, "examples": 24})
    torch.testing.assert_close(
        vector(private.model), vector(run(**settings, client=client).model), atol=3e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("secure", "draws"),
    [(None, 5), (True, 5 / 3), ({"min_clients": 5}, 1)],
    ids=["own", "most stay", "all stay"],
)
def test_the_noise_really_added(secure, draws):
    model = nn.Linear(4000, 3, bias=False)
    clients = [(torch.zeros(4, 4000), torch.zeros(4).long())] * 5  # whose gradients are zero
    privacy = {"unit": "example", "noise_multiplier": 1.7, "clip": 0.3, "examples": 20}
    one, other = (
        (
            vector(run(model=model, clients=clients, privacy=privacy, secure_aggregation=secure).model)
            - vector(model)
        )
        * 20
        / (1.7 * 0.3 * math.sqrt(draws))
        for _ in range(2)
    )
    assert one.std() == pytest.approx(1, abs=0.035) and stats.kstest(one, "norm").pvalue > 1e-6
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


def test_secret_noise_is_gaussian_into_its_tails_and_never_repeats():
    Secret().add_noise(1, "", noise := torch.zeros(1_000_001, dtype=torch.float64), 3)
    assert stats.kstest(noise[::10] / 3, "norm").pvalue > 1e-6 and len(noise.unique()) == len(noise)
    assert 25 < (noise.abs() > 12).sum() < 110  # 63 are expected
    assert abs(np.corrcoef(noise[: 1 << 14] ** 2, noise[1 << 14 : 1 << 15] ** 2)[0, 1]) < 0.05


@pytest.mark.parametrize("randomness", [Secret(), Seeded(0)], ids=["secret", "seeded"])
def test_each_example_is_drawn_by_itself(randomness):
    drawn = np.zeros((4000, 12))
    for round, row in enumerate(drawn):
        row[poisson_sample(randomness, round, "batch", 12, 0.3)] += 1
    assert np.abs(drawn.mean(0) - 0.3).max() < 0.04 and drawn.max() == 1
    assert np.abs(np.corrcoef(drawn.T) - np.eye(12)).max() < 0.09
    assert drawn.sum(1).var() == pytest.approx(12 * 0.3 * 0.7, rel=0.12)


def test_batches_have_the_planned_rate_and_are_divided_by_their_expected_size():
    """Example i moves only weight i, by the clip for each batch that has it."""
    model, x = nn.Linear(400, 1, bias=False), torch.eye(400)
    client = {"steps": 20, "batch_size": 40, "optimizer": {"lr": 40}}
    settings = {"clients": [(x, torch.full((400, 1), 1e6))], "loss": "squared", "client": client}
    times = vector(run(model=model, **settings, privacy=QUIET | {"examples": 400}).model) - vector(model)
    assert (times - times.round()).abs().max() < 1e-3
    assert times.mean() == pytest.approx(2, abs=0.25) and times.var() == pytest.approx(1.8, abs=0.5)


@pytest.mark.parametrize("scale", [1, 1e6, 1e200, math.nan])
def test_one_examples_largest_influence_is_the_clip_even_if_the_model_mixes_its_batch(scale):
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x + x.mean(0))

    model, clients = Mixing(6, 3).double(), random_clients([20, 20])
    x, y = clients[1]
    wrong = model(x[:1] * (1 if math.isnan(scale) else scale)).argmin(1)
    more = [clients[0], (torch.cat([x, x[:1] * scale]), torch.cat([y, wrong]))]
    privacy = {"unit": "example", "epsilon": 1, "secret": False, "clip": 0.5, "examples": 40}
    one, other = (run(model=model, clients=own, privacy=privacy) for own in (clients, more))
    influence = 40 * (vector(one.model) - vector(other.model)).norm()
    assert influence == pytest.approx(0.5 if scale < 1e100 else 0, abs=1e-9)
    assert [row | {"seconds": 0} for row in one.history] == [row | {"seconds": 0} for row in other.history]


@pytest.mark.parametrize(("unit", "influence"), [("group", 0.1), ("example", 3.0)])
def test_a_patient_with_thirty_rows_counts_once_as_a_group(tmp_path, unit, influence):
    frame = visits(30)
    more = pd.concat([frame, pd.DataFrame({"patient": ["new"] * 30, "a": 9.0, "b": 0.0, "ill": 0})])
    data = SCHEMA | {"path": tmp_path / "visits.csv", "group": "patient", "test_fraction": 0}
    models = []
    for own in (frame, more):
        own.to_csv(data["path"], index=False)
        model = nn.Linear(2, 2)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        privacy = {"unit": unit, "epsilon": 1, "secret": False, "clip": 0.1, "examples": 30}
        models.append(vector(run(data=data, model=model, partition={"clients": 3}, privacy=privacy).model))
    assert 30 * (models[0] - models[1]).norm() == pytest.approx(influence, rel=1e-3)


@pytest.mark.parametrize(("batch", "epochs", "noise"), [(20, 2, 1.1), (100, 1, 2.5), ("full", 3, 9)])
def test_epsilon_agrees_with_opacus(batch, epochs, noise):
    from opacus.accountants import PRVAccountant, RDPAccountant

    settings = {"model": network(), "clients": random_clients([400, 400]), "rounds": 2}
    privacy = {"unit": "example", "noise_multiplier": noise, "examples": 800}
    rows = run(**settings, client={"batch_size": batch, "epochs": epochs}, privacy=privacy).history
    rate = 1 if batch == "full" else batch / 400
    renyi, tight = RDPAccountant(), PRVAccountant()
    for row in rows:
        renyi.history = tight.history = [(noise, rate, round(row["round"] * epochs / rate))]
        assert row["epsilon"] == pytest.approx(renyi.get_epsilon(1e-5), rel=0.005)
    assert rows[-1]["epsilon"] > tight.get_epsilon(1e-5)


def test_the_budget_covers_the_count_and_the_busiest_site_and_is_used_up(tmp_path):
    from opacus.accountants import RDPAccountant

    settings = {"model": network(), "clients": random_clients([50] * 8), "server": {"clients_per_round": 2}}
    privacy = {"unit": "example", "epsilon": 2}
    result = run(**settings, rounds=12, client={"batch_size": 25}, privacy=privacy, out=tmp_path)
    ledger = json.loads((tmp_path / "privacy-ledger.json").read_text())
    plan, busiest, opacus = ledger["plans"]["training"], max(ledger["rounds"].values()), RDPAccountant()
    opacus.history = [(plan["noise"], plan["rate"], busiest * plan["steps"])]
    assert busiest < 12 and sum(ledger["rounds"].values()) == 24 and ledger["plans"]["examples"] != 50
    assert 1.95 < opacus.get_epsilon(1e-5) < result.history[-1]["epsilon"] - 0.01 < 1.99


def test_a_secret_run_shows_no_count_loss_or_time_and_one_noisy_test(tmp_path):
    (sites := tmp_path / "sites").mkdir()
    for seed in range(2):
        visits(1500, seed).to_csv(sites / f"{seed}.csv", index=False)
    data = SCHEMA | {"path": sites, "group": "patient"}
    result = fedopt.simulate(
        data=data, rounds=5, privacy={"unit": "group", "epsilon": 2}, out=tmp_path / "run"
    )
    *earlier, last = result.history
    assert {key for row in earlier for key, value in row.items() if value is not None} == {
        "round",
        "clients",
        "epsilon",
    }
    assert (
        last["test_accuracy"] > 0.7 and last["epsilon"] <= 2 and last["train_loss"] is last["seconds"] is None
    )
    record = json.loads((tmp_path / "run/clients.jsonl").read_text().splitlines()[-1])
    assert record["weights"] == [0.5, 0.5] and "auc" not in record["test"]["0"]
    assert not (tmp_path / "run/partition.json").exists()
    assert "examples" not in json.loads((tmp_path / "run/run.json").read_text())


def test_test_figures_are_the_exact_ones_with_the_planned_noise(tmp_path):
    model, clients, ((x, y),) = network(), random_clients([5] * 150), random_clients([90], seed=1)
    settings = {"model": model, "clients": clients, "local_test": [(x, y)] * 150}
    client = WHOLE | {"optimizer": {"lr": 0}}
    row = run(**settings, client=client, privacy={"unit": "example", "epsilon": 2}, out=tmp_path).history[-1]
    assert row["test_accuracy"] == pytest.approx((model(x).argmax(1) == y).double().mean().item(), abs=0.015)
    assert row["test_loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), abs=0.1)
    counts = [
        own["examples"] for own in json.loads((tmp_path / "clients.jsonl").read_text())["test"].values()
    ]
    noise = json.loads((tmp_path / "privacy-ledger.json").read_text())["plans"]["test"]["noise"]
    assert 2 < noise < 2.3 and np.std(counts) == pytest.approx(noise * math.sqrt(2 / 0.8), rel=0.3)


def test_unseen_clients_are_tested_within_the_budget():
    partition = {"clients": 4, "unseen": 0.25, "local_test": 0.3}
    (row,) = fedopt.simulate(
        model="linear", rounds=1, partition=partition, privacy={"unit": "example"}
    ).history
    assert {"unseen_accuracy", "local_test_accuracy"} < row.keys() and row["epsilon"] <= 8


def test_rows_cut_from_one_table_are_tested_with_noise_too(tmp_path):
    visits(400).to_csv(path := tmp_path / "visits.csv", index=False)
    data = SCHEMA | {"path": path, "group": "patient"}
    first, last = fedopt.simulate(data=data, rounds=2, privacy={"unit": "group"}).history
    assert "test_loss" not in first and "test_loss" in last and "test_auc" not in last


def test_a_round_that_is_run_again_is_paid_for_again_and_the_budget_holds(tmp_path, caplog):
    settings = {
        "model": network(),
        "clients": random_clients([20, 20]),
        "algorithm": "fedavg",
        "out": tmp_path,
    }
    settings |= {"rounds": 4, "privacy": {"unit": "example", "epsilon": 1}}
    with fedopt.Simulation(**settings) as simulation:
        next(simulation), simulation.result()
        early = {
            name: (tmp_path / name).read_bytes() for name in ("checkpoint.safetensors", "privacy-ledger.json")
        }
        shown = next(simulation)
    latest = (tmp_path / "privacy-ledger.json").read_bytes()
    (tmp_path / "privacy-ledger.json").write_bytes(early["privacy-ledger.json"])
    with pytest.raises(fedopt.InputError, match="older than the checkpoint"):
        fedopt.simulate(**settings, resume=True)
    (tmp_path / "privacy-ledger.json").write_bytes(latest)
    (tmp_path / "checkpoint.safetensors").write_bytes(early["checkpoint.safetensors"])
    rows = fedopt.simulate(**settings, resume=True).history
    assert [row["clients"] for row in rows] == [2, 2, 2, 0] and "round 4 is skipped" in caplog.text
    assert shown["epsilon"] < rows[1]["epsilon"] < rows[2]["epsilon"] == rows[3]["epsilon"] <= 1
    with pytest.raises(fedopt.SettingsError, match="the budget is 1"):
        fedopt.simulate(**settings | {"rounds": 5}, resume=True)


def test_a_seeded_run_resumes_to_the_same_bits(tmp_path):
    settings = {"model": network(), "clients": random_clients([60, 40]), "algorithm": "scaffold"}
    settings["privacy"] = {"unit": "example", "noise_multiplier": 1, "secret": False}
    fedopt.simulate(**settings, rounds=2, out=tmp_path)
    resumed, whole = (
        fedopt.simulate(**settings, rounds=4, out=tmp_path, resume=True),
        fedopt.simulate(**settings, rounds=4),
    )
    assert torch.equal(vector(resumed.model), vector(whole.model))
    assert resumed.history[-1]["epsilon"] == whole.history[-1]["epsilon"]


def test_diagnostics_give_exact_figures_in_every_round():
    privacy = {"unit": "example", "diagnostics": True}
    rows = fedopt.simulate(model="linear", rounds=2, partition={"local_test": 0.2}, privacy=privacy).history
    assert all(row["train_loss"] > 1 and "local_test_f1" in row for row in rows)


def test_the_defaults_learn_whatever_the_clip():
    for clip in (0.1, 1):
        privacy = {"unit": "example", "epsilon": 8, "clip": clip, "secret": False}
        rows = fedopt.simulate(model="linear", rounds=30, partition={"clients": 3}, privacy=privacy).history
        assert rows[-1]["test_accuracy"] > 0.8


class Peeking(fedopt.Algorithm, name="peeking"):
    def client_update(self, work):
        return {"delta": work.delta() + work.population.sizes(work.clients)[0]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "peeking"}, "reads the examples other than"),
        ({"algorithm": "q-ffl"}, "reads the clients' losses"),
        ({"algorithm": "fedsam"}, "more gradients than the round pays for"),
        ({"algorithm": "moon"}, "moon's `client_start`"),
        ({"client": {"optimizer": "adagrad-norm"}}, "reads the loss"),
        ({"client": {"svrg": True}}, "client.svrg"),
        ({"server": {"sampler": "by-size"}}, "server.sampler"),
        ({"finetune": True}, "finetune"),
        ({"model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)).double()}, "running statistics"),
        ({"privacy": {"unit": "group"}}, "the data names none"),
        ({"privacy": {"unit": "example", "shared_noise": True}}, "needs secure_aggregation"),
        ({"privacy": {"unit": "example", "epsilon": 1, "noise_multiplier": 0.5}}, "the budget is 1"),
        ({"privacy": {"unit": "patient"}}, "privacy.unit"),
        ({"privacy": {"examples": 5}}, "is for privacy.unit=example"),
    ],
)
def test_what_is_not_covered_is_refused(settings, message):
    base = {
        "model": network(),
        "clients": random_clients([9, 9]),
        "privacy": {"unit": "example"},
        "client": {},
    }
    with pytest.raises((fedopt.SettingsError, fedopt.RunError), match=message):
        run(**base | settings)
