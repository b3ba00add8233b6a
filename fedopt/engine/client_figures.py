"""Each client's own metrics, kept as columns because there may be thousands of clients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ClientFigures:
    """Each client's metrics on one of its splits."""

    names: Sequence[str]
    columns: dict[str, np.ndarray]  # `examples`, then each metric, which is NaN where it is undefined

    def dump(self) -> dict[str, dict[str, Any]]:
        """By client, as in clients.jsonl."""
        keys, rows = list(self.columns), zip(*(own.tolist() for own in self.columns.values()), strict=True)
        return {
            name: {key: value for key, value in zip(keys, row, strict=True) if math.isfinite(value)}
            for name, row in zip(self.names, rows, strict=True)
        }
