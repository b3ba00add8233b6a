"""Loads Python files that users name in their settings."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fedopt.errors import InputError, describe, suggest


def load_file(path: str | Path) -> ModuleType:
    """Run a file once, with its own folder importable, as `python FILE` would."""
    file = Path(path).expanduser().resolve()
    name = f"fedopt_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file (looked for {file})")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {describe(error)}") from error
    return module


def load_function(reference: str) -> Any:
    """The callable that `FILE.py:NAME` names."""
    path, _, name = reference.rpartition(":")
    found = {key: value for key, value in vars(load_file(path)).items() if callable(value)}
    if name not in found:
        raise InputError(f"{path} has no function '{name}'. {suggest(name, found)}")
    return found[name]
