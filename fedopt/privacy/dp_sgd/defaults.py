"""`auto` under DP-SGD. Tuning would spend budget, so the rate follows from the clip and the noise."""

from collections.abc import Mapping
from typing import Any

BATCH_SIZE = 1024
STEP_LENGTH = 6.0  # the furthest that a step goes, with its momentum, if all gradients agree
NOISE_LIMIT = 0.25  # the deviation that a run's noise may add up to in each weight, with the momentum


def auto_preset(given: Mapping[str, Any], clip: float) -> dict[str, Any]:
    """One large step a round, which secure aggregation can add up, with momentum at the server."""
    client, server = (
        own if isinstance(own := given.get(side), Mapping) else {} for side in ("client", "server")
    )
    momentum = 0.5 if client.get("epochs") or client.get("steps") not in (None, 1) else 0.9
    batches = {"steps": 1, "batch_size": BATCH_SIZE}
    if "optimizer" in client or "optimizer" in server:  # the side that is not given then changes nothing
        plain = {"name": "sgd", "lr": 1}
        return {"client": batches | {"optimizer": plain}, "server": {"optimizer": plain}}
    return {
        "client": batches
        | {"optimizer": {"name": "sgd", "lr": round(STEP_LENGTH * (1 - momentum), 9) / clip}},
        "server": {"optimizer": {"name": "sgd", "momentum": momentum}},
        "privacy": {"noise_limit": round(NOISE_LIMIT * (1 - momentum), 9)},
    }
