"""The settings of the `privacy` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedopt.core.parts import Formerly, Settings

DEFAULT_EPSILON = 8.0


class PrivacyTerms(Settings):
    unit: Literal["client", "example", "group"] = (
        "client"  # what is protected; a group is one person's examples
    )
    epsilon: float | None = Field(default=None, ge=0.01, le=1e9)  # the budget of the whole run
    delta: float = Field(default=1e-5, gt=0, lt=1)
    noise_multiplier: float | None = Field(default=None, ge=1e-6, le=1e6)  # None: the least within the budget
    clip: PositiveFloat = (
        1.0  # the largest L2 norm of a unit's update or gradient; with `clip_quantile`, in round 1
    )
    clip_quantile: float | None = Field(default=None, gt=0, lt=1)  # follow this quantile of the norms
    clip_rate: PositiveFloat = 0.2  # how fast the bound follows it
    # A network's releases are scaled down until their noise, summed over all rounds, has this deviation.
    noise_limit: PositiveFloat | None = None
    secret: Annotated[bool, Formerly(False)] = True  # False: a simulation samples and adds noise by the seed
    public_schema: bool = False  # the clients' columns, categories, classes and vocabulary are no secret
    diagnostics: bool = False  # a simulation reports training loss and local tests, outside the guarantee
    # updates: the description, and test rows or a subset drawn from the clients, are outside the guarantee.
    covers: Annotated[Literal["everything", "updates"], Formerly("updates")] = "everything"

    # For the units `example` and `group`:
    examples: PositiveInt | None = None  # how many units train in all, if that is public. None: a noisy count
    shared_noise: bool | None = None  # None: wherever secure aggregation allows it
    loss_clip: PositiveFloat | None = None  # the most that a unit adds to a test loss. None: by the classes

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("epsilon") is None and given.get("noise_multiplier") is None:
            given = {**given, "epsilon": DEFAULT_EPSILON}
        return {"secret": False, **given} if given.get("diagnostics") is True else given

    @property
    def at_sites(self) -> bool:
        """Whether each site adds noise to what it sends, so that the server need not be trusted."""
        return self.unit != "client"

    @property
    def guards_schema(self) -> bool:
        return self.covers == "everything" and not self.public_schema
