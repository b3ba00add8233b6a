"""The `deployment` section: settings that only `fedopt server` reads."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedopt.core.parts import Settings


def _as_names(given: object) -> object:
    names = given if isinstance(given, list | tuple) else [given]
    return [str(name) if type(name) is int else name for name in names]


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names), Field(min_length=1)]


class DeploymentSettings(Settings):
    sites: Names | None = None  # the clients that this study invites; None: all
    clients: PositiveInt | None = None  # how many to expect; None: the partition's, or the roster's
    gather: NonNegativeFloat | None = None  # seconds that a quorum waits for the rest before the first round
    patience: PositiveFloat | None = None  # seconds without a quorum before the run fails
    grace: NonNegativeFloat = 5  # seconds in which a client whose connection broke may come back
    buffer_mib: NonNegativeInt = 64  # of uploads waiting for their turn in the sum; the rest wait on disk
