"""Reads settings from a YAML file and KEY=VALUE words. It imports no part, so it is quick."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from fedopt.errors import SettingsError

_RIVALS = {"client.epochs": "steps", "client.steps": "epochs"}


def read_arguments(words: Sequence[str]) -> dict[str, Any]:
    """The raw settings of `[CONFIG] [KEY=VALUE ...]`."""
    files = [word for word in words if "=" not in word or Path(word).suffix in (".yaml", ".yml")]
    if len(files) > 1:
        raise SettingsError(f"expected one config file, then KEY=VALUE; got {' and '.join(files)}")
    pairs = [word.split("=", 1) for word in words if word not in files]
    overrides = {key: parse(text, key) for key, text in pairs}
    return override(read_file(Path(files[0])) if files else {}, overrides)


def read_file(path: Path) -> dict[str, Any]:
    try:
        settings = parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"cannot read the config file {path}: {error.strerror}") from None
    if not isinstance(settings, dict | None):
        raise SettingsError(f"{path}: expected lines of `key: value`")
    return settings or {}


def parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise SettingsError(f"{origin}: not valid YAML: {error}") from None


def override(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Set values by dotted path. Shorter paths go first, so `a.b=1 a=x` means the same as `a=x a.b=1`."""
    result = copy.deepcopy(dict(settings))
    for path in sorted(overrides, key=lambda path: path.count(".")):
        *parents, key = path.split(".")
        section = result
        for parent in parents:
            inner = section.get(parent)
            if not isinstance(inner, dict):
                section[parent] = {} if inner is None else {"name": inner}
            section = section[parent]
        section[key] = copy.deepcopy(overrides[path])
        if path in _RIVALS and f"client.{_RIVALS[path]}" not in overrides and overrides[path] is not None:
            section.pop(_RIVALS[path], None)
    return result
