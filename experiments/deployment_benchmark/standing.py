"""Seconds from a server's command to its first finished round, with sites that stand, under TLS.

python experiments/deployment_benchmark/standing.py FOLDER

FOLDER holds the four processed.*.data files of the UCI Heart Disease data set.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import yaml
from run import FEDOPT, HERE, started

EXAMPLE = HERE.parents[1] / "examples/heart_disease"
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
STUDIES = ("auto", "fedavg", "scaffold", "auto", "fedadam", "fedprox")


def main(data: Path, folder: Path, stack: ExitStack) -> None:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
    certs = ["certs", "--hosts", "127.0.0.1", "--clients", ",".join(HOSPITALS), "--out", str(folder)]
    subprocess.run([*FEDOPT, *certs], check=True, capture_output=True)
    names = json.dumps(yaml.safe_load((EXAMPLE / "config.yaml").read_text())["data"]["names"])
    for name in HOSPITALS:
        own = ["--name", name, "--credentials", name, "--data", data / f"processed.{name}.data"]
        rules = [
            "--policy",
            EXAMPLE / "policy.yaml",
            "--set",
            f"data.names={names}",
            "--stay",
            "--state",
            ".",
        ]
        stack.enter_context(started([*FEDOPT, "client", "--server", address, *own, *rules], folder, "out"))
    while (folder / "errors").read_text().count("Waiting for one") < len(HOSPITALS):
        if "ERROR" in (errors := (folder / "errors").read_text()):
            raise SystemExit(errors)
        time.sleep(0.1)

    for number, algorithm in enumerate(STUDIES):
        study = [EXAMPLE / "config.yaml", f"algorithm={algorithm}", "rounds=5", "--out", number]
        server = [*FEDOPT, "server", *study, "--listen", address, "--credentials", "server"]
        begun, rows = time.monotonic(), folder / str(number) / "metrics.jsonl"
        with started(server, folder, "out") as process:
            while not (rows.exists() and rows.stat().st_size) and process.poll() is None:
                time.sleep(0.01)
            seconds = time.monotonic() - begun
            if process.wait():
                raise SystemExit((folder / "errors").read_text())
        print(
            json.dumps({"study": number + 1, "algorithm": algorithm, "seconds": round(seconds, 2)}),
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as parties:
        main(Path(sys.argv[1]).absolute(), Path(scratch), parties)
