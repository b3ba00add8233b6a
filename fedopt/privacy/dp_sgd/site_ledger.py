"""A site's record of what all its studies have released."""

from __future__ import annotations

import hashlib
from datetime import date
from pathlib import Path
from typing import Literal

import filelock
import numpy as np
from pydantic import ValidationError

from fedopt.core.errors import InputError
from fedopt.core.files import write_text
from fedopt.core.parts import Settings
from fedopt.privacy.accountant import ORDERS, epsilon_of
from fedopt.privacy.dp_sgd.costs import Releases, Split
from fedopt.privacy.dp_sgd.plan import Plan
from fedopt.privacy.ledger import sync_names

Budget = tuple[float, float]  # epsilon and delta


class OverBudgetError(Exception):
    """Its message quotes no data, so it may be sent."""


class _Study(Settings):
    began: date
    spent: Releases = Releases()


class _Contents(Settings):
    format: Literal[1] = 1
    studies: dict[str, _Study] = {}

    def cost(self) -> np.ndarray:
        return sum((study.spent.cost() for study in self.studies.values()), np.zeros(len(ORDERS)))


class SiteLedger:
    """Any number of processes may pay from one ledger at the same time."""

    def __init__(self, folder: Path, site: str, study: str, own: Budget | None, whole: Budget | None) -> None:
        """`own` is the budget of this `study`, and `whole` the site's for all studies together."""
        digest = hashlib.sha256(site.encode()).hexdigest()[:16]  # a name may be any text
        self.path, self._study, self._own, self._whole = folder / f"privacy-{digest}.json", study, own, whole

    def spent(self, delta: float) -> float:
        """The epsilon of all studies together."""
        return epsilon_of(self._read().cost(), delta)

    def require_room(self, planned: Releases) -> None:
        """Raise OverBudgetError if the study is new, and what it plans would not fit."""
        contents = self._read()
        if self._whole is None or self._study in contents.studies:
            return
        epsilon, delta = self._whole
        if not (total := epsilon_of(contents.cost() + planned.cost(), delta)) <= epsilon:
            raise OverBudgetError(
                f"its policy has a privacy budget of epsilon {epsilon:g} at delta {delta:g}. It has spent "
                f"{self.spent(delta):.3g}, and this study would bring that to {total:.3g}"
            )

    def pay(self, split: Split, plan: Plan) -> None:
        """Put the release on disk, or raise OverBudgetError."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_suffix(".lock")):
            studies = self._read().studies
            before = studies.get(self._study) or _Study(began=date.today())
            after = _Study(began=before.began, spent=before.spent.plus(split, plan))
            contents = _Contents(studies=studies | {self._study: after})
            limits = {
                "the study's": (self._own, after.spent.cost),
                "its policy's": (self._whole, contents.cost),
            }
            for whose, (budget, cost) in limits.items():
                if budget is not None and not epsilon_of(cost(), budget[1]) <= budget[0]:
                    raise OverBudgetError(
                        f"{whose} privacy budget of epsilon {budget[0]:g} does not pay for more"
                    )
            write_text(self.path, contents.model_dump_json(indent=1))
            sync_names(self.path.parent)

    def _read(self) -> _Contents:
        try:
            return _Contents.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return _Contents()
        except (OSError, ValidationError):
            raise InputError(
                f"{self.path} cannot be read, so the privacy that this site has spent is not known. "
                "Put its latest copy back."
            ) from None
