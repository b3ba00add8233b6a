"""The run folder."""

from __future__ import annotations

import functools
import json
import os
import platform
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from fedopt.config.files import dump, read_file
from fedopt.errors import InputError, SettingsError
from fedopt.runs.files import claim, read_tensors, write_model, write_tensors, write_text

if TYPE_CHECKING:  # reports read runs, and do not wait for torch
    from torch import nn

    from fedopt.config.schema import Config
    from fedopt.messages import Tensors
    from fedopt.problem import Problem

FORMAT = 1
CONFIG, MANIFEST = "config.yaml", "run.json"
MODEL, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
METRICS, CLIENTS, PARTITION = "metrics.jsonl", "clients.jsonl", "partition.json"
# These say how long and where a run goes on, so they may change when it resumes.
FREE_ON_RESUME = (
    "rounds",
    "device",
    "stack",
    "executor",
    "evaluate_every",
    "checkpoint_seconds",
    "gather_mib",
    "trackers",
    "plugins",
    "deployment",
    "server.deadline",
    "server.quorum",
)


class RunFolder:
    """Claimed when it is made, which is before any data loads; written to from `begin` on."""

    def __init__(self, path: str | Path, resume: bool) -> None:
        self.path = Path(path).expanduser()
        self._lock = claim(self.path, "a run")
        self._logs: dict[str, BinaryIO] = {}
        self._writer = ThreadPoolExecutor(1, "fedopt-checkpoint")
        self._writing: Future[None] | None = None
        ours = (self.path / MANIFEST).exists()
        clashes = [
            name for name in (CONFIG, MODEL, CHECKPOINT, METRICS, CLIENTS) if (self.path / name).exists()
        ]
        if (ours and not resume) or (clashes and not ours):
            self.close()
            held = "a run. Continue it with --resume, or" if ours else f"a {clashes[0]} that is not a run's;"
            raise InputError(f"{self.path} already holds {held} choose another --out.")

    def begin(
        self, problem: Problem, facts: Mapping[str, Any]
    ) -> tuple[Tensors | None, list[dict[str, Any]]]:
        """Start or resume. Returns the checkpoint, if there is one, and the history up to it.

        `facts` go into run.json. Like the model's tensors and the data's description, they must not change.
        """
        layout = problem.layout
        identity = {
            "description": problem.description.dump(),
            "tensors": {slot.name: [list(slot.shape), str(slot.dtype)] for g in layout.groups for slot in g},
            **facts,
        }
        state, lengths = None, {}
        if (self.path / MANIFEST).exists():
            self._check_same_run(problem.config, identity)
        if (self.path / CHECKPOINT).exists():
            state, metadata = read_tensors(self.path / CHECKPOINT)
            lengths = json.loads(metadata["logs"])
            if (done := int(state["progress"][0])) > problem.config.rounds:
                raise SettingsError(f"rounds: the run in {self.path} has already done {done}")
        manifest = {"format": FORMAT, "versions": _versions(), "payload": problem.payload(), **identity}
        write_text(self.path / MANIFEST, json.dumps(manifest))
        write_text(self.path / CONFIG, dump(problem.config.dump()))
        for name in (METRICS, CLIENTS):
            log = self._logs[name] = (self.path / name).open("ab")
            if log.tell() < lengths.get(name, 0):
                raise InputError(f"{self.path / name} is shorter than when the checkpoint was written")
            # Rounds after the checkpoint are played again.
            log.truncate(lengths.get(name, 0))
            log.seek(0, os.SEEK_END)
        return state, read_rows(self.path / METRICS)

    def append(self, row: Mapping[str, Any], clients: Mapping[str, Any]) -> None:
        for name, line in ((METRICS, row), (CLIENTS, clients)):
            self._logs[name].write(_to_json(line).encode() + b"\n")
            self._logs[name].flush()

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def checkpoint(self, state: Tensors) -> None:
        """Write in the background, after the checkpoint before it."""
        self.wait()
        lengths = {name: log.tell() for name, log in self._logs.items()}
        self._writing = self._writer.submit(self._write_checkpoint, state, lengths)

    def wait(self) -> None:
        """Until the last checkpoint is on disk."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def save_model(self, model: nn.Module) -> None:
        write_model(self.path / MODEL, model)

    def close(self) -> None:
        self._writer.shutdown()
        for log in self._logs.values():
            log.close()
        self._lock.release()

    def _write_checkpoint(self, state: Tensors, lengths: dict[str, int]) -> None:
        from fedopt.local import memory

        memory.sync(self.path)
        for log in self._logs.values():
            os.fsync(log.fileno())
        write_tensors(self.path / CHECKPOINT, state, {"format": str(FORMAT), "logs": json.dumps(lengths)})

    def _check_same_run(self, config: Config, identity: dict[str, Any]) -> None:
        manifest = {key: value for key, value in read_manifest(self.path).items() if key in identity}
        encoding = manifest["description"]["encoding"]
        if encoding.get("label", {}).keys() == {"counts"}:  # where earlier releases kept `class_counts`
            del encoding["label"]
        if (self.path / CONFIG).exists():
            arguments = {key for group in config.walk() for key in group.model_extra or ()}
            for key, before, now in _differences(read_file(self.path / CONFIG), config.dump(), arguments):
                if not any(f"{key}.".startswith(f"{free}.") for free in FREE_ON_RESUME):
                    raise SettingsError(
                        f"{key}: the run in {self.path} has {before!r}, not {now!r}. "
                        f"Resume it with {self.path / CONFIG}, or choose another --out."
                    )
        # The checkpoint's vectors are flat, so the tensors must also come in the same order.
        names = zip_longest(manifest["tensors"], identity["tensors"])
        moved = ((f"tensor {place}", old, new) for place, (old, new) in enumerate(names, 1) if old != new)
        for key, before, now in chain(moved, _differences(manifest, json.loads(json.dumps(identity)))):
            raise InputError(
                f"the run in {self.path} had other data or another model: "
                f"{key} was {before!r:.80}, now {now!r:.80}"
            )


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not a run folder: cannot read its {MANIFEST} ({error})") from None
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{folder} was written by a later fedopt ({manifest['versions']['fedopt']}); upgrade"
        )
    return manifest


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a .jsonl file, which may still be growing."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


@functools.cache
def _versions() -> dict[str, str]:
    return {"fedopt": version("fedopt"), "torch": version("torch"), "python": platform.python_version()}


def _to_json(line: Mapping[str, Any]) -> str:
    try:
        return json.dumps(line, allow_nan=False)
    except ValueError:  # JSON has no NaN
        return json.dumps(json.loads(json.dumps(line), parse_constant=lambda _: None))


def _differences(
    before: Any, now: Any, arguments: Collection[str] = (), path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """A new key counts only if it is one of the user's own `arguments`: a later release may add others."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in now | before:
            if key in before or key in arguments:
                inner = f"{path}.{key}" if path else str(key)
                yield from _differences(before.get(key), now.get(key), arguments, inner)
    elif before != now:
        yield path, before, now
