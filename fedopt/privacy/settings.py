"""The `privacy` section, and what it cannot be combined with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, model_validator

from fedopt.aggregators.mean import Mean, PlainMean
from fedopt.data.partition import Natural
from fedopt.data.sites import SiteSource
from fedopt.errors import SettingsError
from fedopt.parts import Settings

if TYPE_CHECKING:
    from fedopt.config.schema import Config

DEFAULT_EPSILON = 8.0


class Privacy(Settings):
    epsilon: float | None = Field(default=None, ge=0.01, le=1e9)  # the budget of the whole run
    delta: float = Field(default=1e-5, gt=0, lt=1)
    noise_multiplier: float | None = Field(default=None, ge=1e-6, le=1e6)  # None: the least within the budget
    clip: PositiveFloat = 1.0  # the largest L2 norm of an update; with `clip_quantile`, in round 1
    clip_quantile: float | None = Field(default=None, gt=0, lt=1)  # follow this quantile of the norms
    clip_rate: PositiveFloat = 0.2  # how fast the bound follows it
    # A network's releases are scaled down until their noise, summed over all rounds, has this deviation.
    noise_limit: PositiveFloat | None = None
    secret: bool = False  # a simulation behaves as a deployment always does: nothing comes from the seed
    public_schema: bool = False  # what sites say of their columns, categories and classes is no secret
    diagnostics: bool = False  # a simulation reports training loss and local tests, outside the guarantee

    @model_validator(mode="before")
    @classmethod
    def _budget_or_noise(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("epsilon") is None and given.get("noise_multiplier") is None:
            return {**given, "epsilon": DEFAULT_EPSILON}
        return given

    def check(self, config: Config) -> None:
        aggregator, data = config.server.aggregator, config.data
        if type(aggregator) not in (Mean, PlainMean):
            raise SettingsError(
                f"server.aggregator: privacy's noise is sized for a sum of clipped updates, and under "
                f"'{aggregator.name}' one client can move the result further. Use 'mean'."
            )
        if isinstance(data, SiteSource) and not self.public_schema and data.declared() is None:
            raise SettingsError(
                "data: privacy does not cover the schema that is read from the clients' data (classes, "
                "categories, means and spreads), which goes to every site and into the run folder. "
                "Declare it (for a table: each column under data.features, and data.classes), or set "
                "privacy.public_schema=true if it is no secret."
            )

    def check_partition(self, config: Config) -> None:
        """Once a simulation has chosen its partition."""
        if config.data.validation and isinstance(config.partition, Natural) and not self.diagnostics:
            raise SettingsError(
                "data.validation: here it would be taken from the clients' own examples, and privacy does "
                "not cover figures on them. Remove it, or set privacy.diagnostics=true for an experiment."
            )
