"""Seconds a round with 5 sites and 45 MB: fedopt under TLS, plain and secure, and Flower's SecAgg+.

    python experiments/deployment_benchmark/secure.py [--alone]

SecAgg+ needs a SuperLink and SuperNodes. They run without TLS, and Flower is credited with its best round.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from run import HERE, free_port, measure, started, wait_for

from fedopt.executors.ray.cluster import quiet_environment

SITES, ROUNDS, FLOWER_ROUNDS = 5, 20, 2


def flower_seconds() -> float:
    scripts, port = Path(sys.executable).parent, free_port()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, own = Path(scratch), ["--insecure", "--host", "127.0.0.1", "--port"]
        os.environ.update(
            quiet_environment(folder), FLWR_HOME=scratch, PATH=f"{scripts}:{os.environ['PATH']}"
        )
        (folder / "config.toml").write_text(
            f'[superlink.lab]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        shutil.copy(HERE / "workload.py", shutil.copytree(HERE / "flower_secure", folder / "app"))
        wait_for(
            stack.enter_context(started([scripts / "flower-superlink", *own, port], folder, "link.out")), port
        )
        for _ in range(SITES):
            node = [scripts / "flower-supernode", *own, free_port(), "--superlink", f"127.0.0.1:{port}"]
            stack.enter_context(started(node, folder, "node.out"))
        settings = f"clients={SITES} rounds={FLOWER_ROUNDS}"
        command = [scripts / "flwr", "run", folder / "app", "lab", "--stream", "--run-config", settings]
        done = subprocess.run(command, capture_output=True, text=True)
    if not (found := re.search(r"RESULT (\{.*\})", done.stdout + done.stderr)):
        sys.exit(done.stdout + done.stderr)
    result = json.loads(found[1])
    assert abs(result["value"] - FLOWER_ROUNDS) < 0.01, result
    return min(result["seconds"])


def main() -> None:
    plain, secure = (
        measure("fedopt", "large-tls", [f"secure_aggregation={on}"], ROUNDS, SITES)["median"]
        for on in ("false", "true")
    )
    print(f"plain {plain:.3f} s, secure {secure:.3f} s: {secure / plain:.2f} times as long", flush=True)
    if "--alone" not in sys.argv:
        flower = flower_seconds()
        print(f"Flower's SecAgg+ {flower:.1f} s: {flower / secure:.0f} times as long as the secure round")


if __name__ == "__main__":
    main()
