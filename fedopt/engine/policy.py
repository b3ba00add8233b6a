"""When a round counts, and what is told of it."""

from __future__ import annotations

import logging
import operator
import statistics
from dataclasses import dataclass, field
from typing import Any

from fedopt.core.errors import DivergedError, RunError
from fedopt.core.messages import FailureKind
from fedopt.core.text import printable
from fedopt.engine.client_figures import ClientFigures
from fedopt.engine.settings import ServerSettings
from fedopt.engine.validator import UpdateValidator
from fedopt.executors.base import Executor

log = logging.getLogger(__name__)

NAMED_IN_MESSAGES = 5


@dataclass(frozen=True)
class RoundRecord:
    row: dict[str, Any]  # a line of metrics.jsonl
    clients: dict[str, Any]  # a line of clients.jsonl: who counted, and who did not
    figures: dict[str, ClientFigures] = field(default_factory=dict)  # the rest of that line, by split


class ReportingPolicy:
    """A round needs its quorum, and nothing is withheld. An extension may replace it."""

    shows_single_clients = True  # such as their metrics on their own test data
    checkpoints_executor = True

    def __init__(self, settings: ServerSettings, executor: Executor) -> None:
        self._executor, self._quorum, self._robust = (
            executor,
            settings.quorum or 1,
            settings.aggregator.robust,
        )
        self._warned: set[tuple[int, str]] = set()

    def counts(self, round: int, replies: UpdateValidator) -> bool:
        """Whether the model takes a step. Raises RunError if the run cannot go on."""
        if len(replies.accepted) + len(replies.failures) - len(replies.faults) < self._quorum:
            raise self._too_few(replies)
        self._log_faults(round, replies)
        return len(replies.accepted) >= self._quorum  # drop-outs end the round, and not the run

    def train_loss(self, replies: UpdateValidator) -> float | None:
        if self._robust:
            return statistics.median(replies.losses)
        return sum(map(operator.mul, replies.losses, replies.examples)) / sum(replies.examples)

    def disclose(self, record: RoundRecord) -> RoundRecord:
        """What goes into the history, the run folder and the trackers."""
        return record

    def summary(self) -> dict[str, str]:
        """Lines for the start-up summary, by label."""
        return {}

    def _log_faults(self, round: int, replies: UpdateValidator) -> None:
        for fault in replies.faults:
            # A simulated client fails the same way whenever it is sampled; clients.jsonl has every time.
            if not (self._executor.simulated and (fault.client, fault.reason) in self._warned):
                self._warned.add((fault.client, fault.reason))
                name = printable(self._executor.name(fault.client))
                log.warning("round %d: client %s is left out: %s", round, name, fault.reason)

    def _too_few(self, replies: UpdateValidator) -> RunError:
        """Its cause is the first exception that a client raised."""
        usable, faults = len(replies.accepted), replies.faults
        named = faults[:NAMED_IN_MESSAGES]
        reasons = "; ".join(f"client {self._executor.name(fault.client)}: {fault.reason}" for fault in named)
        count = (
            f"only {usable} usable updates for a quorum of {self._quorum}" if usable else "no usable update"
        )
        kind = DivergedError if {fault.kind for fault in faults} == {FailureKind.NOT_FINITE} else RunError
        error = kind(f"{count} ({reasons}{'; ...' if len(faults) > len(named) else ''})")
        error.__cause__ = next((fault.error for fault in faults if fault.error is not None), None)
        return error
