"""One run of a study: its identity, and how a worker plays it."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.errors import DivergedError, FedoptError, describe
from fedopt.core.files import write_text, writing
from fedopt.data.federation import Federation, federate
from fedopt.data.source import DataSplits
from fedopt.runs.folder import METRICS, read_rows
from fedopt.runs.simulation import run
from fedopt.sweeps import scores
from fedopt.sweeps.identity import Identities
from fedopt.sweeps.records import FORMAT, OUTCOME, Outcome
from fedopt.trackers.base import Callback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Plain values, so that it can travel to another process or machine."""

    settings: dict[str, Any]
    folder: Path
    metric: str | None = None
    stop_at: float | None = None


class _TargetReached(Exception):
    pass


class Shelf:
    """Keeps the data that neighbouring runs share. Forked workers inherit what is on it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.identities = Identities()
        self._corpus: tuple[str, DataSplits] | None = None
        self._federation: tuple[str, Federation] | None = None

    def federation(self, config: Config) -> Federation:
        source, seed = config.data, config.data.seed_or(config.seed)
        if self._federation is None or self._federation[0] != data_key(config):
            self._federation = None
            key = self.identities.of(data=source, seed=seed if source.seeded else None)
            if self._corpus is None or self._corpus[0] != key:
                self._corpus = None  # first, so that two are never in memory at once
                self._corpus = key, source.load(seed)
            self._federation = (
                data_key(config),
                federate(source, config.partition, config.seed, self._corpus[1]),
            )
        return self._federation[1]


def data_key(config: Config) -> str:
    """The same for runs that can share a federation."""
    return shelf.identities.of(data=config.data, partition=config.partition, seed=config.seed)


shelf = Shelf()


def play(job: Job, federation: Federation | None = None) -> Outcome:
    """Start or resume a run in its folder. However it ends, that is recorded and not raised."""
    outcome, config = Outcome("done"), None
    try:
        config = resolve(job.settings, job.folder)
        with contextlib.suppress(_TargetReached):
            run(config, job.folder, True, [_watcher(job)], federation=federation or shelf.federation(config))
    except DivergedError as error:
        outcome = Outcome("diverged", str(error).partition(". Lower ")[0])
    except (Exception, SystemExit) as error:
        if not isinstance(error, FedoptError):
            log.exception("the run in %s crashed", job.folder)
        outcome = Outcome("failed", describe(error))
        if config is not None and config.hides_data:
            log.error("%s: %s", job.folder, outcome.reason)
            outcome = Outcome("failed", "see the log: privacy keeps the reason out of the folder")
    return record(job, outcome)


def record(job: Job, outcome: Outcome) -> Outcome:
    with writing(job.folder):
        job.folder.mkdir(parents=True, exist_ok=True)
    write_text(job.folder / OUTCOME, json.dumps({"format": FORMAT, **outcome._asdict()}))
    return outcome


def _watcher(job: Job) -> Callback:
    """Stops the run once every split that is evaluated has reached the target."""
    rows: list[Mapping[str, Any]] = []

    def watch(row: Mapping[str, Any]) -> None:
        metric = scores.metric_of([row], job.metric)
        if job.stop_at is None or metric is None:
            return
        # The first time, a resumed run may be halfway there.
        rows.extend([row] if rows else read_rows(job.folder / METRICS))
        splits = [split for split in ("test", "validation") if f"{split}_{metric}" in row]
        if any(scores.reaches(row, split, metric, job.stop_at) for split in splits) and all(
            scores.rounds_to(rows, split, metric, job.stop_at) > 0 for split in splits
        ):
            raise _TargetReached

    return watch
