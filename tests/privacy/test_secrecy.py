"""What a private run gives away, and what it refuses."""

import json
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedopt
from fedopt.core.run_files import read_rows
from tests.scripted import Vector, scripted_engine
from tests.support import assert_same_state, random_clients

LOCAL_TESTS = {"model": "linear", "rounds": 2, "partition": {"name": "iid", "local_test": 0.2}}


def test_the_seed_tells_nothing_of_noise_or_sampling_unless_a_simulation_asks():
    def play(simulated, **privacy):
        engine = scripted_engine(
            Vector(9), 200, lambda *_: {}, simulated, server={"clients_per_round": 50}, privacy=privacy
        )
        torch.manual_seed(0)
        engine.run_round()
        return engine.executor.cohorts, engine.model.weights.parameters.tolist()

    assert play(simulated=True, secret=False) == play(simulated=True, secret=False)
    for settings in ({"simulated": True, "epsilon": 2}, {"simulated": False, "secret": False}):
        for one, other in zip(play(**settings), play(**settings), strict=True):
            assert one != other


def test_a_deployments_records_and_log_do_not_tell_who_took_part(caplog):
    def script(round, client):
        return {"examples": -client % 2}

    engine = scripted_engine(Vector(1), 40, script, False, server={"clients_per_round": 30}, privacy={})
    engine.executor.evaluate = lambda task: pytest.fail("clients were asked for their test figures")
    for number in (1, 2):
        record = engine.run_round()
        assert {key for key, value in record.row.items() if value is not None} == {"round", "epsilon"}
        assert record.clients == {"round": number}
    assert len(caplog.messages) == 1 and not any(map(str.isdigit, caplog.messages[0]))


def test_a_secret_runs_folder_holds_nothing_from_clients(tmp_path):
    fedopt.simulate(**LOCAL_TESTS, privacy={}, compression="top-k", out=tmp_path)
    files = {path.name for path in tmp_path.rglob("*") if not path.name.startswith(".")}
    assert files == {
        *("config.yaml", "run.json", "privacy.json", "metrics.jsonl", "clients.jsonl"),
        *("initial.json", "model.safetensors", "checkpoint.safetensors"),
    }
    assert "examples" not in json.loads((tmp_path / "run.json").read_text())
    assert not [name for name in load_file(tmp_path / "checkpoint.safetensors") if "executor" in name]
    assert read_rows(tmp_path / "clients.jsonl") == [{"round": 1}, {"round": 2}]
    row = read_rows(tmp_path / "metrics.jsonl")[-1]
    assert row["train_loss"] is row["clients"] is row["bytes_up"] is None
    assert "test_accuracy" in row and "local_test_accuracy" not in row


def test_a_simulation_reports_on_clients_data_only_when_asked():
    quiet = fedopt.simulate(**LOCAL_TESTS, privacy={"secret": False})
    asked = fedopt.simulate(**LOCAL_TESTS, privacy={"diagnostics": True})
    assert quiet.history[-1]["train_loss"] is None and "local_test_loss" not in quiet.history[-1]
    assert asked.history[-1]["train_loss"] > 0 and asked.history[-1]["local_test_loss"] > 0
    assert_same_state(quiet.model, asked.model, tolerance=0)


def test_nothing_gets_into_the_model_through_buffers():
    model = Vector(1, table=torch.ones(1, dtype=torch.float64), seen=torch.tensor(3))
    engine = scripted_engine(model, 2, lambda *_: {"buffers": [0.123], "counters": [77]}, False, privacy={})
    engine.run_round()
    assert (engine.model.weights.buffers.item(), engine.model.weights.counters.item()) == (1, 3)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(x.max())
        return super().forward(x)


class Chatty(fedopt.Algorithm, name="test-chatty"):
    def fields(self, layout):
        return super().fields(layout) | {"gossip": super().fields(layout)["delta"]}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *[
            ({"server": {"aggregator": name}}, "sum of clipped")
            for name in ("ida", "median", "krum", "norm-clip")
        ],
        *[({"algorithm": name}, "privacy") for name in ("scaffold", "fednova", "fedexp", "test-chatty")],
        ({"model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))}, "running statistics of '0'"),
        ({"model": Remembering()}, "the buffer 'largest'"),
        ({"algorithm": "fedsgd", "server": {"optimizer": "lbfgs"}}, "privacy"),
        ({"algorithm": "fedsgd", "server": {"optimizer": "polyak"}}, "privacy"),
        ({"server": {"schedule": "adaptive"}}, "privacy"),
        ({"server": {"early_stopping": {"monitor": "train_loss"}}}, "privacy"),
        ({"loss": {"name": "cross-entropy", "class_weights": "balanced"}}, "class counts"),
        ({"data": {"validation": 0.2}}, "clients' own examples"),
        ({"data": {"validation": 0.2}, "partition": "iid"}, "clients' own examples"),
        ({"data": {"train_examples": 20}}, "one client's size changes"),
        ({"faults": {"noisy_labels": 0.5}}, "one client's size changes"),
        ({"privacy": {"delta": 0.25}}, "exposed outright"),
        ({"privacy": {"secret": True, "diagnostics": True}}, "seeded simulations only"),
        ({"privacy": {"epsilon": 8, "noise_multiplier": 2}, "rounds": 50}, "pays for 9"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_before_training(settings, reason):
    clients, played = random_clients([9] * 4, dtype=torch.float32), []
    with pytest.raises(fedopt.SettingsError, match=reason):
        fedopt.simulate(
            clients=clients, callbacks=[played.append], **{"model": "linear", "privacy": {}, **settings}
        )
    assert not played


def test_frozen_running_statistics_are_allowed():
    model = nn.Sequential(nn.BatchNorm1d(6).eval(), nn.Linear(6, 3))
    result = fedopt.simulate(model=model, clients=random_clients([9, 9]), rounds=1, privacy={})
    assert torch.equal(result.model[0].running_var, torch.ones(6))


def test_a_tables_schema_must_be_declared_or_called_public(tmp_path):
    for site in "ab":
        (tmp_path / f"{site}.csv").write_text("age,sick\n" + "31,no\n58,yes\n" * 5)
    data, settings = {"name": "table", "path": tmp_path, "label": "sick"}, {"model": "linear", "rounds": 1}
    with pytest.raises(fedopt.SettingsError, match="does not cover the schema"):
        fedopt.simulate(data=data, privacy={}, **settings)
    declared = data | {"features": {"age": {"mean": 50, "std": 10}}, "classes": ["no", "yes"]}
    for own, privacy in [(declared, {}), (data, {"public_schema": True})]:
        assert fedopt.simulate(data=own, privacy=privacy, **settings).history[0]["epsilon"] <= 8


@pytest.mark.parametrize("secret", [True, False])
def test_tensorboard_gets_the_time_only_if_the_rows_do(secret, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"model": "linear", "server": {"clients_per_round": 5}, "trackers": ["tensorboard"]}
    privacy = {"noise_multiplier": 1, "secret": secret}
    for rounds in (2, 3):
        result = fedopt.simulate(**settings, privacy=privacy, rounds=rounds, out=tmp_path, resume=True)
    events = reading.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    points = events.Scalars("round/epsilon")
    assert [point.value for point in points] == pytest.approx([row["epsilon"] for row in result.history])
    times = [events.FirstEventTimestamp(), *(point.wall_time for point in points)]
    assert times == pytest.approx([0 if secret else time.time()] * 4, abs=600)
    assert not [path for path in (tmp_path / "tensorboard").iterdir() if str(time.time())[:5] in path.name]
