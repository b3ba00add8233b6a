"""The terms that a statistician would fit, as directions among a linear model's own inputs.

The model has an input for every category and a score for every class, so its weights are not unique.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedopt.data.description import Description

INTERCEPT, NO_CATEGORY = "intercept", "(missing or rare)"


@dataclass(frozen=True)
class Term:
    name: str
    inputs: dict[int, float]  # the term is this sum of inputs, of which the last is 1 for the intercept
    mean: float = 0  # the input is (value - mean) / std
    std: float = 1
    column: str | None = None  # that it is a category of
    category: str = ""


def terms_of(description: Description, intercept: bool) -> list[Term]:
    """With every category. Which is the reference depends on which have rows."""
    width = math.prod(description.input_shape)
    features = description.encoding.get("features") or [{"name": f"x{at}"} for at in range(width)]
    terms, at = [Term(INTERCEPT, {width: 1})] if intercept else [], 0
    for feature in features:
        name, categories = feature["name"], feature.get("categories")
        if not categories:
            terms.append(Term(name, {at: 1}, feature.get("mean", 0), feature.get("std", 1)))
            at += 1
            continue
        places = range(at, at := at + len(categories))
        levels = [*zip(categories, ({place: 1.0} for place in places), strict=True)]
        levels.append((NO_CATEGORY, {width: 1.0} | dict.fromkeys(places, -1.0)))
        terms += (Term(f"{name}={level}", inputs, column=name, category=level) for level, inputs in levels)
    return terms


def directions(terms: list[Term], description: Description) -> Tensor:
    """`[inputs + 1, terms]`."""
    matrix = torch.zeros(math.prod(description.input_shape) + 1, len(terms), dtype=torch.float64)
    for number, term in enumerate(terms):
        matrix[list(term.inputs), number] = torch.tensor(list(term.inputs.values()), dtype=torch.float64)
    return matrix


def references(terms: list[Term], present: list[bool]) -> dict[str, Term]:
    """For each categorical column, the first category that has rows."""
    found = ((term.column, term) for term, has_rows in zip(terms, present, strict=True) if has_rows)
    return dict(reversed([(column, term) for column, term in found if column is not None]))
