"""Ray and Flower services as real processes, on loopback, under a scratch home."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedopt.executors.ray.cluster import quiet_environment

SCRIPTS = Path(sys.executable).parent


def quiet(home):
    home.mkdir(parents=True, exist_ok=True)
    path = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, **quiet_environment(home), "FLWR_HOME": str(home / "flwr"), "PATH": path}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Service:
    def __init__(self, home, script, *words):
        environment, self._log = quiet(home), home / "log.txt"
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                [SCRIPTS / script, *map(str, words)],
                env=environment,
                cwd=home,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def running(self):
        return self._process.poll() is None

    def wait_for_port(self, port, seconds=120):
        end = time.monotonic() + seconds
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            assert self.running and time.monotonic() < end, self._log.read_text()
            time.sleep(0.1)

    def kill(self):
        if self.running:
            self._process.suspend()  # so that it starts nothing new
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
