"""What DP-SGD reads of the settings outside `privacy`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fedopt.algorithms.auto import Auto
from fedopt.algorithms.fedsgd import FedSGD
from fedopt.training.settings import ClientSettings


@dataclass(frozen=True)
class Sections:
    client: ClientSettings
    secure_aggregation: Any
    why_not_shared: str | None  # None: the sites share their noise

    @classmethod
    def of(cls, config: Any) -> Sections:
        return cls(config.client, config.secure_aggregation, _why_not_shared(config))


def _why_not_shared(config: Any) -> str | None:
    """Noise adds up across sites only if each sends one gradient, and does nothing else with it."""
    algorithm, client = config.algorithm, config.client
    own_update = algorithm.hook("client_update") or algorithm.hook("lazy_update")
    one_step = (
        client.steps == 1 or (client.epochs, client.batch_size) == (1, "full") or not algorithm.takes_steps
    )
    reasons = {
        "privacy.shared_noise is false": config.privacy.shared_noise is False,
        "it needs secure_aggregation": not config.secure_aggregation,
        "it needs client.steps=1": not one_step,
        "it needs plain sgd on the clients, and no client.clip": not client.optimizer.plain or client.clip,
        f"{algorithm.name} changes the clients' steps": own_update and type(algorithm) not in (Auto, FedSGD),
        "clients would keep what they learn from it": config.keeps_own or config.compression,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
