"""A deployed run is the simulation, carried by gRPC."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.deployment.lab import PLUGIN, all_exit, steered

ROOT = Path(__file__).parents[2]
HEART = ROOT.parent / "shared/data/heart-disease"
SKEWED = ["rounds=3", "partition=dirichlet", "partition.clients=3", "model.hidden=[16]"]


def assert_like_simulation(lab, tolerance=2e-5):
    torch.testing.assert_close(lab.model(), lab.model("simulated"), atol=tolerance, rtol=0)
    assert_same_figures(lab)


def assert_same_figures(lab):
    for deployed, simulated in zip(lab.rows(), lab.rows("simulated"), strict=True):
        assert deployed["bytes_up"] > 0 and deployed["bytes_down"] > 0
        for key in simulated.keys() - {"seconds", "bytes_up"}:
            # AUC ranks scores that are rounded to float16, so rounding can make or break a tie.
            assert deployed[key] == pytest.approx(simulated[key], abs=1e-3 if "auc" in key else 1e-4), key


@pytest.mark.parametrize(
    "method",
    [
        "algorithm=fedsgd",
        "algorithm=fedavg server.clients_per_round=2 partition.local_test=0.2",
        "algorithm=ida server.aggregator.intrac=true",
        "algorithm=fedadam loss=cross-entropy loss.class_weights=balanced",
        "algorithm=scaffold server.clients_per_round=2 model.dtype=float64 compression=top-k",
    ],
)
def test_partition_clients_equal_the_simulation(lab, method):
    settings = [*SKEWED, *method.split()]
    parties = [lab.server(*settings), *map(lab.client, range(3))]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), *parties)
    assert_like_simulation(lab)


def test_neither_order_of_arrival_nor_waiting_on_disk_changes_a_bit(lab):
    for out, delays, buffer in (("forward", (0, 0.05, 0.1), 64), ("backward", (0.1, 0.05, 0), 0)):
        server = lab.server(*steered(3, "rounds=3", f"deployment.buffer_mib={buffer}"), out=out)
        all_exit(server, *[lab.client(index, DELAY=delay) for index, delay in enumerate(delays)])
    torch.testing.assert_close(lab.model("forward"), lab.model("backward"), atol=0, rtol=0)
    assert {path.name for path in (lab.folder / "forward").iterdir()} == {
        path.name for path in (lab.folder / "backward").iterdir()
    }


def test_buffers_stay_exact_and_clients_take_the_servers_frozen_weights(lab):
    model = f"{PLUGIN}:awkward"
    settings = ["rounds=2", "algorithm=fedadam", "partition.clients=2", f"model={model}"]
    clients = [lab.client(i, "--model", model, "--save", f"{i}.safetensors", SHIFT=i) for i in range(2)]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), lab.server(*settings), *clients)
    assert_like_simulation(lab, tolerance=1e-4)
    final = lab.model()
    assert final["constant"].shape == () and final["constant"].item() == 2**24 + 1
    assert final["mask"].dtype == torch.bool and final["mask"].tolist() == [True, False]
    assert lab.rows()[0]["bytes_up"] < 2 * final["1.weight"].nbytes
    torch.testing.assert_close(load_file(lab.folder / "1.safetensors"), final, atol=0, rtol=0)


def test_a_site_saves_the_model_with_its_own_layers(lab):
    settings = ["rounds=2", "algorithm=fedbn", "partition.clients=2", "partition.local_test=0.2"]
    settings += ["model.norm=batch", "model.hidden=[8]"]
    clients = [lab.client(index, "--save", f"{index}.safetensors") for index in range(2)]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), lab.server(*settings), *clients)
    assert_like_simulation(lab, tolerance=1e-4)
    first, second = (load_file(lab.folder / f"{index}.safetensors") for index in range(2))
    assert {name for name in first if not torch.equal(first[name], second[name])} >= {
        "2.weight",
        "2.running_mean",
    }
    assert torch.equal(first["1.weight"], second["1.weight"])


def test_a_site_tests_and_saves_the_model_with_its_own_module_state(lab):
    model = f"{PLUGIN}:sharpening"
    settings = ["rounds=2", "algorithm=fedavg", "client.steps=3", f"model={model}"]
    settings += ["partition.clients=2", "partition.local_test=0.2"]
    clients = [lab.client(index, "--model", model, "--save", f"{index}.safetensors") for index in range(2)]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), lab.server(*settings), *clients)
    assert_like_simulation(lab, tolerance=1e-4)
    assert [load_file(lab.folder / f"{i}.safetensors")["_extra_state"].item() for i in range(2)] == [6, 6]


def write_site(path, seed, columns, colours, rows=60):
    rng = np.random.default_rng(seed)
    table = {"age": rng.normal(50 + seed, 10, rows).round(1), "colour": rng.choice(colours, rows)}
    table["outcome"] = np.where(table["age"] + rng.normal(0, 5, rows) > 50, "ill", "well")
    lines = [columns, *zip(*(table[column] for column in columns), strict=True)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(",".join(map(str, line)) for line in lines))
    return path


def test_sites_agree_on_a_table_and_one_is_added_to_the_running_server(lab):
    a = write_site(lab.folder / "sites/a.csv", 1, ["age", "colour", "outcome"], ["red", "green"])
    b = write_site(lab.folder / "sites/b.csv", 2, ["outcome", "colour", "age"], ["green", "blue"])
    test = write_site(lab.folder / "test.csv", 3, ["age", "colour", "outcome"], ["red", "blue"])
    settings = [
        "data=table",
        "data.label=outcome",
        f"data.test_path={test}",
        "model=linear",
        "algorithm=fedavg",
    ]
    lab.certify("b", "a")
    parties = [lab.server(*settings, "rounds=3"), lab.client("b", "--data", b), lab.client("a", "--data", a)]
    all_exit(lab.start("simulate", *settings, "rounds=3", "data.path=sites", "--out", "simulated"), *parties)
    assert_like_simulation(lab)

    server = lab.server("rounds=4", "--resume")
    server.says("listening")
    lab.certify("late")
    late = lab.client(
        "late", "--data", write_site(lab.folder / "c.csv", 4, ["colour", "age", "outcome"], ["red"])
    )
    all_exit(server, late, lab.client("a", "--data", a))
    assert lab.rows(name="clients")[-1]["clients"] == ["a", "late"]


def test_sites_with_arrays_need_no_roster(lab):
    (lab.folder / "sites").mkdir()
    rng = np.random.default_rng(0)
    for name, labels in (("north", [0, 1]), ("south", [1, 2])):
        np.savez(lab.folder / f"sites/{name}.npz", x=rng.normal(size=(40, 5)), y=rng.choice(labels, 40))
    settings = ["data=npz", "algorithm=fedavg", "model=linear", "rounds=2", "deployment.clients=2"]
    clients = [lab.client(name, "--data", f"sites/{name}.npz") for name in ("south", "north")]
    simulation = lab.start("simulate", *settings, "data.path=sites", "--out", "simulated")
    all_exit(simulation, lab.server(*settings), *clients)
    assert_like_simulation(lab)


@pytest.mark.skipif(not HEART.exists(), reason="needs the UCI Heart Disease files")
def test_four_hospitals_equal_the_simulation(lab):
    config, names = (
        ROOT / "examples/heart_disease/config.yaml",
        ["va", "cleveland", "switzerland", "hungarian"],
    )
    lab.certify(*names)
    clients = [lab.client(name, "--data", HEART / f"processed.{name}.data") for name in names]
    all_exit(
        lab.start("simulate", config, f"data.path={HEART}", "--out", "simulated"),
        lab.server(config),
        *clients,
    )
    # Only the margin between the classes is determined: Muon magnifies rounding in what softmax ignores.
    deployed, simulated = (
        {k: t[1] - t[0] for k, t in lab.model(out).items()} for out in ("run", "simulated")
    )
    torch.testing.assert_close(deployed, simulated, atol=1e-3, rtol=0)
    assert_same_figures(lab)
    assert lab.rows()[-1]["test_accuracy"] > 0.75


def test_a_private_run_keeps_no_record_of_who_took_part(lab):
    settings = ["privacy.noise_multiplier=1", "server.clients_per_round=1"]
    server = lab.server("model=linear", "partition.clients=3", "rounds=12", *settings)
    all_exit(server, *map(lab.client, range(3)))
    assert [row["clients"] for row in lab.rows()] == [None] * 12 and lab.rows()[-1]["epsilon"] > 0
    assert load_file(lab.folder / "run/checkpoint.safetensors")["executor/counted"].numel() == 0
