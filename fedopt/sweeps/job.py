"""One run of a study: what a worker is given, and what it does with it."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.errors import DivergedError, FedoptError, describe
from fedopt.core.files import write_text, writing
from fedopt.core.parts import Part
from fedopt.core.run_files import METRICS, read_rows
from fedopt.data.federation import Federation, federate
from fedopt.data.source import DataSplits
from fedopt.executors.job_queue import Lost
from fedopt.runs.simulation import run
from fedopt.sweeps import scores
from fedopt.sweeps.identity import Identities
from fedopt.sweeps.records import FORMAT, OUTCOME, RunOutcome
from fedopt.trackers.base import Callback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunJob:
    """Settings as they were given, not resolved, so that it can travel to another process or machine."""

    settings: dict[str, Any]
    folder: Path
    metric: str | None = None
    stop_at: float | None = None


# Each job's index and how it ended, in the order in which they finish.
Outcomes = Generator[tuple[int, RunOutcome | Lost], None, None]


class _TargetReached(Exception):
    pass


class DataCache:
    """Keeps the last data that was loaded and split, for the next run. Forked workers inherit it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.identities = Identities()
        self._splits: tuple[str, DataSplits] | None = None
        self._federation: tuple[str, Federation] | None = None

    def key(self, config: Config) -> str:
        """The same for runs that can share a federation."""
        return self.identities.of(data=config.data, partition=config.partition, seed=config.seed)

    def federation(self, config: Config) -> Federation:
        key = self.key(config)
        if self._federation is None or self._federation[0] != key:
            self._federation = None  # first, so that two are never in memory at once
            self._federation = key, federate(config.data, config.partition, config.seed, self._load(config))
        return self._federation[1]

    def _load(self, config: Config) -> DataSplits:
        source, seed = config.data, config.data.seed_or(config.seed)
        key = self.identities.of(data=source, seed=seed if source.seeded else None)
        if self._splits is None or self._splits[0] != key:
            self._splits = None
            self._splits = key, source.load(seed)
        return self._splits[1]


data_cache = DataCache()


def run_job(job: RunJob, federation: Federation | None = None) -> RunOutcome:
    """Start or resume a run in its folder. However it ends, that is recorded and not raised."""
    outcome, config = RunOutcome("done"), None
    try:
        config = resolve(job.settings, job.folder)
        with contextlib.suppress(_TargetReached):
            federation = federation or data_cache.federation(config)
            run(config, job.folder, True, [_stop_at_target(job)], federation=federation)
    except DivergedError as error:
        outcome = RunOutcome("diverged", str(error).partition(". Lower ")[0])
    except (Exception, SystemExit) as error:
        if not isinstance(error, FedoptError):
            log.exception("the run in %s crashed", job.folder)
        outcome = RunOutcome("failed", describe(error))
        if config is not None and config.hides_data:
            log.error("%s: %s", job.folder, outcome.reason)
            outcome = RunOutcome("failed", "see the log: privacy keeps the reason out of the folder")
    return record(job, outcome)


def record(job: RunJob, outcome: RunOutcome) -> RunOutcome:
    with writing(job.folder):
        job.folder.mkdir(parents=True, exist_ok=True)
    write_text(job.folder / OUTCOME, json.dumps({"format": FORMAT, **outcome._asdict()}))
    return outcome


def parts_of(jobs: Sequence[RunJob]) -> set[type[Part]]:
    """The classes that these jobs' settings name."""
    configs = (resolve(job.settings, job.folder) for job in jobs)
    return {type(part) for config in configs for part in config.walk() if isinstance(part, Part)}


def register(parts: set[type[Part]]) -> None:
    """For a worker. A class from a script or a notebook is unpickled without its name being registered."""
    for part in parts:
        part.registered()[part.name] = part


def _stop_at_target(job: RunJob) -> Callback:
    """Stops the run once every split that is evaluated has reached the target."""
    rows: list[Mapping[str, Any]] = []

    def watch(row: Mapping[str, Any]) -> None:
        metric = scores.metric_of([row], job.metric)
        if job.stop_at is None or metric is None:
            return
        # A resumed run may have reached the target on one split already.
        rows.extend([row] if rows else read_rows(job.folder / METRICS))
        splits = [split for split in ("test", "validation") if f"{split}_{metric}" in row]
        if any(scores.reaches(row, split, metric, job.stop_at) for split in splits) and all(
            scores.rounds_to(rows, split, metric, job.stop_at) > 0 for split in splits
        ):
            raise _TargetReached

    return watch
