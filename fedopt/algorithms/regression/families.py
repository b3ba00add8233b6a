"""A site's negative log likelihood, with its gradient and Hessian, summed over its rows.

Coefficients are `[equations, inputs + 1]`, with the intercept last. A classifier has an equation for each
class but the first.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.core.errors import InputError
from fedopt.data.examples import Sample
from fedopt.losses.base import Loss
from fedopt.losses.poisson import half_deviance
from fedopt.losses.survival import Cox, RiskSets

LARGEST_LOG_MEAN = 100  # so that a step which overshoots gives a large loss, and not an infinite one


class Sums(NamedTuple):
    loss: Tensor
    gradient: Tensor  # flat
    hessian: Tensor


def sums(loss: Loss, coefficients: Tensor, chunks: Iterable[Sample]) -> Sums:
    parts = ((_design(chunk.inputs), chunk.targets, chunk.weights) for chunk in chunks)
    if isinstance(loss, Cox):
        designs, targets, weights = zip(*parts, strict=True)
        joined = None if weights[0] is None else torch.cat(weights)
        return _cox(
            torch.cat(designs), RiskSets(torch.cat(targets), joined, loss.ties, torch.float64), coefficients
        )
    family = _multinomial if len(coefficients) > 1 else _one_equation
    total, *rest = (family(loss.name, *part, coefficients) for part in parts)
    for part in rest:
        total = Sums(*map(torch.add, total, part))
    return total


def _design(inputs: Tensor) -> Tensor:
    return F.pad(inputs.flatten(1).double(), (0, 1), value=1.0)


def _one_equation(
    name: str, x: Tensor, targets: Tensor, weights: Tensor | None, coefficients: Tensor
) -> Sums:
    scores, y = x @ coefficients[0], targets.reshape(len(x)).double()
    if name == "squared":
        residuals = scores - y
        losses, curvatures = residuals.square() / 2, torch.ones_like(y)
    elif name == "poisson":
        if (y < 0).any():
            raise InputError("poisson needs counts, and a label is negative")
        scores = scores.clamp(max=LARGEST_LOG_MEAN)
        losses, curvatures = half_deviance(scores, y), scores.exp()
        residuals = curvatures - y
        if (
            not coefficients.any()
        ):  # from zero, large counts would overshoot. Start at the counts, as glm does
            curvatures = y + 0.1
            residuals = curvatures - y - curvatures * curvatures.log()
    else:
        losses = F.binary_cross_entropy_with_logits(scores, y, reduction="none")
        chances = scores.sigmoid()
        residuals, curvatures = chances - y, chances * scores.neg().sigmoid()
    if weights is not None:
        losses, residuals, curvatures = (each * weights for each in (losses, residuals, curvatures))
    return Sums(losses.sum(), residuals @ x, x.T @ (x * curvatures.unsqueeze(1)))


def _multinomial(name: str, x: Tensor, labels: Tensor, weights: Tensor | None, coefficients: Tensor) -> Sums:
    weights = x.new_ones(len(x), 1) if weights is None else weights.unsqueeze(1)
    logs = F.pad(x @ coefficients.T, (1, 0)).log_softmax(1)
    chances, observed = logs[:, 1:].exp(), F.one_hot(labels, logs.shape[1])
    spread = (chances.unsqueeze(2) * x.unsqueeze(1)).flatten(1)
    weighted = (spread * weights).T
    hessian = torch.block_diag(*(weighted @ x).chunk(len(coefficients))) - weighted @ spread
    gradient = ((chances - observed[:, 1:]) * weights).T @ x
    return Sums(-(logs * observed * weights).sum(), gradient.flatten(), hessian)


def _cox(x: Tensor, sets: RiskSets, coefficients: Tensor) -> Sums:
    x = x[sets.order]
    x -= x[0].clone()  # which changes nothing but the rounding: a column that is constant here becomes zero
    scores = x @ coefficients[0]
    scores -= scores.max()
    risks, totals = sets.weights * scores.exp(), sets.log_totals(scores).exp().clamp(min=1e-150)
    at = sets.events.nonzero()[:, 0]
    weighted = x * risks.unsqueeze(1)
    means = weighted.cumsum(0)[sets.last[at]]  # of x in each event's set, by risk
    jumps = sets.counts / totals
    hazards = jumps.flip(0).cumsum(0).flip(0)[sets.first]  # the baseline's, up to each row's time
    if sets.shares.any():
        means -= sets.shares[at, None] * sets.over_ties(weighted * sets.events.unsqueeze(1))[at]
        hazards -= sets.events * sets.over_ties(jumps * sets.shares)
    means /= totals[at, None]
    hessian = x.T @ (weighted * hazards.unsqueeze(1)) - means.T @ (means * sets.counts[at, None])
    return Sums(sets.terms(scores).sum(), (risks * hazards - sets.events * sets.weights) @ x, hessian)
