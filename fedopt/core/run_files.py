"""The files of a run folder, and the readers that need no torch."""

from __future__ import annotations

import itertools
import json
import time
from pathlib import Path
from typing import Any

from fedopt.core.errors import InputError

FORMAT = 1
CONFIG, MANIFEST = "config.yaml", "run.json"
MODEL, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
METRICS, CLIENTS, PARTITION = "metrics.jsonl", "clients.jsonl", "partition.json"


def new_run_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} was written by a later fedopt ({manifest['versions']['fedopt']}); upgrade"
            )
        for key in ("versions", "description", "tensors"):
            manifest[key] = dict(manifest[key])
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{folder} is not a run folder: cannot read its {MANIFEST} ({reason})") from None
    return manifest


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a .jsonl file, which may still be growing."""
    return parse_rows(path.read_bytes(), path)


def parse_rows(content: bytes, path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in content.split(b"\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
