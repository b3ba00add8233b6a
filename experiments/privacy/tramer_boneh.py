"""Tramèr and Boneh's network on Fashion-MNIST at epsilon 3, with their settings. They report 86.0%.

python experiments/privacy/tramer_boneh.py OUT [SEED ...]
"""

import sys
from pathlib import Path

from networks import cnn

import fedopt

EXAMPLES, BATCH, EPOCHS = 60_000, 2048, 40
SETUPS = {"one site": (1, None), "five sites, shared noise": (5, {"min_clients": 5})}

if __name__ == "__main__":
    out, *seeds = sys.argv[1:]
    for seed in map(int, seeds or [0]):
        for name, (sites, secure) in SETUPS.items():
            last = fedopt.simulate(
                data="fashion-mnist",
                partition={"clients": sites},
                model=cnn,
                algorithm="fedavg",
                rounds=round(EPOCHS * EXAMPLES / BATCH),
                client={"steps": 1, "batch_size": round(BATCH / sites), "optimizer": {"lr": 1}},
                server={"optimizer": {"name": "sgd", "lr": 4, "momentum": 0.9}},
                privacy={"unit": "example", "epsilon": 3, "clip": 0.1, "secret": False},
                secure_aggregation=secure,
                evaluate_every=100,
                seed=seed,
                out=Path(out, f"{sites}-{seed}"),
                resume=True,
            ).history[-1]
            print(
                f"{name}, seed {seed}: {last['test_accuracy']:.2%} at epsilon {last['epsilon']:.3f}",
                flush=True,
            )
