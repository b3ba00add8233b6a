"""Seconds a round and the server's peak memory, for fedopt and Flower one after the other.

python experiments/deployment_benchmark/run.py [small] [large] [small-tls] [large-tls] [--set KEY=VALUE]
"""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from workload import CLIENTS

HERE = Path(__file__).resolve().parent
FEDOPT, FLOWER = [sys.executable, "-m", "fedopt"], [sys.executable, HERE / "flower_party.py"]
PARTS = HERE / "fedopt_parts.py"
CASES = ("small", "large", "small-tls", "large-tls")
ROUNDS = {"fedopt": {"small": 300, "large": 50}, "flower": {"small": 300, "large": 8}}
WARM_UP = 2
ENVIRONMENT = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_LOG_LEVEL": "ERROR"}


@contextmanager
def started(words: list, folder: Path, log: str) -> Iterator[subprocess.Popen]:
    with (folder / log).open("w") as out, (folder / "errors").open("a") as errors:
        environment = os.environ | ENVIRONMENT
        process = subprocess.Popen(
            list(map(str, words)), cwd=folder, stdout=out, stderr=errors, env=environment, process_group=0
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a SuperLink has children
        process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def wait_for(server: subprocess.Popen, port: int) -> None:
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


def run_parties(server: list, clients: list[list], port: int, folder: Path) -> int:
    """Run the parties to the end, and return the server's peak memory in MiB."""
    with ExitStack() as stack:
        process = stack.enter_context(started(server, folder, "server.out"))
        wait_for(process, port)
        for client in clients:
            stack.enter_context(started(client, folder, "client.out"))
        if process.returncode is None:
            _, status, usage = os.wait4(process.pid, 0)
            if status == 0:
                return usage.ru_maxrss // 1024
    raise SystemExit((folder / "errors").read_text())


def measure(
    peer: str, case: str, settings: list[str], rounds: int | None, sites: int = CLIENTS
) -> dict[str, float]:
    size, _, tls = case.partition("-")
    port = free_port()
    address, names = f"127.0.0.1:{port}", [f"c{i}" for i in range(sites)]
    rounds = rounds or ROUNDS[peer][size]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        certs = ["certs", "--hosts", "127.0.0.1", "--clients", ",".join(names), "--out", scratch]
        subprocess.run([*FEDOPT, *certs], check=True, capture_output=True)
        if peer == "flower":
            server = [*FLOWER, "server", address, size, rounds, *(["server"] if tls else [])]
            peak = run_parties(
                server, [[*FLOWER, "client", address, *([n] if tls else [])] for n in names], port, folder
            )
            result = json.loads((folder / "server.out").read_text().splitlines()[-1])
            seconds, value = result["seconds"], result["value"]
        else:
            proof = {name: ["--credentials", name] if tls else ["--insecure"] for name in ["server", *names]}
            run = [
                f"plugins={PARTS}",
                "algorithm=plus-one",
                f"model={PARTS}:Zeros",
                f"model.large={size == 'large'}",
            ]
            run += [f"rounds={rounds}", f"partition.clients={sites}", "evaluate_every=0", *settings]
            server = [*FEDOPT, "server", *run, "--listen", address, "--out", "run", *proof["server"]]
            client = [*FEDOPT, "client", "--server", address, "--plugin", PARTS, "--model", f"{PARTS}:Zeros"]
            clients = [
                [*client, "--state", ".", "--name", n, "--partition", i, *proof[n]]
                for i, n in enumerate(names)
            ]
            peak = run_parties(server, clients, port, folder)
            rows = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
            assert {row["clients"] for row in rows} == {sites}
            seconds = np.diff(np.loadtxt(folder / "server.out")).tolist()
            value = load_file(folder / "run/model.safetensors")["tensors.0"][-1, -1]
    assert abs(value - rounds) < 0.01, f"{peer} ended at {value} after {rounds} rounds"
    seconds = seconds[WARM_UP:]
    return {"median": statistics.median(seconds), "mean": statistics.mean(seconds), "server_mib": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for fedopt server")
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    parser.add_argument("--alone", action="store_true", help="leave Flower out")
    arguments = parser.parse_args()
    if set(arguments.cases) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    for case in arguments.cases or CASES:
        result: dict = {"case": case, "fedopt": measure("fedopt", case, arguments.set, arguments.rounds)}
        if not arguments.alone:
            result["flower"] = measure("flower", case, [], arguments.rounds)
            result["flower_over_fedopt"] = {
                k: result["flower"][k] / own for k, own in result["fedopt"].items()
            }
        print(
            json.dumps(json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.3g}"))),
            flush=True,
        )


if __name__ == "__main__":
    main()
