"""Makes a simulation's clients like sites: a partition splits no person, and they hold the test rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fedopt.data.federation import Federation
from fedopt.data.population import Population, offsets_of, stable_argsort
from fedopt.privacy.dp_sgd.checks import check_examples
from fedopt.privacy.terms import PrivacyTerms


def as_sites(privacy: PrivacyTerms, config: Any, federation: Federation) -> tuple[Any, Federation]:
    train, data, grouped = federation.train, config.data, privacy.unit == "group"
    check_examples(privacy, train)
    if grouped and not federation.partition.keeps_clients:
        federation = replace(federation, train=_people_together(train))
    if privacy.diagnostics:  # figures are exact, and so is the count
        count = len(np.unique(train.people[train.order])) if grouped else len(train.order)  # type: ignore[index]
        counted = privacy.model_copy(update={"examples": privacy.examples or count})
        return config.model_copy(update={"privacy": counted}), federation
    cut = data.held_fraction or getattr(data, "split_column", None) or federation.natural
    if federation.test is None or not cut or data.names_test() or privacy.covers == "updates":
        return config, federation
    # These are protected examples too. One client holds them all, so that the noise is added once.
    order, offsets = np.arange(len(federation.test)), np.array([0, *[len(federation.test)] * len(train)])
    held = Population(federation.test, order, offsets, train.names, people=federation.test_people)
    return config, replace(federation, test=None, local_test=federation.local_test or held)


def _people_together(train: Population) -> Population:
    """Each person's examples go to the client that has the first of them."""
    assert train.people is not None
    _, first, person = np.unique(train.people[train.order], return_index=True, return_inverse=True)
    owners = train.owners()[first][person]
    offsets = offsets_of(np.bincount(owners, minlength=len(train)))
    return replace(train, order=train.order[stable_argsort(owners)], offsets=offsets)
