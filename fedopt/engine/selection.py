"""The rules that watch a run's figures, and the best model that they have seen."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping

from fedopt.backends.problem import Problem
from fedopt.core.errors import SettingsError, suggest
from fedopt.core.layout import Weights
from fedopt.engine.settings import STOPPING
from fedopt.engine.spec import ServerSpec
from fedopt.metrics.names import figure_name
from fedopt.optim.progress import Patience

KEEP_BEST, TEMPERATURE = "server.keep_best", "validation_temperature"

Figures = Mapping[str, float]


class Selection:
    """It is never shown a test figure."""

    def __init__(
        self, problem: Problem, spec: ServerSpec, validated: bool, calibrates: bool, may_go_back: bool
    ) -> None:
        """`validated`: whether anyone has validation data. Unless it `may_go_back`, no model is kept."""
        settings, stopping = spec.settings, spec.settings.early_stopping
        self._watchers = settings.watchers(spec.client_schedule)
        self._metrics = [metric.dump() for metric in problem.named_metrics]
        _check(self._watchers, validated, spec.evaluate_every)
        self._chooser = None  # the watcher whose best model is kept
        if may_go_back and (stopping is None or stopping.restore_best):
            self._chooser = KEEP_BEST if settings.keep_best and validated else STOPPING
        if self._chooser == KEEP_BEST:
            monitor = "validation_calibrated_loss" if calibrates else "validation_loss"
            own = (
                stopping.monitor
                if stopping and stopping.monitor not in ("train_loss", "validation_loss")
                else None
            )
            self._watchers[KEEP_BEST] = Patience(monitor=own or monitor)
        self.progress = {key: rule.start() for key, rule in self._watchers.items()}
        self.best: Weights | None = None
        self.best_round = -1  # also where a checkpoint of an earlier release does not say

    @property
    def ends_with_best(self) -> bool:
        """Whether the run is to go back to `best`, if it ends now."""
        return self.best is not None and (self._chooser == KEEP_BEST or self.plateaus(STOPPING) > 0)

    def plateaus(self, key: str) -> int:
        return int(self.progress[key]["plateaus"]) if key in self.progress else 0

    def observe(self, measured: Figures, model: Weights, round: int) -> None:
        """Take note of a round's figures. Round 0 counts only for `keep_best`: training must beat it."""
        for key, rule in self._watchers.items():
            if (value := self._watched(key, measured)) is None or not (round or key == KEEP_BEST):
                continue
            if rule.observe(value, self.progress[key], self._metrics) and key == self._chooser:
                self.best, self.best_round = model, round

    def compare_with(self, measured: Figures) -> None:
        """From now on, validation figures have to beat these. Without any, the next ones are the best."""
        for key, rule in self._watchers.items():
            if rule.monitor != "train_loss" and self._has_seen(key):
                value = self._watched(key, measured)
                cost = sys.float_info.max if value is None else rule.cost(value, self._metrics)
                self.progress[key]["best"].fill_(cost)

    def _has_seen(self, key: str) -> bool:
        return not math.isinf(self.progress[key]["best"])

    def _watched(self, key: str, measured: Figures) -> float | None:
        """The figure that a watcher reads, if this round has it."""
        monitor = figure_name(self._watchers[key].monitor)
        if monitor in measured:
            return measured[monitor]
        # One that has been seen may be missing for a round, as AUC is without the one site with positives.
        if "validation_loss" in measured and monitor != "train_loss" and not self._has_seen(key):
            hint = suggest(monitor, measured.keys() - {TEMPERATURE})
            raise SettingsError(f"{key}.monitor: this run has no figure '{monitor}'. {hint}")
        return None


def _check(watchers: Mapping[str, Patience], validated: bool, evaluate_every: int) -> None:
    """What settings alone cannot tell."""
    for key, rule in watchers.items():
        if rule.monitor == "train_loss":
            continue
        if not validated:
            raise SettingsError(
                f"{key}: it watches {rule.monitor}, and there is no validation data. "
                f"Hold some back with data.validation=0.1, or set {key}.monitor=train_loss."
            )
        if not evaluate_every:
            raise SettingsError(f"{key}: it watches {rule.monitor}, which evaluate_every=0 never measures")
