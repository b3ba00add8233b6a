"""How to reach a Ray cluster, and how much of it to take."""

from pydantic import PositiveFloat, PositiveInt

from fedopt.executors.base import ExecutorConfig


class RaySettings(ExecutorConfig):
    address: str | None = None  # None: this process's connection, RAY_ADDRESS, or else a private cluster
    workers: PositiveInt | None = None  # None: as many as fit the cluster
    cpus: PositiveInt = 1  # for each worker
    gpus: PositiveFloat = 1  # for each worker that trains on a GPU; a fraction lets workers share one
    patience: PositiveFloat = 600  # seconds to wait while no worker is running
