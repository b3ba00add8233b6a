"""Iterate averaging: what is evaluated and saved is a running mean of the server's models."""

from pydantic import NonNegativeFloat, PositiveInt

from fedopt.layout import Weights
from fedopt.optim.base import Decay
from fedopt.parts import Settings


class Averaging(Settings):
    """The t-th model since round `start` gets the share max(1 - decay, (power + 1) / (t + power)).

    `power: 0` is the plain mean (Polyak and Ruppert). A larger power forgets early models, keeping about
    the last 1 / (power + 1) of the run (Shamir and Zhang 2013). `decay` caps the memory at 1 / (1 - decay).
    """

    start: PositiveInt = 1
    power: NonNegativeFloat = 9
    decay: Decay | None = None

    def update(self, average: Weights, latest: Weights, round: int) -> Weights:
        if round <= self.start:
            return latest
        share = (self.power + 1) / (round - self.start + 1 + self.power)
        if self.decay is not None:
            share = max(share, 1 - self.decay)
        # A constant mask of infinities stays one, although inf - inf is NaN.
        buffers = latest.buffers.where(
            average.buffers == latest.buffers, average.buffers.lerp(latest.buffers, share)
        )
        return Weights(average.parameters.lerp(latest.parameters, share), buffers, latest.counters.clone())
