"""Joins a Ray cluster, or starts a private one that talks to nothing beyond this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from fedopt.core.cores import usable_cores
from fedopt.core.errors import RunError, SettingsError, describe

CONNECT_SECONDS = 10
_TOKEN = secrets.token_hex(32)  # of every private cluster, because Ray reads it once in a process


@contextmanager
def connected(address: str | None) -> Iterator[str]:
    """Yields the cluster's name for messages. A connection that the caller made is used, and left open."""
    if ray.is_initialized():
        yield "the Ray cluster of this process"
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedopt-ray-")))
            stack.callback(ray.shutdown)
            _start(home)
        else:
            stack.callback(ray.shutdown)
            _join(address)
        yield "a private Ray cluster" if address == "local" else f"the Ray cluster at {address}"


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray stays on loopback and reports nothing. `home` is an empty folder."""
    # Without this file Ray asks cloud metadata addresses about its host, even with usage reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # where `pip install --user` put things, by the real home
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    }


def _start(home: Path) -> None:
    # Workers run users' code, which expects its caches under the real home.
    real_home = dict.fromkeys(["HOME", "USERPROFILE"], str(Path.home()))
    # Newer versions of Ray need a token. They would store one in `home`, where workers do not look.
    token = os.environ.get("RAY_AUTH_TOKEN") or _TOKEN
    # Ray read the loopback variable into this constant when it was imported.
    with (
        patch.dict(os.environ, quiet_environment(home), RAY_AUTH_TOKEN=token),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        _init(
            address="local",
            num_cpus=usable_cores(),
            include_dashboard=False,
            runtime_env={"env_vars": real_home},
        )


def _join(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would retry for many minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("expected HOST:PORT, ray://HOST:PORT, auto or local")
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
        _init(address=address)
    except ValueError as error:
        raise SettingsError(f"executor.address: cannot use '{address}': {error}") from None
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"cannot join the Ray cluster at {address} ({describe(error)}). "
            "Start it with `ray start --head`, or correct executor.address or RAY_ADDRESS."
        ) from None


def _init(**options: Any) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")  # about GPUs that we never use
        ray.init(logging_level=logging.WARNING, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's would exit in the middle of a checkpoint
