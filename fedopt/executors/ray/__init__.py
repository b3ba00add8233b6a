"""Simulation on a Ray cluster. Only this module is imported by runs that do not use it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from fedopt.backends.problem import Problem
from fedopt.core.errors import SettingsError
from fedopt.data.federation import Federation
from fedopt.executors.base import Executor
from fedopt.executors.ray.settings import RaySettings
from fedopt.training.spec import TrainingSpec


class Ray(RaySettings, name="ray"):
    """Worker processes on a Ray cluster's CPUs or GPUs."""

    def check(self, config: Any) -> None:
        if find_spec("ray") is None:
            raise SettingsError("executor: Ray is not installed. In fedopt's checkout: pip install '.[ray]'")
        if self.gpus > 1:
            raise SettingsError("executor.gpus: a worker trains on one GPU, so give 1 or a fraction")
        if ":" in config.device:
            raise SettingsError(f"device: Ray assigns devices, so leave the number out of {config.device}")

    def open(
        self, problem: Problem, spec: TrainingSpec, federation: Federation, cohort: int, device: str
    ) -> Executor:
        from fedopt.executors.ray.executor import RayExecutor

        return RayExecutor(self, problem, spec, federation, cohort, device)
