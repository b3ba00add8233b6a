"""Newton's method on the pooled sums, with step halving."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fedopt.algorithms.regression.families import Sums
from fedopt.algorithms.regression.terms import INTERCEPT, directions, references, terms_of
from fedopt.core.errors import InputError
from fedopt.core.messages import Tensors
from fedopt.losses.base import Loss

CONVERGED = 1e-14  # the squared length of a step, in standard errors
NEGLIGIBLE = 1e-11  # a share of a column's information that rounding can account for
# Near an optimum each step is about the square of the last. Under separation it stays about a third of it.
NEAR, SLOW, SLOW_STEPS = 1e-4, 0.1, 2
MOST_NAMED = 8


class Fit:
    """Its whole state is in `state`, which it updates. Estimates are `[equations, terms]`."""

    def __init__(self, loss: Loss, equations: int, l2: float) -> None:
        self.loss, self.equations, self.l2 = loss, equations, l2
        self.terms = terms_of(loss.description, intercept=loss.name != "cox")
        self._directions = directions(self.terms, loss.description)

    def start(self) -> Tensors:
        count, size = len(self.terms), self.equations * len(self.terms)
        zeros = {"trial": (size,), "accepted": (size,), "covariance": (size, size), "present": (count,)}
        zeros |= dict.fromkeys(("loss", "examples", "length", "slow steps", "converged"), ())
        state = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in zeros.items()}
        return state | {"coefficients": self.coefficients(state["trial"])}

    def coefficients(self, estimates: Tensor) -> Tensor:
        """Of the model's own inputs."""
        return estimates.view(self.equations, -1) @ self._directions.T

    def fitted(self, state: Tensors) -> Tensor:
        """Which estimates are free: not those of reference categories, or of categories without rows."""
        present = state["present"].bool().tolist()
        held = references(self.terms, present).values()
        free = [
            t.column is None or (there and t not in held)
            for t, there in zip(self.terms, present, strict=True)
        ]
        return torch.tensor(free * self.equations)

    def advance(self, state: Tensors, sums: Sums, examples: int) -> None:
        """From the sums at `state["trial"]` to the next trial."""
        if examples < state["examples"]:  # a site is missing, and the fit must be that of all
            return
        first, trial = bool(examples > state["examples"]), state["trial"]
        spread = torch.block_diag(*[self._directions] * self.equations)
        gradient, hessian = sums.gradient @ spread, spread.T @ sums.hessian @ spread
        if first:
            state["examples"] = torch.tensor(float(examples), dtype=torch.float64)
            self._choose_terms(state, hessian[: len(self.terms), : len(self.terms)])
        penalised = torch.tensor([term.name != INTERCEPT for term in self.terms] * self.equations)
        ridge = penalised.double() * self.l2 * examples
        loss = sums.loss + ridge @ trial.square() / 2
        if not first and loss > state["loss"] + 1e-9 * state["loss"].abs():
            state["trial"] = (state["accepted"] + trial) / 2
        else:
            self._step(state, gradient + ridge * trial, hessian + ridge.diag(), float(sums.loss), first)
            state["accepted"], state["loss"] = trial, loss
        state["coefficients"] = self.coefficients(state["trial"])

    def degrees_of_freedom(self, state: Tensors) -> float:
        """Of the residuals, where their variance is estimated."""
        return (
            float(state["examples"] - self.fitted(state).sum()) if self.loss.name == "squared" else math.inf
        )

    def _step(self, state: Tensors, gradient: Tensor, hessian: Tensor, loss: float, first: bool) -> None:
        free = self.fitted(state)
        information, step = hessian[free][:, free], torch.zeros_like(gradient)
        scale = information.diag().rsqrt()
        factor, failed = torch.linalg.cholesky_ex(information * scale * scale.unsqueeze(1))
        if failed or not scale.isfinite().all():
            raise self._separation(state["trial"] - state["accepted"])
        step[free] = torch.cholesky_solve((gradient[free] * scale).unsqueeze(1), factor)[:, 0] * scale
        length, freedom = float(step @ gradient), self.degrees_of_freedom(state)
        slow = not (first or self.l2) and SLOW * float(state["length"]) < length < NEAR
        state["slow steps"] = (state["slow steps"] + 1) * slow
        if state["slow steps"] >= SLOW_STEPS:
            raise self._separation(step)
        state["trial"], state["length"] = state["trial"] - step, torch.tensor(length, dtype=torch.float64)
        # Least squares is solved by one step. The second round gives its residuals.
        if not first and (length < CONVERGED or math.isfinite(freedom)):
            variance = (2 * loss / freedom if freedom else math.nan) if math.isfinite(freedom) else 1
            covariance = torch.cholesky_inverse(factor) * scale * scale.unsqueeze(1) * variance
            state["covariance"] = torch.zeros_like(hessian).masked_scatter(
                free & free.unsqueeze(1), covariance
            )
            state["converged"] = torch.ones((), dtype=torch.float64)

    def _choose_terms(self, state: Tensors, information: Tensor) -> None:
        """Raises InputError for terms that the data cannot tell apart."""
        own, categorical = information.diag(), torch.tensor([term.column is not None for term in self.terms])
        if not own.any():
            raise InputError("newton: the training rows hold no information, as when none has an event")
        state["present"] = (own > NEGLIGIBLE * own[categorical].sum()).double()
        seen = references(self.terms, state["present"].bool().tolist())
        if self.loss.name == "cox":  # where a column with one category at each site shows none
            for term in self.terms:
                if term.column is not None and term.column not in seen and not self.l2:
                    raise self._constant(term.column)
        if self.l2:
            return
        free = self.fitted(state)[: len(self.terms)].nonzero()[:, 0].tolist()
        for place in free:
            if own[place] <= 0:
                raise self._constant(self.terms[place].name)
        scale = own[free].rsqrt()
        correlations = information[free][:, free] * scale * scale.unsqueeze(1)
        factor, failed = torch.linalg.cholesky_ex(correlations)
        good = int(failed) - 1 if failed else len(free)
        # A pivot is the share of a term that those before it do not explain.
        small = (factor.diag()[:good].square() < NEGLIGIBLE).nonzero()
        if (at := int(small[0]) if len(small) else good) < len(free):
            parts = torch.linalg.solve(correlations[:at, :at], correlations[:at, at]).abs().tolist()
            others = [self.terms[free[n]].name for n, part in enumerate(parts) if part > 1e-5]
            if not (others := [name for name in others if name != INTERCEPT]):
                raise self._constant(self.terms[free[at]].name)
            raise InputError(
                f"newton: '{self.terms[free[at]].name}' is collinear with {_listed(others)}, so their "
                "effects cannot be told apart. Put one under data.ignore, or set algorithm.l2=0.001."
            )

    def _constant(self, name: str) -> InputError:
        where = (
            "within each site, so cox cannot see its effect"
            if self.loss.name == "cox"
            else "in the training rows"
        )
        return InputError(f"newton: '{name}' is constant {where}. Put it under data.ignore.")

    def _separation(self, direction: Tensor) -> InputError:
        growth = direction.view(self.equations, -1).abs().amax(0).tolist()
        by_name = {
            term.name: each for term, each in zip(self.terms, growth, strict=True) if term.name != INTERCEPT
        }
        growing = [name for name, each in by_name.items() if each > 0.01 * max(growth)]
        return InputError(
            f"newton: {_listed(sorted(growing, key=by_name.__getitem__, reverse=True)) or 'the intercept'} "
            "predicts the outcome perfectly in some rows (separation), so an estimate would grow forever. "
            "Merge rare categories, leave a column out, or set a penalty such as algorithm.l2=0.001."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:MOST_NAMED]) + (
        ", ..." if len(names) > MOST_NAMED else ""
    )
