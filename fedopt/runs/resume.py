"""Whether a run may carry on from a stored one."""

from __future__ import annotations

import json
import platform
from collections.abc import Collection, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedopt.config.files import names_a_file
from fedopt.core.errors import InputError, SettingsError

if TYPE_CHECKING:
    from fedopt.config.schema import Config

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


def check_same_run(
    folder: Path, settings: dict[str, Any], manifest: dict[str, Any], config: Config, identity: dict[str, Any]
) -> None:
    """Compares the stored `settings` with `config`, and the stored `manifest` with `identity`."""
    identity = json.loads(json.dumps(identity))
    digests, stored = identity.pop("digests"), manifest.get("digests", {})
    _check_settings(folder, settings, config, digests.keys() & stored.keys())

    encoding = manifest["description"].get("encoding", {})
    if encoding.get("label", {}).keys() == {"counts"}:  # where earlier releases kept `class_counts`
        del encoding["label"]
    # The checkpoint's vectors are flat, so the tensors must also come in the same order.
    names = zip_longest(manifest["tensors"], identity["tensors"])
    moved = ((f"tensor {place}", old, new) for place, (old, new) in enumerate(names, 1) if old != new)
    changed = _differences({key: value for key, value in manifest.items() if key in identity}, identity)
    for key, before, now in chain(moved, changed):
        # Counts of classes, and a table's means and spreads, follow from the values.
        # Under a split by position, other counts would also put rows that trained among the test rows.
        counts = key == "class_counts" and config.data.holdout != "by-position"
        follows = counts or type(before) is type(now) is float
        if not (follows and "data" in config.accept_changes):
            raise InputError(
                f"the run in {folder} had other data or another model: "
                f"{key} was {before!r:.80}, now {now!r:.80}.{_how_to_accept('data') if follows else ''}"
            )

    # Another Python compiles the same code to other instructions.
    same_python = str(manifest["versions"].get("python")).split(".")[:2] == [
        *platform.python_version_tuple()[:2]
    ]
    for key in (key for key in digests if stored.get(key, digests[key]) != digests[key]):
        kind, _, part = key.partition("/")
        if kind == "split":
            raise InputError(f"data: the run in {folder} had other data, and has trained on these test rows")
        if kind == "data" and "data" not in config.accept_changes:
            raise InputError(f"data: the run in {folder} had other data values.{_how_to_accept('data')}")
        if kind == "code" and same_python and "code" not in config.accept_changes:
            raise InputError(
                f"{part}: its code has changed since the run in {folder}.{_how_to_accept('code')}"
            )
        if kind == "frozen" and "code" not in config.accept_changes:
            raise InputError(f"model: the run in {folder} had other frozen weights.{_how_to_accept('code')}")


def _check_settings(
    folder: Path, settings: dict[str, Any], config: Config, digested: Collection[str]
) -> None:
    chosen = {key for group in config.walk() for key in group.departures()}
    # Files may move where a digest of their content is compared.
    movable = {key.removeprefix("code/") for key in digested if key.startswith("code/")} - {"data"}
    movable |= {"data"} if "data/shares" in digested else set()
    for key, before, now in _differences(settings, config.dump(), chosen):
        moved = key.partition(".")[0] in movable and names_a_file(key, before) and names_a_file(key, now)
        if not moved and not any(f"{key}.".startswith(f"{free}.") for free in FREE_ON_RESUME):
            raise SettingsError(
                f"{key}: the run in {folder} has {before!r}, not {now!r}. "
                f"Resume it with {folder / 'config.yaml'}, or choose another --out."
            )


def _how_to_accept(kind: str) -> str:
    return f" If that is meant, set accept_changes={kind}; otherwise choose another --out."


def _differences(
    before: Any, now: Any, chosen: Collection[str] = (), path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """A new key counts only if the user has `chosen` its value: a later release may add others."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in now | before:
            if key in before or key in chosen:
                inner = f"{path}.{key}" if path else str(key)
                yield from _differences(before.get(key), now.get(key), chosen, inner)
    elif before != now:
        yield path, before, now
