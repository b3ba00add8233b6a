"""The audit log of a site or a server: one JSON object a line, only ever added to."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fedopt.core.files import writing
from fedopt.transport.logs import timestamp

SERVER_FILE = "audit.jsonl"
# What the reply to each kind of task, and the answer in each kind of study that does not train, is called.
REPLIES = {
    "train": "update",
    "evaluate": "test metrics",
    "validate": "validation metrics",
    "train-loss": "training loss",
    "count": "count",
    "noisy-count": "noisy count",
    "key-exchange": "key exchange",
}
ANSWERS = {"describe": "statistics", "evaluate": "evaluation"}


class AuditLog:
    """A line that cannot be written raises WriteError, so write it before doing what it tells of."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.timed = True  # False: lines carry the date alone
        self._study: dict[str, str] = {}

    def begin(self, study: str, kind: str, settings: str) -> None:
        """Later lines belong to this study. `settings` is the JSON that the server sends."""
        self._study = {"study": study, "kind": kind, "digest": digest(settings)}

    @property
    def study(self) -> str | None:
        return self._study.get("study")

    def end(self) -> None:
        self._study = {}

    def record(self, event: str, **details: Any) -> None:
        if self.path is None:
            return
        line = json.dumps({"time": timestamp(self.timed), **self._study, "event": event, **details})
        # Opened for each line, so that the file may be rotated.
        with writing(self.path), open(self.path, "ab", opener=_private) as file:
            file.write(line.encode() + b"\n")


def digest(settings: str) -> str:
    return hashlib.sha256(settings.encode()).hexdigest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
