"""The digest that names a run's folder in a study. Runs with the same digest are trained once."""

from __future__ import annotations

import hashlib
import inspect
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from fedopt.config.schema import Config
from fedopt.core.errors import SettingsError, describe
from fedopt.core.parts import Settings
from fedopt.runs.digests import of_code

NOT_IN_KEY = {key for key, mark in Config.incidental().items() if not mark.in_sweep_key}
KNOWN_BY_NAME = ("builtins", "torch", "numpy")  # packages whose classes count without their code


class Identities:
    """Digests of settings and of the files and Python objects that they name, each read once."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self._objects: dict[int, tuple[object, str]] = {}  # held, so that no other takes the id

    def of_run(self, config: Config, extra: object, place: object) -> str:
        """The digest of a run.

        Args:
            config: its settings.
            extra: anything else that changes its result.
            place: its place in the study, used instead of the data's digest if that may not be stored.
        """
        settings = {key: value for key, value in config if key not in NOT_IN_KEY}
        code = of_code([*settings.values(), *(f"{file}:" for file in config.plugins)], variables=True)
        if config.hides_data:
            settings["data"] = json.dumps([config.data.dump(), place])
        return self.of(extra=extra, code=code, **settings)

    def of_stored_run(self, config: Config, extra: object, stored: Mapping[str, Any]) -> str:
        """The digest that named a run whose config.yaml is `stored`, if the index has no `identity`."""
        settings = _without_later_settings(stored, config)
        return self.of(extra=extra, **{key: settings[key] for key in settings.keys() - NOT_IN_KEY})

    def of(self, **settings: Any) -> str:
        """The digest of any settings."""
        return _sha(json.dumps(sorted(self._leaves(settings, ""))).encode())[:12]

    def _leaves(self, value: Any, key: str) -> Iterator[tuple[str, str]]:
        """Unset keys are left out, so that a release that adds an option does not repeat finished runs."""
        if isinstance(value, Settings):
            value = {"name": getattr(value, "name", None), **dict(value)}
        if isinstance(value, Mapping | list | tuple):
            for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(item, f"{key}.{inner}")
        elif isinstance(value, str | Path):
            file, _, function = str(value).partition(".py:")
            if function or isinstance(value, Path) or key.endswith("path") or file.endswith(".py"):
                value = function + self._file(f"{file}.py" if function else file)
            yield key, value
        elif isinstance(value, int | float):
            yield key, repr(value)
        elif value is not None:
            try:
                yield key, self._object(value)
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                raise SettingsError(
                    f"{key[1:]}: a sweep tells runs apart by their content, and cannot read this object "
                    f"({describe(error)}). Build it in a file instead, as in model=net.py:build."
                ) from error

    def _file(self, name: str) -> str:
        """A digest of a file or a folder. Files in subfolders, such as images, count by name and size."""
        if name not in self._files:
            path, self._files[name] = Path(name).expanduser(), name
            if path.is_file():
                with path.open("rb") as file:
                    self._files[name] = hashlib.file_digest(file, "sha256").hexdigest()
            elif path.is_dir():
                files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
                marks = [self._file(str(own)) if own.parent == path else own.stat().st_size for own in files]
                names = [own.relative_to(path).as_posix() for own in files]
                self._files[name] = _sha(json.dumps([names, marks]).encode())
        return self._files[name]

    def _object(self, value: object) -> str:
        """Pickle only walks the object here: its bytes are hashed, never stored or loaded."""
        if id(value) not in self._objects:
            self._objects[id(value)] = value, "itself"
            digest = hashlib.sha256()
            _ContentPickler(SimpleNamespace(write=digest.update), protocol=5).dump(value)
            self._objects[id(value)] = value, digest.hexdigest()
        return self._objects[id(value)][1]


def _without_later_settings(stored: Any, value: Any) -> Any:
    """`value` without the settings that `stored` lacks, unless they differ from their defaults."""
    if not (isinstance(value, Settings) and isinstance(stored, Mapping)):
        return value
    added = value.dump().keys() - stored.keys() - value.non_default_keys()
    known = {key: _without_later_settings(stored.get(key), item) for key, item in value if key not in added}
    return {"name": getattr(value, "name", None), **known}


class _ContentPickler(pickle.Pickler):
    """Pickle would write a tensor's address, and only the name of a function or class."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                return "lazy"
            flat = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
            return f"{value.dtype} {list(value.shape)} {value.requires_grad} {_sha(flat.data)}"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type) and value.__module__.partition(".")[0] not in KNOWN_BY_NAME:
            methods = [own for own in vars(value).values() if isinstance(own, FunctionType)]
            return repr([value.__qualname__, *(_code(method.__code__) for method in methods)])
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return list, (), None, iter([_code(value.__code__), value.__defaults__, *captured])
        return NotImplemented


def _code(code: Any) -> str:
    constants = [_code(own) if inspect.iscode(own) else own for own in code.co_consts]
    return repr([code.co_code, code.co_names, constants])


def _sha(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
