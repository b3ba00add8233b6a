"""Credentials, a run and its clients' state of format 1. The certificates last a hundred years."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedopt.core.errors import InputError
from fedopt_server.certificates import issue
from fedopt_server.roster import read_roster
from tests.deployment.lab import all_exit

STORED = Path(__file__).parents[1] / "stored/deployment"
SETTINGS = ["data={name: synthetic, clients: 2, features: 3, classes: 2, size: 20}", "model=linear"]


@pytest.fixture
def stored(lab):
    shutil.copytree(STORED, lab.folder, dirs_exist_ok=True)
    lab.secure = True
    return lab


def test_a_run_resumes_to_its_own_result_and_a_struck_client_stays_out(stored):
    folder = stored.folder / "credentials"
    roster = folder / "server/roster.txt"
    roster.write_text("".join(line for line in roster.read_text().splitlines(True) if "struck" not in line))
    issue(folder, [], ["new"])
    shutil.rmtree(folder / "server")
    issue(folder, ["127.0.0.1"], [])
    assert list(read_roster(folder / "server")) == ["c0", "c1", "new"]

    server = stored.server("rounds=4", "--resume")
    stored.client("struck", "--partition", 0).exits(2, "not on the server's roster")
    all_exit(server, stored.client(0), stored.client(1))
    torch.testing.assert_close(stored.model(), load_file(STORED / "after-4-rounds.safetensors"))


def test_a_run_keeps_its_quorum_of_one(stored):
    settings = [*SETTINGS, "algorithm=scaffold", "rounds=3", "deployment.gather=0"]
    all_exit(stored.server(*settings, "--resume"), stored.client(0))
    assert [row["clients"] for row in stored.rows()] == [2, 2, 1]


def test_a_roster_that_only_the_servers_folder_had_is_not_guessed(stored):
    shutil.rmtree(stored.folder / "credentials/server")
    with pytest.raises(InputError, match=r"lost its roster.*c0, c1, struck"):
        issue(stored.folder / "credentials", ["127.0.0.1"], [])
