"""Turns a study into checked runs, before any of them trains."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedopt.config.files import override, read_file
from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.run_files import CONFIG
from fedopt.core.usercode import forget_edited
from fedopt.sweeps import scores
from fedopt.sweeps.job import RunJob, data_cache
from fedopt.sweeps.records import INDEX, RUNS, Trial, read_history, read_outcome
from fedopt.sweeps.results import load_study
from fedopt.sweeps.study import Changes, StudyCell, StudySettings

VALIDATION = 0.1  # held back from every run of a study that tunes, so that all train on the same data


class StudyPlan:
    """A study's runs: at first every candidate on the tuning seeds, after `choose` also the winners' others.

    Args:
        study: the study file's keys.
        base: the settings that its variants change.
        overrides: settings by dotted path that are laid over every run.
        out: the study's folder, which may hold runs already.
        deployed: whether the runs train at sites, whose data this process cannot see.
    """

    def __init__(
        self,
        study: StudySettings,
        base: dict[str, Any],
        overrides: Mapping[str, Any],
        out: Path,
        deployed: bool = False,
    ) -> None:
        forget_edited()
        trials = load_study(out).trials if (out / INDEX).exists() else []
        # Folders that are not named by today's digest. Their runs keep them, and their old defaults.
        self._old_folders = {
            trial.identity or trial.describe(): trial.folder
            for trial in trials
            if not (trial.identity and trial.folder.name.endswith(trial.identity))
        }
        self._study, self._base, self._overrides, self._out = study, base, overrides, out
        self._deployed = deployed
        self._seeds: list[int] = study.seeds or [overrides.get("seed", base.get("seed", 0))]
        self._cells = list(study.cells())
        self._tunes = any(len(cell.candidates) > 1 for cell in self._cells)
        self.jobs: dict[Path, RunJob] = {}
        self.configs: dict[Path, Config] = {}
        self._trials = [
            [self._add(cell, tuned, seed) for tuned in cell.candidates for seed in self._first_seeds(cell)]
            for cell in self._cells
        ]
        self.still_to_choose = sum(len(self._seeds) - len(self._first_seeds(cell)) for cell in self._cells)

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials in self._trials for trial in trials]

    def pending(self) -> list[RunJob]:
        """Unfinished runs, seed by seed so that the tables fill evenly, and grouped by their data."""
        sharing: dict[str, list[RunJob]] = {}
        for folder, config in sorted(self.configs.items(), key=lambda pair: pair[1].seed):
            if not read_outcome(folder).final:
                sharing.setdefault(data_cache.key(config), []).append(self.jobs[folder])
        return [job for jobs in sharing.values() for job in jobs]

    def check_data(self) -> None:
        """Load and split each kind of data once, so that bad input stops the study before it starts."""
        if self._deployed:
            for cell in self._cells:
                with _naming_cell(cell):
                    scores.check_target(self._study.metric, cell.target)
            return
        seen: dict[str, tuple[bool, str | None]] = {}
        for cell, trials in zip(self._cells, self._trials, strict=True):
            for trial in trials:
                config = self.configs[trial.folder]
                if read_outcome(trial.folder).final:
                    continue
                with _naming_cell(cell):
                    key = data_cache.identities.of(data=config.data, partition=config.partition)
                    if key not in seen:
                        data = data_cache.federation(config)
                        validates = bool(data.validation or data.description.validation)
                        seen[key] = validates, "accuracy" if data.description.classes else None
                    validates, usual_metric = seen[key]
                    scores.check_target(self._study.metric or usual_metric, cell.target)
                    if len(cell.candidates) > 1 and not validates:
                        raise SettingsError("data.validation: `tune` needs validation data to choose on")

    def choose(self) -> None:
        """Pick each cell's best candidate, and add its runs on the remaining seeds."""
        for cell, trials in zip(self._cells, self._trials, strict=True):
            if len(cell.candidates) == 1:
                continue
            groups = [[trial for trial in trials if trial.tuned is tuned] for tuned in cell.candidates]
            winners = self._best(groups, cell)
            trials += [self._add(cell, winners[0].tuned, seed) for seed in self._seeds[len(winners) :]]
            for trial in trials:
                trial.chosen = trial.tuned is winners[0].tuned
        self.still_to_choose = 0

    def _best(self, groups: list[list[Trial]], cell: StudyCell) -> list[Trial]:
        """The runs of the best candidate, from those of each."""
        histories = {trial.folder: read_history(trial.folder) for group in groups for trial in group}
        done = {folder for folder in histories if read_outcome(folder).status == "done"}
        named = [metric.dump() for folder in histories for metric in self.configs[folder].metrics]
        measure = scores.measure_of([histories[folder] for folder in done], self._study.metric, named)
        if done and not any(measure.judge(histories[folder]) for folder in done):
            with _naming_cell(cell):
                raise SettingsError(f"tune: the runs log no validation_{measure.metric} to choose on")
        timed = all(scores.SIMULATED_SECONDS in histories[folder][-1] for folder in done)
        if self._study.choose_by == scores.SIMULATED_SECONDS and not timed:
            with _naming_cell(cell):
                raise SettingsError("choose_by: only runs with a `devices` section log simulated_seconds")

        def merit(group: list[Trial]) -> tuple[int, float, float]:
            own = [histories[trial.folder] for trial in group]
            finished = sum(trial.folder in done for trial in group)
            return finished, *scores.merit(own, measure, self._study, cell.target)

        return max(groups, key=merit)

    def _first_seeds(self, cell: StudyCell) -> list[int]:
        return self._seeds[: self._study.tune_seeds] if len(cell.candidates) > 1 else self._seeds

    def _add(self, cell: StudyCell, tuned: Changes, seed: int) -> Trial:
        study = self._study
        settings = override(override(self._base, cell.changes | tuned), {**self._overrides, "seed": seed})
        data = settings.get("data")
        if self._tunes and not (isinstance(data, Mapping) and "validation" in data):
            settings = override(settings, {"data.validation": VALIDATION})
        with _naming_cell(cell):
            config = resolve(settings)
        stop_at = cell.target if study.stop_at_target else None
        extra: Any = None if stop_at is None else [study.metric, stop_at]
        if self._deployed:
            extra = ["deployed", config.deployment.sites, config.deployment.clients, extra]
        identity = data_cache.identities.of_run(config, extra, [cell.variant, cell.condition])
        folder, chosen = self._out / RUNS / f"seed{seed}-{identity}", len(cell.candidates) == 1
        trial = Trial(cell.variant, cell.condition, tuned, seed, cell.target, folder, chosen, identity)
        if old := self._old_folders.get(identity) or self._old_folders.get(trial.describe()):
            with suppress(InputError):  # if the old folder is unreadable, this is a new run
                stored, former = read_file(old / CONFIG), resolve(settings, old)
                name = data_cache.identities.of_stored_run(former, extra, stored)
                if identity in self._old_folders or old.name.endswith(name):
                    trial.folder, config = old, former
        self.jobs[trial.folder] = RunJob(settings, trial.folder, study.metric, stop_at)
        self.configs[trial.folder] = config
        return trial


@contextmanager
def _naming_cell(cell: StudyCell) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{error}\n(in the study's runs of {cell})") from None
