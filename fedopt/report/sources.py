"""Reads folders of runs and studies into what a report shows."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fedopt.core.errors import InputError
from fedopt.core.run_files import CHECKPOINT, CLIENTS, MANIFEST, PARTITION, parse_rows, read_manifest
from fedopt.sweeps.records import INDEX, RunOutcome, Trial
from fedopt.sweeps.results import Results, load_study
from fedopt.sweeps.scores import check_target
from fedopt.sweeps.study import Scoring


def gather(folders: Sequence[Path], scoring: Mapping[str, Any], target: float | None) -> list[Results]:
    """Each study, and all single runs together as one more. `scoring` and `target` replace their own."""
    found = list(dict.fromkeys(own for folder in folders for own in _expand(folder)))
    sections = [load_study(folder) for folder in found if (folder / INDEX).exists()]
    if runs := [folder for folder in found if not (folder / INDEX).exists()]:
        sections.append(_compare(runs))
    for results in sections:
        results.scoring = results.scoring.model_copy(update=scoring)
        for trial in results.trials:
            trial.target = trial.target if target is None else target
        check_target(results.metric, target)
    return sections


def common_settings(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What all these settings agree on."""
    same: dict[str, Any] = {}
    for key, first in settings[0].items():
        values = [own.get(key) for own in settings]
        if all(isinstance(value, dict) for value in values):
            if inner := common_settings(values):  # type: ignore[arg-type]
                same[key] = inner
        elif first not in (None, []) and all(value == first for value in values):
            same[key] = first
    return same


def partition_of(trial: Trial) -> dict[str, Any] | None:
    path = trial.folder / PARTITION
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def client_rows(trial: Trial, having: str, last: bool = False) -> list[dict[str, Any]]:
    """The rows of clients.jsonl `having` a key, or the `last` one. It can be large: no others are parsed."""
    path, mark = trial.folder / CLIENTS, f'"{having}":'.encode()
    if not path.exists():
        return []
    with path.open("rb") as file:
        lines = (line for line in file if mark in line and line.endswith(b"\n"))
        rows = parse_rows(b"".join(deque(lines, 1) if last else lines), path)
    return [row for row in rows if having in row]


def column(trial: Trial, key: str) -> np.ndarray:
    """One figure of each round, or NaN where the run has not recorded it."""
    return np.array([row.get(key) for row in trial.history], float)


def traffic(trial: Trial) -> np.ndarray:
    """Bytes in both directions for each round: as the run measured them, else by the tensors' sizes."""
    payload = read_manifest(trial.folder).get("payload", {}) if trial.history else {}
    total = np.zeros(len(trial.history))
    for way in ("up", "down"):
        measured = column(trial, f"bytes_{way}")
        total += np.where(np.isnan(measured), column(trial, "clients") * payload.get(way, np.nan), measured)
    return total


def _expand(folder: Path) -> list[Path]:
    """The folder itself, or the runs and studies directly inside it."""

    def holds_results(path: Path) -> bool:
        return (path / INDEX).exists() or (path / MANIFEST).exists()

    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    inside = [folder] if holds_results(folder) else sorted(filter(holds_results, folder.iterdir()))
    if not inside:
        raise InputError(f"{folder} holds no run and no study: there is no {MANIFEST} or {INDEX}")
    return [path.resolve() for path in inside]


def _compare(folders: list[Path]) -> Results:
    """Runs that differ only in their seed are one variant, named after its first folder."""
    trials: list[Trial] = []
    variants: dict[str, list[Trial]] = {}
    repeats = Counter(folder.name for folder in folders)
    for folder in folders:
        name = folder.name if repeats[folder.name] == 1 else str(folder.relative_to(commonpath(folders)))
        trial = Trial(name, {}, {}, 0, None, folder)
        manifest, settings = read_manifest(folder), dict(trial.settings)
        trial.seed = seed = settings.pop("seed", 0)
        finished = len(trial.history) >= settings.get("rounds", 1) or _stopped_early(folder)
        if trial.outcome.status == "unfinished" and finished:
            trial.outcome = RunOutcome("done")
        # The settings do not tell apart two models or data sets that were passed in from Python.
        key = json.dumps([settings, manifest.get("tensors")], sort_keys=True, default=str)
        peers = variants.setdefault(str(folder) if '"name": "python"' in key else key, [])
        if all(peer.seed != seed for peer in peers):
            peers.append(trial)
            trial.variant = peers[0].variant
        trials.append(trial)
    title = trials[0].variant if len(trials) == 1 else f"{len(trials)} runs"
    return Results(title, Scoring(), trials, folders[0])


def _stopped_early(folder: Path) -> bool:
    try:
        with safe_open(folder / CHECKPOINT, "np") as checkpoint:
            return bool(checkpoint.get_tensor("progress")[1])
    except (OSError, SafetensorError):  # there is none yet, or the run is writing it
        return False
