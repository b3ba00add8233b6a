"""Files that are either whole or absent, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from fedopt.errors import InputError
from fedopt.messages import Tensors


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors ignores the umask
        safetensors.torch.save_file({k: v.cpu().contiguous() for k, v in tensors.items()}, partial, metadata)
        partial.chmod(mode)


def write_model(path: Path, model: nn.Module) -> None:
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
