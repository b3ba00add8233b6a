"""A sweep's runs on Ray workers. Data goes out from the driver and run folders come back to it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.files import replacing
from fedopt.core.run_files import CHECKPOINT, MANIFEST
from fedopt.core.usercode import load_file
from fedopt.data.federation import Federation
from fedopt.executors.job_queue import Lost
from fedopt.executors.ray import Ray
from fedopt.executors.ray.pool import Pool
from fedopt.sweeps.job import Outcomes, RunJob, data_cache, parts_of, record, register, run_job
from fedopt.sweeps.records import OUTCOME, RunOutcome

Files = dict[str, bytes]  # by path within a run folder


def run_jobs_on_ray(settings: Ray, jobs: Sequence[RunJob]) -> Outcomes:
    configs = [resolve(job.settings, job.folder) for job in jobs]
    for config in configs:
        _load_code(config)
    with closing(Pool(settings, configs[0].device, len(jobs))) as pool:

        def jobs_with_data() -> Iterator[tuple[tuple[RunJob, Files], Any]]:
            latest, shared = None, None
            for job, config in zip(jobs, configs, strict=True):
                if (federation := data_cache.federation(config)) is not latest:
                    latest, shared = federation, pool.share(federation)
                local = replace(job, settings={**job.settings, "executor": "local"})
                yield (local, _read(job.folder)), shared

        pool.start(partial(register, parts_of(jobs)))
        for index, result in pool.as_completed(_run_in_scratch_folder, jobs_with_data()):
            if not isinstance(result, Lost):
                outcome, files = result
                _write(jobs[index].folder, files)
                result = record(jobs[index], outcome)
            yield index, result


def _run_in_scratch_folder(
    _: None, job_and_files: tuple[RunJob, Files], federation: Federation
) -> tuple[RunOutcome, Files]:
    job, files = job_and_files
    with tempfile.TemporaryDirectory(prefix="fedopt-run-") as scratch:
        _write(Path(scratch), files)
        return run_job(replace(job, folder=Path(scratch)), federation), _read(Path(scratch))


def _load_code(config: Config) -> None:
    """Load the files that the settings name, because only loaded modules are sent to workers."""
    for group in config.walk():
        for _, value in group:
            if isinstance(value, str) and ".py:" in value:
                load_file(value.rpartition(":")[0])


def _read(folder: Path) -> Files:
    """Every file but the outcome, which marks a run as finished and so is written last."""
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name != OUTCOME)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _write(folder: Path, files: Files) -> None:
    # A folder cut short must still resume: it needs its manifest first, and its logs before the checkpoint.
    for name in sorted(files, key=lambda name: (name != MANIFEST, name == CHECKPOINT)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as unfinished:
            unfinished.write_bytes(files[name])
