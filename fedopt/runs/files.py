"""Files that are whole or absent whenever the process dies, in folders that one process writes at a time."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import safetensors

from fedopt.errors import InputError

if TYPE_CHECKING:  # reports read runs, and do not wait for torch
    from torch import nn

    from fedopt.messages import Tensors

SCRATCH = ".{}.writing"


def claim(folder: Path, user: str, patience: float = 0) -> filelock.BaseFileLock:
    """Make the folder, and hold it until the lock is released. `user` is what else may be holding it."""
    lock = filelock.FileLock(folder / ".lock", timeout=patience, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by {user} that is still going") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    return lock


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once it is safely on disk."""
    # In a folder of its own, because safetensors adds a file with a random name, which a kill would strand.
    scratch = path.with_name(SCRATCH.format(path.name))
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield (partial := scratch / ".partial")
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def discard_unfinished(folder: Path) -> None:
    """What killed writes have left. Writing the same file again also removes it."""
    for scratch in folder.glob(SCRATCH.format("*")):
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    from safetensors.torch import save_file

    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors ignores the umask
        save_file({k: v.cpu().contiguous() for k, v in tensors.items()}, partial, metadata)
        partial.chmod(mode)


def write_model(path: Path, model: nn.Module) -> None:
    from torch import Tensor

    state = model.state_dict().items()
    # Cloned, so that tied weights stand under each of their names.
    tensors = {name: value.to("cpu", copy=True) for name, value in state if isinstance(value, Tensor)}
    write_tensors(path, tensors, {"format": "pt"})


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Cloned, because the file is mapped and will be replaced.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
