"""The server's side of DP-SGD at the sites: each task gets its plan, within the budget."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from fedopt.core.errors import SettingsError
from fedopt.core.messages import FailureKind, Task, Updates
from fedopt.core.sum_terms import SUM_TERMS, SumTerms
from fedopt.engine.policy import ReportingPolicy, RoundRecord
from fedopt.engine.strategy import Collected, RoundStrategy
from fedopt.engine.validator import UpdateValidator
from fedopt.losses.survival import Cox
from fedopt.metrics.names import SPREAD, WORST
from fedopt.optim.schedules import PLATEAUS
from fedopt.privacy.dp_sgd.answers import LOSS_SHARE, loss_clip
from fedopt.privacy.dp_sgd.checks import check_deployed
from fedopt.privacy.dp_sgd.planning import Planner
from fedopt.privacy.dp_sgd.run_ledger import MeteredExecutor
from fedopt.privacy.dp_sgd.sections import Sections
from fedopt.privacy.screening import refuse_undeclared
from fedopt.privacy.state import refuse_running_statistics
from fedopt.privacy.terms import PrivacyTerms

log = logging.getLogger(__name__)

STEP = 1 / 8  # of a site's noise: the coarsest that the secure sum may round to


def with_dp_sgd(strategy: RoundStrategy, privacy: PrivacyTerms, sections: Sections) -> RoundStrategy:
    if not strategy.executor.simulated:
        check_deployed(privacy)
    refuse_undeclared(privacy, strategy.problem.description)
    refuse_running_statistics(strategy.problem)
    if isinstance(strategy.problem.loss, Cox):
        raise SettingsError("loss: cox compares examples, and privacy takes the gradient of each by itself")
    secure = sections.secure_aggregation
    survivors = secure.least_survivors(strategy.cohort_size) if secure else 1
    planner = Planner(privacy, sections, strategy, 1 if sections.why_not_shared else survivors)
    meter = MeteredExecutor(planner)
    given = {field.name: getattr(strategy, field.name) for field in fields(strategy)}
    given |= {"executor": meter, "policy": _Policy(planner, meter)}
    needed = max(survivors, strategy.spec.settings.quorum or 1)
    return _Strategy(**given, planner=planner, meter=meter, needed=needed)


@dataclass(frozen=True)
class _Strategy(RoundStrategy):
    planner: Planner
    meter: MeteredExecutor
    needed: int  # sites, for a round to count

    def collect(self, task: Task, on_updates: Callable[[Updates], None] | None = None) -> Collected:
        plans, shares = self.meter.plans, self.planner.shares
        plan, broadcast = plans.training, task.broadcast | plans.training.broadcast()
        if self.meter.exhausted() and len(self._available(task.round)) < self.needed:
            log.warning(
                "round %d is skipped: rounds that had to be run again have spent its budget", task.round
            )
            return Collected(None)
        if shares == 1:
            return super().collect(replace(task, broadcast=broadcast), on_updates)
        noise = plan.noise / shares**0.5
        # No number of a site's sum exceeds its batch's size.
        bound = 4 * plan.rate * plans.examples * self.population + 1000 + 10 * noise
        broadcast[SUM_TERMS] = SumTerms(shares, bound, STEP * noise).tensor()
        collected = super().collect(replace(task, broadcast=broadcast), on_updates)
        if collected.aggregate is not None:
            collected.aggregate.tensors["delta"].mul_(
                self._client_rate(task) * self.planner.privacy.clip * plan.scale
            )
        return collected

    def _available(self, round: int) -> Sequence[int]:
        available, exhausted = super()._available(round), self.meter.exhausted()
        return np.setdiff1d(np.asarray(available), exhausted).tolist() if exhausted else available

    def _client_rate(self, task: Task) -> float:
        client, plateaus = self.planner.sections.client, int(task.broadcast.get(PLATEAUS, 0))
        if not self.spec.algorithm.takes_steps:
            return 1
        return float(client.schedule.at(client.optimizer.lr, task.round, self.spec.rounds, plateaus))


class _Policy(ReportingPolicy):
    """What sites send is private already, so the server may show it."""

    def __init__(self, planner: Planner, meter: MeteredExecutor) -> None:
        super().__init__(planner.strategy.spec.settings, planner.strategy.executor)
        self._planner, self._privacy, self._meter = planner, planner.privacy, meter
        self._failed_round = -1

    def counts(self, round: int, replies: UpdateValidator) -> bool:
        """A round that sites have paid for cannot start again, so one without a quorum is let go, once."""
        refused = any(fault.kind == FailureKind.REFUSED for fault in replies.faults)
        may_skip = not (self._executor.simulated or refused or self._failed_round == round - 1)
        if may_skip and len(replies.accepted) < self._quorum:
            self._failed_round = round
            self._log_faults(round, replies)
            return False
        return super().counts(round, replies)

    def train_loss(self, replies: UpdateValidator) -> float | None:
        return super().train_loss(replies) if self._privacy.diagnostics else None

    def disclose(self, record: RoundRecord) -> RoundRecord:
        row = record.row | {"epsilon": self._meter.epsilon() if record.row["round"] else 0.0}
        clients = record.clients
        if self._privacy.secret and "seconds" in row:  # they grow with the sites' batches
            row["seconds"] = None
        if self._privacy.secret and self._executor.simulated and "refused" in clients:  # errors quote data
            clients = clients | {"refused": dict.fromkeys(clients["refused"], "it gave no usable update")}
        if not self._privacy.diagnostics:  # differences between sites would be mostly noise
            row = {name: value for name, value in row.items() if not name.endswith((WORST, SPREAD))}
        return replace(record, row=row, clients=clients)

    def summary(self) -> dict[str, str]:
        privacy, planner, plan = self._privacy, self._planner, self._meter.plans.training
        source = "secret" if privacy.secret else "from the seed, so not for a model to publish"
        added = "each site adds all of it" if planner.shares == 1 else f"any {planner.shares} sites share it"
        if planner.sections.secure_aggregation and (reason := planner.sections.why_not_shared):
            added += f" ({reason})"
        epsilon = self._meter.epsilon(planner.busiest())
        lines = {
            "path": f"each {privacy.unit}'s gradient is clipped; on {planner.strategy.problem.device}",
            "privacy": f"epsilon {epsilon:.3g} at delta {privacy.delta:g} for each {privacy.unit}; "
            f"clip {privacy.clip:g}; {plan.steps} step(s) a round at a sampling rate of {plan.rate:.3g}",
            "noise": f"multiplier {plan.noise:.3g}, {source}; {added}",
        }
        if not privacy.diagnostics and len(self._meter.testers()):
            noise, problem = self._meter.plans.test.noise, planner.strategy.problem
            on_counts = noise / (1 - LOSS_SHARE) ** 0.5
            on_loss = noise * loss_clip(privacy, problem) / LOSS_SHARE**0.5
            lines["tests"] = (
                f"at the sites, after the last round, with noise of deviation {on_counts:.2g} "
                f"on each count, and of {on_loss:.2g} / examples on a site's loss"
            )
            if problem.named_metrics:
                lines["tests"] += "; `metrics` are measured only on test data of the server's"
        return lines
