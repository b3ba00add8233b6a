"""Parts: the named, frozen pieces that a method is assembled from, and their registry."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import PurePath
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from fedopt.core.errors import suggest

KINDS: dict[str, type[Part]] = {}
_registry: dict[str, dict[str, type[Part]]] = {}
_reserved: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Formerly:
    """Marks a setting whose default changed, or that is new: `Annotated[bool, Formerly(False)] = True`.

    Unless it is given, a resumed run takes its folder's value, or this one if the folder has none.
    """

    value: Any


@dataclass(frozen=True)
class Incidental:
    """Marks a setting that says how long or where a run goes on, so that it may change on resume.

    Args:
        sent: whether a server sends it to its clients. Otherwise each machine has its own.
        in_sweep_key: whether a sweep keeps runs that differ in it in separate folders.
    """

    sent: bool = False
    in_sweep_key: bool = False


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> None:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    public = [name for name, field in cls.model_fields.items() if not field.exclude]
                    hint = suggest(key, public)
                    if issubclass(cls, Part) and hasattr(cls, "name"):
                        hint += f" The {cls.kind} here is {cls.name}."
                    raise PydanticCustomError(
                        "unknown_key", "unknown setting. {hint}", {"key": key, "hint": hint}
                    )

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        return cls._build(given, validate)

    @classmethod
    def _build(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        cls._refuse_unknown_keys(given)
        return validate(given)

    def check(self, config: Any) -> None:
        """Raise SettingsError if these settings make no sense beside the rest of `config`."""

    def walk(self) -> Iterator[Settings]:
        """These settings and every group or part inside them."""
        yield self
        for _, value in self:
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Settings):
                    yield from item.walk()

    @classmethod
    @functools.cache
    def incidental(cls) -> Mapping[str, Incidental]:
        """The marks of the incidental settings here and in the groups inside, by dotted path."""
        marks: dict[str, Incidental] = {}
        for key, field in cls.model_fields.items():
            marks.update((key, mark) for mark in field.metadata if isinstance(mark, Incidental))
            if isinstance(group := field.annotation, type) and issubclass(group, Settings):
                marks |= {f"{key}.{inner}": mark for inner, mark in group.incidental().items()}
        return marks

    def non_default_keys(self) -> set[str]:
        """The keys given a value other than their default, or than their former default if they have one."""
        fields = type(self).model_fields
        implied = {key: field.default for key, field in fields.items()} | self._former_defaults()
        given = self.model_fields_set
        return {key for key, value in self if key not in fields or (key in given and value != implied[key])}

    def resuming(self, stored: Any) -> Self:
        """These settings, with each default that has changed since taken from `stored`, a run's `dump`."""
        if not isinstance(stored, Mapping):
            return self
        given = {key: getattr(self, key) for key in self.model_fields_set}
        kept = {key: stored.get(key, old) for key, old in self._former_defaults().items() if key not in given}
        own = self.model_validate(given | kept) if kept else self
        inner = {key: value.resuming(stored.get(key)) for key, value in own if isinstance(value, Settings)}
        changed = {key: value for key, value in inner.items() if value is not getattr(own, key)}
        return own.model_copy(update=changed) if changed else own

    @classmethod
    def _former_defaults(cls) -> dict[str, Any]:
        marks = ((key, mark) for key, field in cls.model_fields.items() for mark in field.metadata)
        return {key: mark.value for key, mark in marks if isinstance(mark, Formerly)}

    def dump(self) -> dict[str, Any]:
        """Plain values that validate back to these settings."""
        hidden = {name for name, field in type(self).model_fields.items() if field.exclude}
        return {key: _plain(value) for key, value in self if key not in hidden}


class Part(Settings):
    """Settings with behaviour, chosen by name.

    `class Optimizer(Part, kind="optimizer", default="sgd")` opens a kind, whose built-in parts are the
    modules of the same package. `class Adam(Optimizer, name="adam")` registers a part, from anywhere.
    A built-in name is reserved, unless its class is declared `replaceable=True`, as one is that users may
    have taken before fedopt did.
    """

    kind: ClassVar[str]
    name: ClassVar[str]
    default_name: ClassVar[str | None] = None
    # For a method, the attributes that let the runtime use a faster equivalent in its place.
    # A user's subclass that overrides the method gets the kind's defaults for them.
    shortcuts: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init_subclass__(
        cls,
        kind: str | None = None,
        name: str | None = None,
        default: str | None = None,
        replaceable: bool = False,
        **rest: Any,
    ) -> None:
        super().__init_subclass__(**rest)
        if kind:
            cls.kind, cls.default_name = kind, default
            KINDS[kind], _registry[kind] = cls, {}
        if name:
            if not cls.is_built_in():
                cls.registered()  # the built-in parts come first, whatever has been imported so far
            if (cls.kind, name) in _reserved:
                raise TypeError(f"the {cls.kind} name '{name}' belongs to a built-in part")
            if cls.is_built_in() and not replaceable:
                _reserved.add((cls.kind, name))
            cls.name = name
            _registry[cls.kind][name] = cls
        if not cls.is_built_in():
            for method, attributes in cls.shortcuts.items():
                for attribute in attributes:
                    if _defined_at(cls, method) < _defined_at(cls, attribute):
                        setattr(cls, attribute, inspect.getattr_static(KINDS[cls.kind], attribute))

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("fedopt.")

    @classmethod
    def registered(cls) -> dict[str, type[Part]]:
        _import_modules_beside(KINDS[cls.kind].__module__)
        return _registry[cls.kind]

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Turn a kind's own shorthand, such as `net.py:build`, into a mapping with a registered name."""
        return given

    @classmethod
    def _build(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        if cls is not KINDS.get(getattr(cls, "kind", "")) or isinstance(given, cls):
            return super()._build(given, validate)
        if isinstance(given, Mapping) and not isinstance(name := given.get("name", ""), str):
            # After `model=obj` and `model.key=1`, the object is under `name`. Unpack its own settings.
            own = {"name": name.name, **dict(name)} if isinstance(name, cls) else cls.expand(name)
            given = (
                {**own, **given, "name": own["name"]} if isinstance(own, dict) and "name" in own else given
            )
        given = cls.expand({"name": given} if isinstance(given, str) else given)
        if not isinstance(given, Mapping):
            raise ValueError(f"expected a name or a mapping with `name`, not {given!r}")
        settings = dict(given)
        name = settings.pop("name", cls.default_name)
        parts = cls.registered()
        part = parts.get(str(name).strip().lower().replace("_", "-")) or parts.get(str(name))
        if part is None:
            problem = "`name` is missing" if name is None else f"unknown {cls.kind} '{name}'"
            raise ValueError(f"{problem}. {suggest(name, parts)}")
        return part.model_validate(settings)

    def dump(self) -> dict[str, Any]:
        return {"name": self.name, **super().dump()}


def _defined_at(cls: type, attribute: str) -> int:
    """How far up the method resolution order the attribute is defined."""
    return next(depth for depth, base in enumerate(cls.__mro__) if attribute in vars(base))


@functools.cache
def _import_modules_beside(module: str) -> None:
    package = import_module(module.rpartition(".")[0])
    for sibling in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(sibling.name)


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.dump()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value
