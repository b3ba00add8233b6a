"""Everything mutable that some objects and their code can reach, as it stands at one moment."""

from __future__ import annotations

import dis
import enum
import functools
import os
import random
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedopt.backends.effects.cells import GENERATORS, SCALARS, Cell, Entries, Generator, Items, Numbers
from fedopt.backends.effects.origin import origin
from fedopt.core.parts import Settings
from fedopt.core.torch_internals import MODULE_REGISTRIES, gradient_hooks

MOST_OBJECTS = 200_000
KEPT_BYTES = 1 << 20
SKIMMED_ITEMS = 256
CONSTANTS = (
    *SCALARS,
    range,
    slice,
    enum.Enum,
    PurePath,
    re.Pattern,
    weakref.ref,
    np.generic,
    np.dtype,
    np.ufunc,
)
# Their state bears on no result. Using one is a call that `calls` sees.
INERT = re.compile(r"(logging|_?thread(ing)?|typing|_?abc|torch\._(C|dynamo|ops)|torch\.jit)(\.|$)|torch$")
BY_TEXT = {"globals", "__globals__", "f_globals", "eval", "exec"}  # with which code can reach any global

Place = tuple[str, Any]  # a cell's name, and a key in it


class Snapshot:
    """Follows attributes and items and, with `code`, users' classes, closures and the globals that they name.

    Args:
        roots: where to start, by name. Equal structures get equal names, also in another process.
        skip: tensors that are looked after elsewhere.
        keep: tensors up to so many bytes are copied, so that `restore` can put them back.
        skim: leave out large collections, which hold a data set's examples.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        code: bool = True,
        skip: Iterable[Tensor] = (),
        keep: float = KEPT_BYTES,
        skim: bool = False,
    ) -> None:
        self.cells: dict[str, Cell] = {}
        self.objects: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # of `objects`, by id
        self.unseen: str | None = None  # an object that could change without a sign
        self.has_code = False  # whether any is reached other than torch's and our own
        self._code, self._keep, self._skim = code, keep, skim
        self._skipped = {id(tensor): tensor for tensor in skip}
        seeded = (torch.default_generator, random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
        self._seeded = set(map(id, seeded))
        self._words: set[str] = set()  # every name that the code reached so far mentions
        self._unmentioned: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._empty: dict[str, dict[Any, Any]] = {}  # the dicts that are, as most of a module's hooks
        self._pending = deque(roots.items())
        while self._pending and len(self.objects) < MOST_OBJECTS:
            self._visit(*self._pending.popleft())
        if self._pending:
            self.unseen = self._pending[0][0]
        self._filled = {name: cell for name, cell in self.cells.items() if name not in self._empty}

    def changed(self) -> list[Place]:
        return [
            (name, key)
            for name, cell in (self.cells if any(self._empty.values()) else self._filled).items()
            for key in cell.changed_keys()
            if not (isinstance(cell, Entries) and id(cell.saved.get(key)) in self._skipped)
        ]

    def restore(self) -> None:
        for name, key in self.changed():
            self.cells[name].restore(key)

    def title(self, place: Place) -> str:
        return self.cells[place[0]].title(place[1])

    def _visit(self, name: str, item: Any) -> None:
        if isinstance(item, CONSTANTS) or id(item) in self.names or id(item) in self._seeded:
            return
        if isinstance(item, tuple | frozenset):
            self._follow_items(name, item)
            return
        name = _unique(item.__qualname__ if isinstance(item, type | FunctionType) else name, self.objects)
        self.objects[name], self.names[id(item)] = item, name
        if isinstance(item, Tensor | np.ndarray):
            self._visit_numbers(name, item)
        elif isinstance(item, type | FunctionType | ModuleType):
            if self._code:
                self._visit_code(name, item)
        elif parts := _parts_of_callable(item):
            self._pending += ((name, part) for part in parts)
        elif not INERT.match(type(item).__module__) or isinstance(item, torch.Generator):
            self._visit_object(name, item)

    def _visit_numbers(self, name: str, item: Tensor | np.ndarray) -> None:
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            self.unseen = name
        elif isinstance(item, Tensor) and id(item) in self._skipped:
            self._pending += ((name, hook) for hooks in gradient_hooks(item) for hook in hooks.values())
        else:
            size = item.itemsize * (item.numel() if isinstance(item, Tensor) else item.size)
            if not (self._skim and size > KEPT_BYTES):
                self._add(Numbers(name, item, size <= self._keep))

    def _visit_object(self, name: str, item: Any) -> None:
        kind: type = type(item)
        if (
            kind.__module__.startswith("fedopt.")
            and not isinstance(item, Settings | nn.Module)
            and not self._skim
        ):
            self.unseen = name  # such as the simulation itself
            return
        self._pending.append((name, kind))
        if isinstance(item, dict | list | deque | set) and self._skim and len(item) > SKIMMED_ITEMS:
            return
        if isinstance(item, dict):
            owner, _, attribute = name.rpartition(".")
            template = (
                f"{owner.replace('{', '{{').replace('}', '}}')}.{{1}}"
                if attribute in MODULE_REGISTRIES
                else "{}[{!r}]"
            )
            self._follow(Entries(name, lambda: item, item.__setitem__, item.__delitem__, template))
            if not item:
                self._empty[next(reversed(self.cells))] = item
        elif isinstance(item, list | deque | set):
            self._add(Items(name, item))
            self._follow_items(name, item)
        elif isinstance(item, tuple(GENERATORS)):
            self._add(Generator(name, item))
        elif isinstance(item, np.random.Generator):
            self._pending.append((name, item.bit_generator))
        elif _has_hidden_fields(kind):
            try:
                self._add(Cell(name, item))
            except Exception:  # whatever cannot be pickled
                self.unseen = name
        if kind is not OrderedDict and isinstance(own := getattr(item, "__dict__", None), dict):
            self._follow(Entries(name, lambda: own, own.__setitem__, own.__delitem__))
        if slots := _slots(kind):
            view = partial(_attributes, item, slots)
            self._follow(
                Entries(name, view, partial(object.__setattr__, item), partial(object.__delattr__, item))
            )

    def _visit_code(self, name: str, item: type | FunctionType | ModuleType) -> None:
        if isinstance(item, FunctionType):
            self._visit_function(name, item)
            return
        source = origin(item.__module__ if isinstance(item, type) else item.__name__)
        if source == "standard":
            return
        self.has_code = True
        view = partial(_settings if source == "package" else _members, item)
        cell = Entries(name, view, partial(setattr, item), partial(delattr, item))
        self._add(cell)
        bases = item.__mro__[1:] if isinstance(item, type) else ()
        self._pending += ((name, base) for base in bases)
        if source == "package" and isinstance(item, type) and (module := sys.modules.get(item.__module__)):
            self._pending.append((item.__module__, module))
        for key, member in cell.saved.items():
            # Python calls the special methods, and a library those that it declares.
            called = key.startswith("__") or any(hasattr(base, key) for base in bases)
            if called or key in self._words or "getattr" in self._words:
                self._pending.append((cell.title(key), member))
            else:
                self._unmentioned[key].append((cell.title(key), member))

    def _visit_function(self, name: str, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def closure() -> dict[str, Any]:
            return {
                key: value
                for key, cell in cells.items()
                for value in _attributes(cell, ["cell_contents"]).values()
            }

        space = function.__globals__
        if (source := origin(space.get("__name__"))) != "user":  # it may be a decorator's, around a user's
            self.has_code |= source == "package"
            self._pending += ((key, value) for key, value in closure().items() if callable(value))
            return
        self.has_code = True
        words = sorted(set(_words(function.__code__)))
        named = words if BY_TEXT.intersection(words) else sorted(_global_names(function.__code__))
        self._follow(
            Entries(
                name,
                lambda: {w: space[w] for w in named if w in space},
                space.__setitem__,
                space.__delitem__,
                "{1}",
            )
        )
        self._follow(
            Entries(
                name,
                closure,
                lambda key, value: setattr(cells[key], "cell_contents", value),
                lambda key: delattr(cells[key], "cell_contents"),
                "{1}",
            )
        )
        self._follow(
            Entries(name, lambda: vars(function), partial(setattr, function), partial(delattr, function))
        )
        self._follow_items(name, [function.__defaults__, function.__kwdefaults__])
        if "environ" in words or "getenv" in words:
            self._add(
                Entries("os.environ", lambda: os.environ, os.environ.__setitem__, os.environ.__delitem__)
            )
        self._pending += (
            (word, sys.modules[word]) for word in words if word in sys.modules
        )  # imported inside
        self._words.update(words)
        for word in list(self._unmentioned) if "getattr" in words else words:
            self._pending += self._unmentioned.pop(word, ())

    def _add(self, cell: Cell) -> None:
        self.cells[_unique(cell.name, self.cells)] = cell

    def _follow(self, cell: Entries) -> None:
        self._add(cell)
        self._pending += ((cell.title(k), v) for k, v in cell.saved.items() if not isinstance(v, SCALARS))

    def _follow_items(self, name: str, items: Collection[Any]) -> None:
        if not (self._skim and len(items) > SKIMMED_ITEMS):
            self._pending += ((f"{name}[{i}]", v) for i, v in enumerate(items) if not isinstance(v, SCALARS))


def _unique(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += " "
    return name


def _parts_of_callable(item: Any) -> list[Any]:
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, BuiltinFunctionType | MethodWrapperType):
        return [item.__self__]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, functools.cached_property):
        return [item.func]
    if isinstance(item, MappingProxyType):
        return list(item.values())
    wrapped = isinstance(item, staticmethod | classmethod) or hasattr(type(item), "cache_info")
    return [item.__wrapped__] if wrapped else []


def _members(owner: type | ModuleType) -> dict[str, Any]:
    """Less what Python and pydantic keep there, and the constructor, which has already run."""
    return {
        key: value
        for key, value in vars(owner).items()
        if (isinstance(value, FunctionType) and key != "__init__")
        or not (
            key.startswith(("__", "_abc_"))
            or key == "model_config"
            or isinstance(value, MemberDescriptorType)
        )
    }


def _settings(owner: type | ModuleType) -> dict[str, Any]:
    """An installed package's code is not followed, but its plain values are watched."""
    return {key: value for key, value in vars(owner).items() if type(value) in (bool, int, float, str)}


def _attributes(item: object, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # a slot or a closure's variable that is not set
            found[name] = object.__getattribute__(item, name)
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [key for own in declared for key, value in own.items() if isinstance(value, MemberDescriptorType)]


def _has_hidden_fields(kind: type) -> bool:
    """Whether it is written in C, with state that no attribute shows."""
    makers = (base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
    return next(makers) not in (object, SimpleNamespace) or (
        kind.__module__ == "builtins" and kind is not object
    )


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    """Without the names of attributes, which unrelated globals may share."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME")))
    return frozenset(own).union(
        *(_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    )
