"""The `client` section: how each client trains."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedopt.optim.base import Optimizer
from fedopt.parts import Settings


class ClientSettings(Settings):
    optimizer: Optimizer = Field(default={}, validate_default=True)
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt | Literal["full"] = 32
    shuffle: bool = True
    clip: PositiveFloat | None = None  # the largest L2 norm of a mini-batch gradient

    @model_validator(mode="before")
    @classmethod
    def _epochs_or_steps(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        lengths = [key for key in ("epochs", "steps") if given.get(key) is not None]
        if len(lengths) == 2:
            raise ValueError("give `epochs` or `steps`, not both")
        return given if lengths else {**given, "epochs": 1}
