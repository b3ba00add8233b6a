"""What a budget for each patient costs at four hospitals, with the defaults and secret noise.

    python experiments/privacy/heart_disease.py FOLDER [SEEDS]

FOLDER holds the UCI data set's four processed.*.data files. Each seed sets a third of the patients aside as
the server's test data, so that the AUC is exact.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

import fedopt

CONFIG = Path(__file__).parents[2] / "examples/heart_disease/private.yaml"
SETUPS = {
    "No privacy": {"privacy": None},
    "Epsilon 1, each hospital's own noise": {},
    "Epsilon 1, noise shared by all four": {"secure_aggregation": {"min_clients": 4}},
}


def split(source: Path, target: Path, seed: int) -> dict[str, Path]:
    rng, tested = np.random.default_rng(seed), []
    (sites := target / "sites").mkdir(exist_ok=True)
    for file in sorted(source.glob("processed.*.data")):
        lines = np.array(file.read_text().splitlines())
        held = rng.random(len(lines)) < 1 / 3
        (sites / f"{file.stem}.csv").write_text("\n".join(lines[~held]))
        tested += lines[held].tolist()
    (test := target / "test.csv").write_text("\n".join(tested))
    return {"path": sites, "test_path": test}


if __name__ == "__main__":
    source, seeds = Path(sys.argv[1]), int((sys.argv[2:] or [20])[0])
    data, found = yaml.safe_load(CONFIG.read_text())["data"], {name: [] for name in SETUPS}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            own = data | split(source, Path(folder), seed)
            for name, settings in SETUPS.items():
                last = fedopt.simulate(CONFIG, data=own, seed=seed, evaluate_every=0, **settings).history[-1]
                found[name].append(last["test_auc"])
    print("| | Test AUC | Lowest |\n|---|--:|--:|")
    for name, values in found.items():
        print(f"| {name} | {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f} | {min(values):.3f} |")
