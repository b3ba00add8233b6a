"""The `server` section: who takes part in a round, and what becomes of their updates."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from fedopt.aggregators.base import Aggregator
from fedopt.aggregators.mean import Mean
from fedopt.algorithms.fedsgd import FedSGD
from fedopt.core.errors import SettingsError
from fedopt.core.parts import Formerly
from fedopt.optim.averaging import Averaging
from fedopt.optim.base import Optimizer, Side
from fedopt.optim.lbfgs import LBFGS
from fedopt.optim.progress import EarlyStopping
from fedopt.optim.schedules import Timed
from fedopt.optim.settings import Switch, Training

if TYPE_CHECKING:
    from fedopt.config.schema import Config

DEFAULT_COHORT = 10


class ServerSettings(Training):
    clients_per_round: PositiveInt | None = None  # None: DEFAULT_COHORT, or every client if fewer
    aggregator: Aggregator = Field(default={}, validate_default=True)
    averaging: Annotated[Averaging | None, Switch] = None
    early_stopping: Annotated[EarlyStopping | None, Switch] = None
    warm_start: Path | None = None  # a .safetensors file or a run folder
    deadline: PositiveFloat = 600
    quorum: Annotated[PositiveInt | None, Formerly(1)] = None  # None: 1, or `deployed_quorum`

    side: ClassVar[Side] = "server"

    @field_validator("optimizer")
    @classmethod
    def _use_server_rate(cls, optimizer: Optimizer) -> Optimizer:
        return optimizer.on_server()

    @field_validator("clients_per_round", mode="before")
    @classmethod
    def _not_a_share(cls, given: object) -> object:
        if isinstance(given, float) and 0 < given <= 1:  # 1.0 would pass for a single client
            raise ValueError(f"it is a number of clients, not a share of them such as {given}")
        return given

    def cohort_size(self, population: int) -> int:
        if not self.optimizer.needs_everyone:
            return self.clients_per_round or min(max(DEFAULT_COHORT, self.quorum or 1), population)
        if self.clients_per_round and self.clients_per_round < population:
            raise SettingsError(
                f"server.clients_per_round: {self.optimizer.name} compares each round's gradient with the "
                f"last, so it needs all {population} clients, not {self.clients_per_round}. Leave it out."
            )
        return self.clients_per_round or population

    def deployed_quorum(self, clients: int) -> int:
        """Unless it is set, most of the cohort that so many clients can fill."""
        cohort = self.clients_per_round or (clients if self.optimizer.needs_everyone else DEFAULT_COHORT)
        return self.quorum or min(cohort, clients) // 2 + 1

    def check(self, config: Config) -> None:
        optimizer = self.optimizer
        if isinstance(self.schedule, Timed) and self.schedule.clock != "round":
            raise SettingsError(
                "server.schedule.clock: the server takes one step a round, so it counts `round`"
            )
        self._check_optimizer(config.rounds)
        if optimizer.needs_gradients and not isinstance(config.algorithm, FedSGD):
            raise SettingsError(
                f"server.optimizer: {optimizer.name} needs the gradient of the loss, and "
                f"{config.algorithm.name}'s clients send changes of their weights. Use algorithm=fedsgd."
            )
        if optimizer.needs_loss and config.privacy:
            raise SettingsError(
                f"server.optimizer: {optimizer.name} reads the clients' loss, which `privacy` hides"
            )
        if isinstance(optimizer, LBFGS) and (config.transforms or not isinstance(self.aggregator, Mean)):
            raise SettingsError(
                "server.optimizer: lbfgs needs the exact gradient of the pooled loss, "
                "so it takes server.aggregator=mean, and no compression"
            )
