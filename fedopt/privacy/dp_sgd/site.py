"""A deployed site under DP-SGD: it checks each task's plan, and pays for it before it answers."""

from __future__ import annotations

import hashlib
import json
import logging
import secrets
from dataclasses import replace

from fedopt.core.errors import InputError, SettingsError
from fedopt.core.messages import Answer, Failure, FailureKind, Task, TaskKind, Tensors
from fedopt.core.sum_terms import SUM_TERMS, SumTerms
from fedopt.engine.extension import Handler, Site
from fedopt.privacy.accountant import calibrate
from fedopt.privacy.dp_sgd.checks import check_deployed, check_site
from fedopt.privacy.dp_sgd.costs import Releases, Split
from fedopt.privacy.dp_sgd.plan import LOG_EXACT, Plan
from fedopt.privacy.dp_sgd.sections import Sections
from fedopt.privacy.dp_sgd.site_ledger import OverBudgetError, SiteLedger
from fedopt.privacy.terms import PrivacyTerms
from fedopt.training.trainer import Outcome

log = logging.getLogger(__name__)

SPLITS: dict[TaskKind, Split] = {
    TaskKind.TRAIN: "training",
    TaskKind.NOISY_COUNT: "training",
    TaskKind.EVALUATE: "test",
}
COARSEST_STEP = 0.5  # of a site's own noise. Rounded more coarsely, the sites' noises would not add up.
TEST_EPSILON = 1.0  # for an evaluation by itself, if the settings name none


class PayingSite:
    def __init__(self, privacy: PrivacyTerms, inner: Handler, site: Site) -> None:
        check_deployed(privacy)
        check_site(site.config, strict=site.budget is not None)
        if site.folder is None:
            raise SettingsError("privacy: this client has no folder for its ledger")
        self._inner, self._site = inner, site
        own = None if privacy.epsilon is None else (privacy.epsilon, privacy.delta)
        self._ledger = SiteLedger(site.folder, site.name, _study_key(site), own, site.budget)
        self._at_once = Plan(noise=calibrate(1, 1, privacy.epsilon or TEST_EPSILON, privacy.delta))
        try:
            self._ledger.require_room(Releases().plus("training", self._at_once, times=own is not None))
        except OverBudgetError as error:
            raise SettingsError(f"privacy: {error}") from None
        delta = site.budget[1] if site.budget else privacy.delta
        spent = self._ledger.spent(delta)
        log.info("privacy spent so far: epsilon %.3g at delta %g, by %s", spent, delta, self._ledger.path)

    def handle(self, task: Task, client: int, memory: Tensors) -> Outcome:
        if task.kind not in SPLITS:
            return Outcome(Answer(client, {}), {})
        try:
            task = self._checked(task)
            plan = Plan.of(task.broadcast)
            if task.kind != TaskKind.TRAIN and (plan.rate, plan.steps) != (1, 1):
                raise ValueError("a count or a test is of all examples, once")
            self._ledger.pay(SPLITS[task.kind], plan)
        except (ValueError, OverBudgetError) as error:
            if isinstance(error, InputError):  # it names a file of the site's
                raise
            return Outcome(Failure(client, f"privacy: {error}", FailureKind.REFUSED), {})
        return self._inner(task, client, memory)

    def _checked(self, task: Task) -> Task:
        site, broadcast = self._site, dict(task.broadcast)
        if task.kind == TaskKind.EVALUATE:
            broadcast = self._at_once.broadcast() | broadcast | {LOG_EXACT: task.weights.counters[:0]}
        if task.kind == TaskKind.TRAIN and (terms := SumTerms.of(broadcast)) is not None:
            if reason := Sections.of(site.config).why_not_shared:
                raise ValueError(f"the noise cannot be shared, because {reason}")
            if terms.step > COARSEST_STEP * Plan.of(broadcast).noise / max(1, terms.clients) ** 0.5:
                raise ValueError("the sum is too coarse for the noise to be shared")
            if site.budget is not None:  # the policy says on how many sites' noise this one relies
                broadcast[SUM_TERMS] = terms._replace(
                    clients=min(terms.clients, site.least_cohort or 1)
                ).tensor()
        return replace(task, broadcast=broadcast)


def _study_key(site: Site) -> str:
    """Training and test share a cost only while the same examples are held out."""
    config = site.config
    settings = [
        config.seed,
        config.data.dump() | {"path": None},
        getattr(config.partition, "local_test", 0) or 0,
    ]
    settings.append(site.description and site.description.dump())
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
    # The rest of `run` changes with `rounds`, and an evaluation by itself has none.
    return f"{site.run.partition('-')[0] or secrets.token_hex(8):.64} {digest:.32}"
