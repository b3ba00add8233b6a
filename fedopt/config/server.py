"""The `server` section: who takes part in a round, and what becomes of their updates."""

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from fedopt.aggregators.base import Aggregator
from fedopt.optim.averaging import Averaging
from fedopt.optim.base import Optimizer
from fedopt.parts import Settings

DEFAULT_COHORT = 10


class ServerSettings(Settings):
    clients_per_round: PositiveInt | None = None  # None: DEFAULT_COHORT, or every client if fewer
    aggregator: Aggregator = Field(default={}, validate_default=True)
    optimizer: Optimizer = Field(default={}, validate_default=True)
    averaging: Averaging | None = None
    deadline: PositiveFloat = 600
    quorum: PositiveInt = 1

    @field_validator("optimizer")
    @classmethod
    def _use_server_rate(cls, optimizer: Optimizer) -> Optimizer:
        return optimizer.on_server()

    def cohort_size(self, population: int) -> int:
        return self.clients_per_round or min(max(DEFAULT_COHORT, self.quorum), population)
