from pathlib import Path

from torch import nn


def build(text_path):
    assert Path(text_path).exists()
    return nn.Linear(5, 3)
