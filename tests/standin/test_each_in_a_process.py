"""A backend stays registered, so each `on_*.py` is collected only by name, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("on_*.py")), ids=lambda file: file.stem)
def test_on_the_standin(file):
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
