"""Every setting of an experiment."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedopt.algorithms.base import Algorithm
from fedopt.algorithms.fedbuff import Buffering
from fedopt.compression.base import Compression
from fedopt.config.deployment import DeploymentSettings
from fedopt.core.parts import Formerly, Incidental, Settings
from fedopt.data.partition import Partition
from fedopt.data.source import Source
from fedopt.engine.extension import Extension
from fedopt.engine.settings import ServerSettings
from fedopt.executors.base import ExecutorConfig
from fedopt.faults.devices import Devices
from fedopt.faults.settings import Faults
from fedopt.losses.base import Loss
from fedopt.metrics.base import MetricList
from fedopt.models.base import Model
from fedopt.optim.settings import Switch
from fedopt.privacy.settings import Privacy
from fedopt.secure_aggregation.settings import SecureAggregation
from fedopt.trackers.base import Tracker
from fedopt.training.finetuning import Finetune
from fedopt.training.settings import ClientSettings

OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Config(Settings):
    seed: NonNegativeInt = 0
    rounds: Annotated[PositiveInt, Incidental(sent=True, in_sweep_key=True)] = 100
    data: Source = Field(default={}, validate_default=True)
    partition: Partition | None = None  # None: the data's own clients if it has any, else iid
    model: Model = Field(default={}, validate_default=True)
    loss: Loss | None = None  # None: whatever suits the targets
    metrics: Annotated[MetricList, Incidental(sent=True, in_sweep_key=True)] = ()
    algorithm: Algorithm = Field(default={}, validate_default=True)
    personal: Annotated[tuple[str, ...], OneOrMore] = ()  # glob patterns of `state_dict` names
    finetune: Annotated[Finetune | None, Switch] = None
    client: ClientSettings = Field(default={}, validate_default=True)
    server: ServerSettings = Field(default={}, validate_default=True)
    deployment: Annotated[DeploymentSettings, Incidental()] = Field(default={}, validate_default=True)
    privacy: Privacy | None = None
    compression: Compression | None = None
    faults: Faults | None = None
    devices: Annotated[Devices | None, Switch] = None
    secure_aggregation: Annotated[SecureAggregation | None, Switch] = None  # the outermost extension
    evaluate_every: Annotated[NonNegativeInt, Incidental(sent=True, in_sweep_key=True)] = 1
    # Beyond so many clients, a fixed sample of them is evaluated. None: all.
    evaluate_clients: Annotated[PositiveInt | None, Formerly(None), Incidental(in_sweep_key=True)] = 5000
    checkpoint_seconds: Annotated[NonNegativeFloat, Incidental()] = 10
    # A round's updates beyond this wait for the aggregator on disk.
    gather_mib: Annotated[PositiveFloat, Incidental(sent=True, in_sweep_key=True)] = 2048
    device: Annotated[str, Incidental()] = "auto"  # or any device that torch knows
    stack: Annotated[bool, Incidental(sent=True)] = True  # False: always plain autograd
    executor: Annotated[ExecutorConfig, Incidental()] = Field(default={}, validate_default=True)
    trackers: Annotated[tuple[Tracker, ...], Incidental()] = ()
    plugins: Annotated[tuple[Path, ...], Incidental(in_sweep_key=True)] = ()
    # For one resume, so it is not stored.
    accept_changes: Annotated[tuple[Literal["data", "code"], ...], OneOrMore, Incidental()] = Field(
        (), exclude=True
    )

    @property
    def buffering(self) -> Buffering | None:
        """Set if rounds are asynchronous."""
        return self.algorithm if isinstance(self.algorithm, Buffering) else self.server.asynchronous

    @property
    def keeps_own(self) -> bool:
        """Whether clients are evaluated with weights that they keep from round to round."""
        return bool(
            self.personal or any(map(self.algorithm.hook, ("personal", "client_weights", "client_model")))
        )

    @property
    def personalised(self) -> bool:
        """Whether clients are evaluated with other models than the server's."""
        return self.keeps_own or self.finetune is not None

    def unseen(self, population: int) -> np.ndarray:
        """The numbers of the clients that never train."""
        if self.partition is None or self.algorithm.hook("arrange"):
            return np.arange(0)
        return self.partition.unseen_clients(population, self.data.seed_or(self.seed))

    def cohort_size(self, population: int) -> int:
        """How many of all clients train in a round."""
        return self.server.cohort_size(population - len(self.unseen(population)))

    @property
    def extensions(self) -> list[Extension]:
        return [section for _, section in self if isinstance(section, Extension)]

    @property
    def hides_clients(self) -> bool:
        """Whether the run's files and logs must say nothing of clients' data, or of who took part."""
        return any(extension.hides_clients for extension in self.extensions)

    @property
    def hides_data(self) -> bool:
        """Whether that extends to a digest of the data and to an error's text."""
        return any(extension.is_secret for extension in self.extensions)
