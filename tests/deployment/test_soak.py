"""Hundreds of rounds while clients and the server are killed at random."""

import random
import time

import pytest
import torch

from tests.deployment.lab import PLUGIN, all_exit

CLIENTS = 3
SMALL = [
    f"partition.clients={CLIENTS}",
    "client.steps=1",
    "evaluate_every=0",
    "deployment.grace=0.1",
    "--resume",
]


def soak(lab, settings, rounds, kills, seed, *client_words):
    rng = random.Random(seed)

    def start(who):
        words = [*settings, f"rounds={rounds}"]
        return lab.server(*words) if who == "server" else lab.client(who, *client_words)

    parties = {who: start(who) for who in ["server", *range(CLIENTS)]}
    victims = ["server", *(rng.choice([*parties]) for _ in range(kills - 2)), "server"]
    # The last rounds are spared: a client that restarts after the run has ended has no server to tell it so.
    for round, who in zip(sorted(rng.sample(range(1, rounds - 40), kills)), victims, strict=True):
        lab.reaches(round)
        time.sleep(rng.uniform(0, 0.01))
        parties[who].kill()
        parties[who] = start(who)
    all_exit(*parties.values())
    assert [row["round"] for row in lab.rows()] == list(range(1, rounds + 1))
    assert [line["round"] for line in lab.rows(name="clients")] == list(range(1, rounds + 1))


@pytest.mark.parametrize(
    ("kills", "seed", "checkpoints"),
    [
        (10, 0, 0.1),
        *(pytest.param(40, seed, s, marks=pytest.mark.slow) for seed, s in [(1, 0), (2, 0.1), (3, 1)]),
    ],
)
def test_kills_change_no_bit_when_the_quorum_is_everyone(lab, kills, seed, checkpoints):
    stateful = ["model=linear", "algorithm=scaffold", "compression=top-k", "server.optimizer=adam"]
    settings = [*stateful, "server.optimizer.lr=0.01", f"server.quorum={CLIENTS}", *SMALL]
    all_exit(lab.server(*settings, "rounds=200", out="calm"), *map(lab.client, range(CLIENTS)))
    soak(lab, [*settings, f"checkpoint_seconds={checkpoints}"], 200, kills, seed)
    torch.testing.assert_close(lab.model(), lab.model("calm"), atol=0, rtol=0)
    assert [row["train_loss"] for row in lab.rows()] == [row["train_loss"] for row in lab.rows("calm")]
    folders = [path for path in (lab.folder / "state").iterdir() if path.is_dir()]
    assert folders and all(len(list(folder.glob("*.safetensors"))) <= 4 for folder in folders)


@pytest.mark.parametrize(("kills", "seed"), [(8, 0), pytest.param(40, 1, marks=pytest.mark.slow)])
def test_a_clients_memory_holds_exactly_the_rounds_in_which_it_counted(lab, kills, seed):
    model = f"{PLUGIN}:zeros"
    counting = [f"plugins={PLUGIN}", "algorithm=counting", f"model={model}", "server.aggregator=plain-mean"]
    settings = [*counting, "server.quorum=2", "checkpoint_seconds=0.1", "deployment.gather=0", *SMALL]
    soak(lab, settings, 200, kills, seed, "--model", model)
    cohorts = [line["clients"] for line in lab.rows(name="clients")]
    assert all(2 <= len(set(cohort)) == len(cohort) for cohort in cohorts)
    for client in range(CLIENTS):
        times = sum(f"c{client}" in cohort for cohort in cohorts)
        assert lab.model()["1.weight"][0, client] == times * (times + 1) // 2
