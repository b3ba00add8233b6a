"""Gradients in place of local steps."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedopt.algorithms.base import Algorithm
from fedopt.core.errors import SettingsError
from fedopt.training.spec import Upload
from fedopt.training.work import LocalWork


class FedSGD(Algorithm, name="fedsgd"):
    """Clients send their full gradient, summed over batches; the step size is `server.optimizer.lr`."""

    takes_steps: ClassVar[bool] = False

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"client": {"batch_size": 1024}, "server": {"optimizer": {"name": "sgd", "lr": 0.1}}}

    def check(self, config: Any) -> None:
        for key in ("epochs", "steps"):
            if (getattr(config.client, key) or 1) > 1:
                raise SettingsError(f"client.{key}: fedsgd's clients send one gradient and take no steps")

    def lazy_update(self, work: LocalWork) -> dict[str, Upload]:
        return {"delta": work.full_gradient}
