"""Milliseconds a round on one core, on two, and on two Ray nodes of one core each, all on this machine.

python experiments/ray/overhead.py
"""

import os

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only; Ray reads it on import

import statistics
import tempfile
import time
from pathlib import Path

import ray
import torch
from ray.cluster_utils import Cluster

import fedopt
from fedopt.executors.ray.cluster import quiet_environment

# Model, clients a round, examples each, aggregator.
CASES = [
    ("linear", 2, 10, "mean"),
    ("cnn", 2, 10, "mean"),
    ("mlp", 10, 100, "mean"),
    ("mlp", 10, 600, "mean"),
    ("mlp", 10, 600, "ida"),
    ("mlp", 40, 600, "mean"),
]
SECONDS = 0.8  # measured for each cell, after the warm-up
RAY_WARM_UP = 1.0  # the second worker may still be starting


class Enough(Exception):
    pass


def median_round(case: tuple[str, int, int, str], executor: str, threads: int) -> float:
    model, count, size, aggregator = case
    clients = [(torch.rand(size, 1, 28, 28), torch.arange(size) % 10) for _ in range(count)]
    rounds: list[tuple[float, float]] = []
    warm_up = RAY_WARM_UP if executor == "ray" else 0

    def watch(row: dict) -> None:
        rounds.append((time.monotonic(), row["seconds"]))
        if rounds[-1][0] - rounds[0][0] > warm_up + SECONDS:
            raise Enough

    torch.set_num_threads(threads)
    try:
        fedopt.simulate(
            model=model,
            clients=clients,
            algorithm="fedavg",
            rounds=10**6,
            client={"batch_size": 10, "optimizer": {"lr": 0.01}},
            server={"clients_per_round": count, "aggregator": aggregator},
            device="cpu",
            executor=executor,
            callbacks=[watch],
        )
    except Enough:
        rounds = [each for each in rounds if each[0] - rounds[0][0] > warm_up]
    return 1000 * statistics.median(seconds for _, seconds in rounds)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        os.environ.update(quiet_environment(Path(scratch)), RAY_TMPDIR=scratch)
        cluster = Cluster()
        try:
            for head_only in ({"include_dashboard": False}, {}):
                cluster.add_node(num_cpus=1, object_store_memory=1 << 29, **head_only)
            ray.init(cluster.address, logging_level="warning")
            print(
                "| Model | Clients x examples | Aggregator | Local, 1 core | Local, 2 cores | Ray, 2 nodes |"
            )
            print("|---|---|---|---|---|---|")
            for case in CASES:
                cells = [median_round(case, *way) for way in (("local", 1), ("local", 2), ("ray", 1))]
                times = " | ".join(f"{cell:.1f}" for cell in cells)
                print(f"| {case[0]} | {case[1]} x {case[2]} | {case[3]} | {times} |", flush=True)
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
