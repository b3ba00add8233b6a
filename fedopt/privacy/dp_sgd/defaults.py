"""`auto` under DP-SGD. Tuning would spend budget, so the rate follows from the clip and the noise."""

from collections.abc import Mapping
from typing import Any

BATCH_SIZE = 1024
# The server's momentum, and the furthest that a step goes with it, which is if all gradients agree.
ONE_STEP, LOCAL_STEPS = (0.9, 6.0), (0.5, 2.0)
NOISE_LIMIT = 0.25  # the deviation that a run's noise may add up to in each weight, with the momentum


def auto_preset(given: Mapping[str, Any], clip: float) -> dict[str, Any]:
    """One large step a round, which secure aggregation can add up, with momentum at the server."""
    client, server = (
        own if isinstance(own := given.get(side), Mapping) else {} for side in ("client", "server")
    )
    # A batch size by itself means an epoch a round, as elsewhere, unless that would cost the shared noise.
    by_epoch = client.get("batch_size", "full") != "full" and not given.get("secure_aggregation")
    batches = {"batch_size": BATCH_SIZE, "epochs" if by_epoch else "steps": 1}
    if "optimizer" in client or "optimizer" in server:  # the side that is not given then changes nothing
        plain = {"name": "sgd", "lr": 1}
        return {"client": batches | {"optimizer": plain}, "server": {"optimizer": plain}}
    local = client["steps"] != 1 if client.get("steps") else client.get("epochs") or by_epoch
    momentum, length = LOCAL_STEPS if local else ONE_STEP
    return {
        "client": batches | {"optimizer": {"name": "sgd", "lr": round(length * (1 - momentum), 9) / clip}},
        "server": {"optimizer": {"name": "sgd", "momentum": momentum}},
        "privacy": {"noise_limit": round(NOISE_LIMIT * (1 - momentum), 9)},
    }
