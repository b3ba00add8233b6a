"""The `deployment` section: settings that only `fedopt server` reads."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedopt.core.parts import Settings


class DeploymentSettings(Settings):
    clients: PositiveInt | None = None  # how many to expect; None: the partition's, or the roster's
    gather: NonNegativeFloat | None = None  # seconds that a quorum waits for the rest before the first round
    patience: PositiveFloat | None = None  # seconds without a quorum before the run fails
    grace: NonNegativeFloat = 5  # seconds in which a client whose connection broke may come back
    buffer_mib: NonNegativeInt = 64  # of uploads waiting for their turn in the sum; the rest wait on disk
