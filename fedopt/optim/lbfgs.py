"""Limited-memory BFGS, with one evaluation of the loss and its gradient a round."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedopt.layout import Layout
from fedopt.messages import Tensors
from fedopt.optim.base import Side, Step
from fedopt.optim.proximal import Penalised

SUFFICIENT_DECREASE = 1e-4
MOST_TRIALS = 10
ROUNDING_ULPS = 100  # how far apart two losses may be by rounding alone
LEAST_COSINE = 1e-8  # between a step and its change of gradient, for the pair to be remembered


class LBFGS(Penalised, name="lbfgs"):
    """L-BFGS over FedSGD's gradients, for the server. Its line search takes a round for each trial.

    Clients get the trial point. The model is the last point that lowered the loss plus l2 sum(w^2) / 2.
    Without `line_search` every trial is accepted, which is torch's LBFGS with `max_iter=1`.
    """

    lr: PositiveFloat = 1.0
    history: int = Field(default=10, ge=1, le=1000)
    line_search: bool = True

    only_on: ClassVar[Side] = "server"
    self_tuning: ClassVar[bool] = True
    schedulable: ClassVar[bool] = False
    needs_everyone: ClassVar[bool] = True
    needs_loss: ClassVar[bool] = True

    def init(self, x: Tensor, layout: Layout) -> Tensors:
        rows, size = x.shape
        return {
            "anchor": x.clone(),  # the last accepted point
            "gradient": torch.zeros_like(x),  # and there,
            "loss": x.new_zeros(rows),
            "trials": x.new_zeros(rows, dtype=torch.int64),  # since then; 0 while x is the anchor itself
            "moves": x.new_zeros(rows, self.history, size),  # rings of steps and their changes of gradient
            "changes": x.new_zeros(rows, self.history, size),
            "curvatures": x.new_zeros(rows, self.history),
            "pairs": x.new_zeros(rows, dtype=torch.int64),
            "scale": x.new_ones(rows),  # the inverse Hessian that the pairs correct
        }

    def step(self, x: Tensor, gradient: Tensor, state: Tensors, step: Step) -> None:
        loss = step.loss
        if self.l2:
            pairs = zip(self.penalised(x, step.layout), self.penalised(gradient, step.layout), strict=True)
            for weights, slopes in pairs:
                slopes.add_(weights, alpha=self.l2)
                loss = loss + self.l2 / 2 * weights.square().flatten(1).sum(1)
        for row in range(len(x)):
            self._advance(x[row], gradient[row], loss[row], {name: t[row] for name, t in state.items()})

    def solution(self, x: Tensor, state: Tensors) -> Tensor:
        return state["anchor"].clone() if self.line_search else x

    def _advance(self, x: Tensor, gradient: Tensor, loss: Tensor, state: Tensors) -> None:
        length = self.lr
        if state["trials"] == 0:
            length /= max(1, float(gradient.abs().sum()))
        else:
            move = x - state["anchor"]
            if self.line_search and (share := self._shortening(move, gradient, loss, state)) is not None:
                if state["trials"].add_(1) > MOST_TRIALS:
                    # The anchor's own figures are in doubt, as when a client has left. Measure it again.
                    share = 0
                    for name, value in {"trials": 0, "pairs": 0, "scale": 1}.items():
                        state[name].fill_(value)
                torch.add(state["anchor"], move, alpha=share, out=x)
                return
            self._remember(move, gradient - state["gradient"], state)
        for name, accepted in {"anchor": x, "gradient": gradient, "loss": loss}.items():
            state[name].copy_(accepted)
        state["trials"].fill_(1)
        x.sub_(self._newton_step(gradient, state), alpha=length)

    def _shortening(self, move: Tensor, gradient: Tensor, loss: Tensor, state: Tensors) -> float | None:
        """The share of the move to try next, or None if the move is good."""
        rise, slope = float(loss - state["loss"]), float(state["gradient"] @ move)
        if abs(rise) <= ROUNDING_ULPS * torch.finfo(loss.dtype).eps * abs(float(loss)):
            # The losses are too close to compare. The slopes at both ends still tell (Hager and Zhang 2005).
            rise = (slope + float(gradient @ move)) / 2
        if rise <= SUFFICIENT_DECREASE * slope:
            return None
        lowest_of_parabola = slope / (2 * (slope - rise)) if rise > slope else 0
        return min(0.5, max(0.1, lowest_of_parabola))

    def _remember(self, move: Tensor, change: Tensor, state: Tensors) -> None:
        curvature = move @ change
        if curvature > LEAST_COSINE * move.norm() * change.norm() > 0:
            place = int(state["pairs"]) % self.history
            state["moves"][place], state["changes"][place] = move, change
            state["curvatures"][place] = curvature
            state["scale"].copy_(curvature / (change @ change))
            state["pairs"].add_(1)
        elif self.line_search and move.any():
            state["scale"].mul_(2)  # the loss is flat or bends down, so a longer step is due

    def _newton_step(self, gradient: Tensor, state: Tensors) -> Tensor:
        """The two-loop recursion, in place."""
        pairs = int(state["pairs"])
        places = [pair % self.history for pair in range(max(0, pairs - self.history), pairs)]
        moves, changes, curvatures = state["moves"], state["changes"], state["curvatures"]
        shares = {}
        for place in reversed(places):
            shares[place] = moves[place] @ gradient / curvatures[place]
            gradient.addcmul_(changes[place], shares[place], value=-1)
        gradient.mul_(state["scale"])
        for place in places:
            gradient.addcmul_(moves[place], shares[place] - changes[place] @ gradient / curvatures[place])
        return gradient
