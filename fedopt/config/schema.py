"""Every setting of an experiment."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedopt.algorithms.base import Algorithm
from fedopt.compression.base import Compression, Transform
from fedopt.config.deployment import DeploymentSettings
from fedopt.core.parts import Settings
from fedopt.data.partition import Partition
from fedopt.data.source import Source
from fedopt.engine.settings import ServerSettings
from fedopt.executors.base import ExecutorConfig
from fedopt.faults.settings import Faults
from fedopt.losses.base import Loss
from fedopt.models.base import Model
from fedopt.privacy.settings import Privacy
from fedopt.trackers.base import Tracker
from fedopt.training.settings import ClientSettings

OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Config(Settings):
    seed: NonNegativeInt = 0
    rounds: PositiveInt = 100
    data: Source = Field(default={}, validate_default=True)
    partition: Partition | None = None  # None: the data's own clients if it has any, else iid
    model: Model = Field(default={}, validate_default=True)
    loss: Loss | None = None  # None: whatever suits the targets
    algorithm: Algorithm = Field(default={}, validate_default=True)
    client: ClientSettings = Field(default={}, validate_default=True)
    server: ServerSettings = Field(default={}, validate_default=True)
    deployment: DeploymentSettings = Field(default={}, validate_default=True)
    privacy: Privacy | None = None
    compression: Compression | None = None
    faults: Faults | None = None
    evaluate_every: NonNegativeInt = 1
    checkpoint_seconds: NonNegativeFloat = 10
    gather_mib: PositiveFloat = 2048  # a round's updates beyond this wait for the aggregator on disk
    device: str = "auto"  # or any device that torch knows
    stack: bool = True  # False: always plain autograd
    executor: ExecutorConfig = Field(default={}, validate_default=True)
    trackers: tuple[Tracker, ...] = ()
    plugins: tuple[Path, ...] = ()
    # For one resume, so it is not stored.
    accept_changes: Annotated[tuple[Literal["data", "code"], ...], OneOrMore] = Field((), exclude=True)

    @property
    def hides_data(self) -> bool:
        """Whether nothing stored may depend on a client's examples, not even a digest or an error's text."""
        return bool(self.privacy and self.privacy.secret)

    @property
    def transforms(self) -> list[Transform]:
        """What is done to each upload, in the order of encoding."""
        return [self.compression] if self.compression else []

    @property
    def summable(self) -> bool:
        """Whether nothing needs a single upload, so that a worker may add them up."""
        singly = self.privacy or self.transforms or (self.faults and self.faults.spoils_updates)
        return self.server.aggregator.summable and self.algorithm.summable and not singly
