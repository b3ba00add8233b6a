"""Times a sweep of 24 short runs against the same runs as 24 commands.

python experiments/sweep_speed.py [commands | sweep]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

BASE = {"data": "digits", "model": "mlp", "partition": "dirichlet", "rounds": 10}
GRID = {"algorithm": ["fedavg", "ida", "fedavgm", "fedadam"], "partition.alpha": [0.1, 1]}
SEEDS = 3


def timed(title: str, commands: list[list[object]]) -> None:
    started = time.perf_counter()
    for words in commands:
        subprocess.run([sys.executable, "-m", "fedopt", *map(str, words)], check=True, capture_output=True)
    print(f"{title}: {time.perf_counter() - started:.1f} s", flush=True)


def main(sides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (base := folder / "base.yaml").write_text(yaml.safe_dump(BASE))
        (study := folder / "study.yaml").write_text(
            yaml.safe_dump({"base": BASE, "grid": GRID, "seeds": SEEDS})
        )
        if "commands" in sides:
            runs = itertools.product(*GRID.values(), range(SEEDS))
            changes = [
                [f"{key}={value}" for key, value in zip([*GRID, "seed"], run, strict=True)] for run in runs
            ]
            commands = [["simulate", base, *own, "--out", folder / str(n)] for n, own in enumerate(changes)]
            timed(f"{len(commands)} commands", commands)
        if "sweep" in sides:
            timed("one sweep", [["sweep", study, "--out", folder / "bare", "--no-report"]])
            timed("one sweep and its report", [["sweep", study, "--out", folder / "full"]])


if __name__ == "__main__":
    main(sys.argv[1:] or ["commands", "sweep"])
