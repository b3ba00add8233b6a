"""Uploaded bytes and accuracy with a real server and four client processes, without and with top-k.

python experiments/compression/over_grpc.py [KEY=VALUE ...]
"""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fedopt.core.run_files import METRICS, read_rows

CLIENTS = 4
SETTINGS = [
    *("data=fashion-mnist", "model=mlp", "partition=dirichlet", f"partition.clients={CLIENTS}"),
    *("algorithm=fedavg", "client.optimizer.lr=0.1", "client.steps=20", "rounds=100", "evaluate_every=4"),
]


def deployed(settings):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
    commands = [["server", *settings, "--listen", address, "--out", "run"]]
    commands += [
        ["client", "--server", address, "--name", f"c{i}", "--partition", str(i), "--state", "state"]
        for i in range(CLIENTS)
    ]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        parties = []
        for words in commands:
            command = [sys.executable, "-m", "fedopt", *words, "--insecure"]
            parties.append(stack.enter_context(subprocess.Popen(command, cwd=folder)))
            stack.callback(parties[-1].kill)
        if any(party.wait() for party in parties):
            sys.exit("the run failed")
        return read_rows(Path(folder, "run", METRICS))


def main():
    runs = {name: deployed([*SETTINGS, *sys.argv[1:], f"compression={name}"]) for name in ("null", "top-k")}
    uploaded = {name: sum(row["bytes_up"] for row in rows) for name, rows in runs.items()}
    print(
        "| Compression | Bytes uploaded | Ratio | Test accuracy (%), last 3 evaluations |\n|---|--:|--:|--:|"
    )
    for name, rows in runs.items():
        accuracy = sum([row["test_accuracy"] for row in rows if "test_accuracy" in row][-3:]) / 3
        ratio = uploaded["null"] / uploaded[name]
        print(
            f"| {name.replace('null', 'none')} | {uploaded[name]:,} | {ratio:.1f}x | {100 * accuracy:.2f} |"
        )


if __name__ == "__main__":
    main()
