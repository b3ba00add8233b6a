"""The torch that is declared, and the cores that are used."""

import re
import tomllib
from pathlib import Path

import torch

from fedopt.sweeps.pool import ProcessPool

ROOT = Path(__file__).parents[1]


def test_ci_installs_the_lowest_torch_that_is_declared():
    dependencies = " ".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (floor,) = re.findall(r"torch>=(\d+\.\d+)", dependencies)
    assert f"torch=={floor}.0" in (ROOT / ".ci/run").read_text()


def test_a_sweeps_workers_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda cores: 1)
    assert ProcessPool(None, 10, []).size == 1
