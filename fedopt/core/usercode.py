"""Loads Python files that users name in their settings."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from fedopt.core.errors import OUR_PACKAGES, InputError, describe, suggest

PREFIX = "fedopt_user_"

_loaded: dict[Path, dict[Path, bytes]] = {}  # each file's `sources` as they were when it ran
_folders: list[str] = []  # those added to sys.path, the latest first


def load_file(path: str | Path) -> ModuleType:
    """Run a file once, with its own folder importable, as `python FILE` would. See `forget_edited`."""
    file = Path(path).expanduser().resolve()
    name = PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file (looked for {file})")
    _loaded[file] = _read_sources(file)
    _prepare_imports(file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, KeyboardInterrupt):
            raise
        raise InputError(f"{path} failed to load: {describe(error)}") from error
    return module


def load_function(reference: str) -> Any:
    """The callable that `FILE.py:NAME` names."""
    path, _, name = reference.rpartition(":")
    found = {key: value for key, value in vars(load_file(path)).items() if callable(value)}
    if name not in found:
        raise InputError(f"{path} has no function '{name}'. {suggest(name, found)}")
    return found[name]


def sources(path: str | Path) -> dict[Path, bytes]:
    """The text of a file, and of all that it imports from its own folder, as this process runs them."""
    file = Path(path).expanduser().resolve()
    return _loaded.get(file) or _read_sources(file)


def forget_edited() -> None:
    """Unload the files that were edited since they ran. Call it before a run, never during one."""
    for file, texts in list(_loaded.items()):
        edited = {path for path, text in texts.items() if not path.is_file() or path.read_bytes() != text}
        if edited:
            # Modules beside the file may share state with the caller, so they stay unless one is edited.
            _unload(edited if edited == {file} else texts)
            del _loaded[file]


def _prepare_imports(file: Path) -> None:
    """Make the file's imports find the current text of the modules in its own folder."""
    for path in _loaded[file]:
        with suppress(OSError):  # bytecode counts as current after an edit of equal size in the same second
            Path(importlib.util.cache_from_source(str(path))).unlink()
    own = {path.relative_to(file.parent) for path in _loaded[file] if path.is_relative_to(file.parent)}
    for other, texts in _loaded.items():  # another folder's modules of the same names
        if other.parent != file.parent and any(other.parent / name in texts.keys() - {other} for name in own):
            _unload(texts)
    folder = str(file.parent)
    if folder in _folders or folder not in sys.path:
        _folders[:] = dict.fromkeys([folder, *_folders])
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
    importlib.invalidate_caches()


def _unload(files: Collection[Path]) -> None:
    names = {file.name for file in files}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name != "__main__" and file.name in names and file.resolve() in files:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(attribute, None)


def _read_sources(file: Path) -> dict[Path, bytes]:
    found: dict[Path, bytes] = {}
    pending = [file]
    while pending:
        if (path := pending.pop()) not in found and path.is_file():
            found[path] = path.read_bytes()
            with suppress(SyntaxError, ValueError, IndexError):  # running it says what is wrong
                pending += _imports(ast.parse(found[path]), path, file.parent)
    return found


def _imports(tree: ast.AST, file: Path, folder: Path) -> Iterator[Path]:
    """Where the modules that a file imports would lie, if in `folder`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.parents[level - 1] if level else folder
                steps = f"{package}.{alias.name}".lstrip(".").split(".")
                for step in steps if steps[0] not in OUR_PACKAGES else ():
                    place /= step
                    yield from (place.with_suffix(".py"), place / "__init__.py")
