"""What a process that dies while it writes leaves behind."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fedopt.core.files import read_tensors, write_tensors
from fedopt_client.state import StateFiles


def die_within(write):
    """As safetensors does, it first writes to a random name beside the file that it was given."""

    def save_file(_, path, *__):
        Path(path).with_name(".tmpX7q2aB").write_bytes(b"half")
        os._exit(0)

    if not (child := os.fork()):
        try:
            safetensors.torch.save_file = save_file
            write()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def names(folder):
    return sorted(path.name for path in folder.rglob("*"))


def test_the_next_write_clears_up_after_a_kill(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    write_tensors(path, {"x": torch.zeros(1)})
    die_within(lambda: write_tensors(path, {"x": torch.ones(1)}))
    assert read_tensors(path)[0]["x"] == 0
    write_tensors(path, {"x": torch.full((1,), 2)})
    assert names(tmp_path) == [path.name] and read_tensors(path)[0]["x"] == 2


def test_a_write_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(TypeError):
        write_tensors(tmp_path / "model.safetensors", {"x": torch.zeros(1)}, {"format": object()})
    assert not names(tmp_path)


def test_a_client_clears_up_after_a_round_that_it_never_writes_again(tmp_path):
    memory, control = StateFiles(tmp_path, "site", "run"), {"control": torch.ones(1, 3)}
    memory.write(1, control, [])
    die_within(lambda: memory.write(2, control, [1]))
    memory.write(3, control, [1])
    assert names(memory.folder) == ["round-1.safetensors", "round-3.safetensors"]
