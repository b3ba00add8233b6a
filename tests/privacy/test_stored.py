"""Private runs that format 1 stored go on as they began. `whole/` is how each ended there."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import fedopt
from fedopt.core.run_files import read_rows
from tests.support import assert_same_state

STORED = Path(__file__).parents[1] / "stored"
PLAY = "".join(
    f"{name}:\n{'to be or not ' * times}\n\n" for name, times in zip("ABCD", (9, 1, 7, 8), strict=True)
)


def settings_of(name, folder):
    """What its user gave."""
    settings = {"model": "linear", "algorithm": "fedavg", "rounds": 4, "server": {"clients_per_round": 2}}
    settings["privacy"] = {"noise_multiplier": 0.5, "secret": True} if name == "secret" else {"epsilon": 9}
    if name == "speakers":
        (folder / "play.txt").write_text(PLAY)
        data = {"name": name, "path": folder / "play.txt", "length": 4, "min_characters": 50}
        return settings | {"data": data, "model": {"name": "lstm", "embedding": 2, "hidden": 2, "layers": 1}}
    if name == "clients":
        x = np.sin(np.arange(24, dtype=np.float32)).reshape(3, 4, 2)
        return settings | {
            "clients": [
                (own, ["flu", "cold", "flu", rare])
                for own, rare in zip(x, ("flu", "cold", "hiv"), strict=True)
            ]
        }
    data = {"name": "synthetic", "clients": 4, "size": 10, "features": 2, "classes": 2, "train_examples": 25}
    return settings | {"data": data}


def opened(name, tmp_path):
    folder = shutil.copytree(STORED / f"private-{name}", tmp_path / "run")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("/data", str(tmp_path)))
    return folder, settings_of(name, tmp_path)


@pytest.mark.parametrize("from_its_config", [False, True])
@pytest.mark.parametrize("name", ["clients", "speakers", "synthetic"])
def test_a_seeded_run_resumes_to_its_own_result(name, from_its_config, tmp_path):
    folder, settings = opened(name, tmp_path)
    if from_its_config:
        settings = {"config": folder / "config.yaml", "clients": settings.get("clients")}
    result = fedopt.simulate(out=folder, resume=True, **settings)
    assert_same_state(result.model, load_file(folder / "whole/model.safetensors"), tolerance=1e-5)
    for row, expected in zip(result.history, read_rows(folder / "whole/metrics.jsonl"), strict=True):
        assert row | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, abs=1e-4)


def test_a_secret_run_replays_its_releases_and_then_deletes_them(tmp_path):
    folder, settings = opened("secret", tmp_path)
    assert (
        len(list(folder.glob("released-*"))) == 2
    )  # it was killed after round 4, and its checkpoint holds 2
    result = fedopt.simulate(out=folder, resume=True, **settings)
    assert_same_state(result.model, load_file(folder / "whole/model.safetensors"), tolerance=1e-6)
    assert not list(folder.glob("released-*"))
