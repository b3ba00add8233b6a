"""Times fedopt beside pfl, Flower and a plain loop, each in a process of its own, and prints the ratios.

    python experiments/benchmark/run.py [core | wide | NAME ...] [--repeats N] [--device cuda]

It needs Linux, the `benchmark` extra and Fashion-MNIST: Debian's dataset-fashion-mnist, or its four files
in the folder that $FASHION_MNIST names. `random-SEED` draws a workload.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arithmetic import operations_per_round, peak_rate
from workloads import CORE, WIDE, workload

from fedopt.backends.kernels.products import can_batch

CONTENDERS = ("fedopt", "pfl", "plain_loop", "flower")


def time_once(contender: str, name: str, device: str, through_onednn: bool) -> dict[str, float]:
    command = [sys.executable, Path(__file__).with_name(f"with_{contender}.py"), name, device]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"THROUGH_ONEDNN": "1" if through_onednn else ""}
        if contender == "flower":
            from fedopt.executors.ray.cluster import quiet_environment

            environment |= quiet_environment(Path(home))
            environment |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        started = time.time()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if not lines:
        sys.exit(f"{contender} failed on {name}:\n{done.stderr[-3000:]}")
    figures = json.loads(lines[-1])
    return figures | {"start": figures["first_round_end"] - started}


def compare(name: str, contenders: list[str], repeats: int, device: str) -> dict[str, dict[str, float]]:
    """Contenders take turns, so that a drift in the machine's speed hits all. Each figure is a median.

    Where fedopt sends products through oneDNN, pfl and the plain loop first try that too, and keep it if it
    is quicker.
    """
    runs: dict[str, list[dict[str, float]]] = {contender: [] for contender in contenders}
    choices = {contender: [False] for contender in contenders}
    if device == "cpu" and can_batch():
        choices |= {"pfl": [False, True], "plain_loop": [False, True]}
    for repeat in range(repeats):
        for contender in contenders:
            # Flower trails the others by far and is slow to start, so it runs once, on the core set.
            if contender != "flower" or (repeat == 0 and name in CORE and device == "cpu"):
                tried = {choice: time_once(contender, name, device, choice) for choice in choices[contender]}
                best = min(tried, key=lambda choice: tried[choice]["seconds"])
                choices[contender] = [best]
                runs[contender].append(tried[best])
    return {
        contender: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for contender, own in runs.items()
        if own
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["core"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", default=",".join(CONTENDERS[1:]))
    arguments = parser.parse_args()
    names = [each for name in arguments.names for each in {"core": CORE, "wide": WIDE}.get(name, [name])]
    contenders, peak = ["fedopt", *arguments.peers.split(",")], peak_rate(arguments.device)
    print(f"Milliseconds a round (test accuracy in %). Peak arithmetic: {peak / 1e9:.0f} GFLOP/s.\n")
    print(f"| Workload | {' | '.join(contenders)} | Ratio | Of peak |\n{'|---' * (len(contenders) + 3)}|")
    ratios, starts = [], {}
    for name in names:
        results, work = compare(name, contenders, arguments.repeats, arguments.device), workload(name)
        starts, seconds = starts or results, results["fedopt"]["seconds"]
        ratios.append(min(own["seconds"] for peer, own in results.items() if peer != "fedopt") / seconds)
        cells = [
            f"{1000 * own['seconds']:.1f} ({100 * own['accuracy']:.0f})"
            if (own := results.get(contender))
            else ""
            for contender in contenders
        ]
        share = operations_per_round(work) / seconds / peak
        print(f"| {name}: {work.about} | {' | '.join(cells)} | {ratios[-1]:.2f} | {share:.0%} |", flush=True)
    print(f"\nAgainst the fastest peer: {statistics.geometric_mean(ratios):.2f} as a geometric mean.")
    print(f"\nOn {names[0]}, seconds to the end of round 1, and memory:")
    for contender, own in starts.items():
        print(f"- {contender}: {own['start']:.1f} s, {own['mib']:.0f} MiB")


if __name__ == "__main__":
    main()
