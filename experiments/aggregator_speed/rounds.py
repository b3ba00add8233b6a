"""What each of privacy, compression and the gathering rules adds to a simulated round.

python experiments/aggregator_speed/rounds.py
"""

import statistics

from fedopt.config.files import override
from fedopt.config.resolve import resolve
from fedopt.data.federation import federate
from fedopt.simulation import run

BASE = {
    "data": {"name": "fashion-mnist", "test_examples": 10},
    "algorithm": "fedavg",
    "client": {"batch_size": 10},
    "rounds": 6,
    "evaluate_every": 0,
}
WORKLOADS = {
    "10 clients of 600 images": {"partition.clients": 100, "server.clients_per_round": 10},
    "200 clients of 20 images": {"partition.clients": 3000, "server.clients_per_round": 200},
}
RULES = ["plain-mean", "ida", "median", "trimmed-mean", "multi-krum", "geometric-median", "norm-clip"]
PARTS = {
    "mean": {},
    **{rule: {"server.aggregator": rule} for rule in RULES},
    **{name: {"compression": name} for name in ("bf16", "int8", "top-k")},
    "privacy": {"privacy": {"epsilon": 8, "clip": 0.1}},
}


def main():
    print(f"| ms a round | {' | '.join(WORKLOADS)} |\n|---|--:|--:|")
    federations = {}
    for label, part in PARTS.items():
        times = []
        for name, workload in WORKLOADS.items():
            config = resolve(override(BASE, workload | part))
            if name not in federations:
                federations[name] = federate(config.data, config.partition, config.seed)
            rows = run(config, federation=federations[name]).history[1:]
            # Under privacy the cohort's size varies, so the time is scaled to the expected one.
            cohort = config.server.clients_per_round
            times.append(statistics.median(1000 * row["seconds"] * cohort / row["clients"] for row in rows))
        print(f"| {label} | {times[0]:.0f} | {times[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
