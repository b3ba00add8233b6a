"""A whole study in one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from fedopt.config.files import read_file
from fedopt.core.devices import find_device
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.files import claim
from fedopt.core.validation import validate
from fedopt.runs.display import headline
from fedopt.sweeps.job import shelf
from fedopt.sweeps.plan import Plan
from fedopt.sweeps.pool import PlaysRuns, Pool
from fedopt.sweeps.records import INDEX, read_history, read_stored
from fedopt.sweeps.results import Results, load_study
from fedopt.sweeps.study import Study, flatten


def sweep(
    study: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Play every run of a study that `out` does not hold yet. Other keywords are the keys of a study file.

    Args:
        study: a YAML file, whose top-level keys the keywords replace.
        out: the study's folder.
        workers: the most cores to use; on GPUs, the most runs at a time. Default: all.
        overrides: settings by dotted path that are laid over every run.
        progress: print a line for each run on standard error.
    """
    if workers is not None and workers < 1:
        raise SettingsError(f"workers: should be 1 or more (got {workers})")
    folder, home = Path(out).expanduser(), Path()
    if study is not None:
        if not (written := read_file(file := Path(study).expanduser())):
            raise SettingsError(f"{file} is empty: a study has a `base`, and `variants` or a `grid`")
        keys, home = {"title": study_name(file), **written, **keys}, file.parent
    checked = validate(Study, keys)
    with ExitStack() as stack:
        stack.callback(shelf.clear)
        plan = Plan(checked, checked.base_settings(home), flatten(overrides or {}), folder)
        plan.check_data()
        stack.enter_context(_claimed(folder))
        gpus = _gpus({config.device for config in plan.configs.values()})
        pool = stack.enter_context(closing(Pool(workers, len(plan.jobs), gpus)))
        Results(checked.title, checked, plan.trials, folder).save_index()
        tried = _play(plan, set(), pool, workers, progress)
        plan.choose()
        Results(checked.title, checked, plan.trials, folder).save_index()
        _play(plan, tried, pool, workers, progress)
        results = load_study(folder)
        results.save_tables()
    return results


def study_name(file: Path) -> str:
    return file.resolve().parent.name if file.stem == "study" else file.stem


def _gpus(names: set[str]) -> list[int]:
    """The numbers of the accelerators that runs on these devices use."""
    numbers = {device.index for device in map(find_device, names) if device.type != "cpu"}
    return [n for n in range(torch.accelerator.device_count()) if n in numbers or None in numbers]


def _play(plan: Plan, tried: set[Path], pool: Pool, workers: int | None, progress: bool) -> set[Path]:
    jobs = [job for job in plan.pending() if job.folder not in tried]
    if not jobs:
        return tried
    past, total = len(plan.jobs) - len(jobs), len(plan.jobs) + plan.still_to_choose
    executor = plan.configs[jobs[0].folder].executor
    elsewhere = isinstance(executor, PlaysRuns)
    if progress and not tried:
        place = executor.name if elsewhere else f"{pool.size} worker(s)"
        print(f"{total} runs on {place}" + (f"; {past} finished earlier" if past else ""), file=sys.stderr)
    trials = {trial.folder: trial for trial in plan.trials}
    outcomes = executor.play_runs(jobs, workers) if isinstance(executor, PlaysRuns) else pool.play_runs(jobs)
    for number, (job, outcome) in enumerate(outcomes, past + 1):
        if progress:
            trial, rows = trials[job.folder], read_history(job.folder)
            ending = headline(rows[-1]) if outcome.status == "done" else f"{outcome.status}: {outcome.reason}"
            print(f"{number}/{total}  {trial.describe()}:  {ending}", file=sys.stderr, flush=True)
    return tried | {job.folder for job in jobs}


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    if (folder / INDEX).exists():
        read_stored(folder / INDEX)
    elif clash := next(
        (name for name in ("run.json", "results.csv", "summary.csv") if (folder / name).exists()), None
    ):
        raise InputError(f"{folder} holds a {clash} that is not a study's; choose another --out.")
    lock = claim(folder, "a sweep", patience=2)  # a killed sweep's workers take a moment to go
    try:
        yield
    finally:
        lock.release()
