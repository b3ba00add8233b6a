"""Buffered rounds over gRPC."""

from collections import Counter

import pytest

from tests.deployment.lab import PLUGIN, all_exit, steered
from tests.deployment.test_soak import CLIENTS, SMALL, soak


def test_the_others_go_on_while_a_site_is_held_and_all_are_tested_at_the_end(lab):
    held = lab.hold(0, 1)
    settings = steered(
        3, "rounds=60", "server.asynchronous.buffer=2", "partition.local_test=0.2", "evaluate_every=1"
    )
    parties = [lab.server(*settings), *(lab.client(index, DELAY=0.01) for index in range(3))]
    lab.reaches(20)
    held.unlink()
    all_exit(*parties)
    lines, rows = lab.rows(name="clients"), lab.rows()
    assert all(line["clients"] == ["c1", "c2"] for line in lines[:20])
    back = next(line["round"] for line in lines if "c0" in line["clients"])
    assert rows[back - 1]["staleness"] >= (back - 1) / 2
    assert [line["round"] for line in lines if "test" in line] == [60] and len(lines[-1]["test"]) == 3


@pytest.mark.slow
def test_no_update_counts_twice_while_sites_and_the_server_are_killed(lab):
    model, buffering = (
        f"{PLUGIN}:zeros",
        ["server.asynchronous.buffer=2", "server.asynchronous.staleness_power=0"],
    )
    counting = [f"plugins={PLUGIN}", "algorithm=counting", f"model={model}", "server.aggregator=plain-mean"]
    settings = [
        *counting,
        *buffering,
        "server.quorum=2",
        "checkpoint_seconds=0.1",
        "deployment.gather=0",
        *SMALL,
    ]
    soak(lab, settings, 200, 6, 0, "--model", model)
    counted = Counter(name for line in lab.rows(name="clients") for name in line["clients"])
    # A client adds how often it has counted, so a repeated or a lost update would show in the sum.
    for client in range(CLIENTS):
        times = counted[f"c{client}"]
        assert lab.model()["1.weight"][0, client] == times * (times + 1) // 2
