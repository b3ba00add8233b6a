"""Gradients in place of local steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fedopt.algorithms.base import Algorithm
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Tensors

if TYPE_CHECKING:
    from fedopt.config.schema import Config
    from fedopt.training.work import LocalWork


class FedSGD(Algorithm, name="fedsgd"):
    """Clients send their full gradient, summed over batches; the step size is `server.optimizer.lr`."""

    sums: ClassVar[bool] = True

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"client": {"batch_size": 1024}, "server": {"optimizer": {"name": "sgd", "lr": 0.1}}}

    def check(self, config: Config) -> None:
        for key in ("epochs", "steps"):
            if (getattr(config.client, key) or 1) > 1:
                raise SettingsError(f"client.{key}: fedsgd's clients send one gradient and take no steps")

    def client_update(self, work: LocalWork) -> Tensors:
        return {"delta": work.full_gradient()}
