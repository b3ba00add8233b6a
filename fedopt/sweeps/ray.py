"""A sweep's runs on Ray workers. Data goes out from the driver and run folders come back to it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.files import replacing
from fedopt.core.usercode import load_file
from fedopt.data.federation import Federation
from fedopt.executors.ray import Ray
from fedopt.executors.ray.pool import Lost, Pool, Sharing
from fedopt.runs.folder import CHECKPOINT, MANIFEST
from fedopt.sweeps.job import Job, play, record, shelf
from fedopt.sweeps.pool import parts_of, register
from fedopt.sweeps.records import OUTCOME, Outcome

Files = dict[str, bytes]  # by path within a run folder


def play_runs(settings: Ray, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
    if not jobs:
        return
    configs = [resolve(job.settings, job.folder) for job in jobs]
    for config in configs:
        _load_code(config)
    with closing(Pool(settings, configs[0].device, len(jobs))) as pool:

        def errands() -> Iterator[Sharing]:
            latest, stored = None, None
            for job, config in zip(jobs, configs, strict=True):
                if (federation := shelf.federation(config)) is not latest:
                    latest, stored = federation, pool.share(federation)
                local = replace(job, settings={**job.settings, "executor": "local"})
                yield Sharing((local, _read(job.folder)), stored)

        pool.start(partial(register, parts_of(jobs)))
        for place, result in pool.results(_play, errands(), ordered=False):
            job = jobs[place]
            if isinstance(result, Lost):
                outcome = Outcome("failed", result.reason)
            else:
                outcome, files = result
                _write(job.folder, files)
            yield job, record(job, outcome)


def _play(_: None, errand: tuple[Job, Files], federation: Federation) -> tuple[Outcome, Files]:
    job, files = errand
    with tempfile.TemporaryDirectory(prefix="fedopt-run-") as scratch:
        _write(Path(scratch), files)
        return play(replace(job, folder=Path(scratch)), federation), _read(Path(scratch))


def _load_code(config: Config) -> None:
    """Workers get the modules that the driver has loaded."""
    for group in config.walk():
        for _, value in group:
            if isinstance(value, str) and ".py:" in value:
                load_file(value.rpartition(":")[0])


def _read(folder: Path) -> Files:
    """Less the outcome, which marks a run as finished and so is written last."""
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name != OUTCOME)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _write(folder: Path, files: Files) -> None:
    # A folder cut short must still resume: it needs its manifest first, and its logs before the checkpoint.
    for name in sorted(files, key=lambda name: (name != MANIFEST, name == CHECKPOINT)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as unfinished:
            unfinished.write_bytes(files[name])
