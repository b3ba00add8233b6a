"""Repeats a pass as a bare list of its torch calls.

A sixth of a small step is Python that decides the same things every time, and views that come out the same.
A recording keeps only the calls that compute, on the same strides, so it gives the same bits.

Recorded code must follow three rules, outside `as_one_call`. It reads no tensor's values. It hands on an
argument that is no tensor as it is, and derives nothing from it. And each tensor that it touches is an
argument, the result of a torch call, or there to stay, as a parameter is.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedopt.backends.stacked.graph import leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

WORTH_RECORDING = 8  # passes of one kind so far
_MAY_DO_NOTHING = {"contiguous", "to", "flatten", "reshape"}


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()


def as_one_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Every replay runs it in full. The tensors that it returns must have the same strides each time."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (recorder := _thread.recorder) is None:
            return function(*args, **kwargs)
        _thread.recorder = None
        try:
            result = function(*args, **kwargs)
            recorder.note(function, args, kwargs, result)
            return result
        finally:
            _thread.recorder = recorder

    return call


class Replayed:
    """For one kind of pass: the same calls each time, on arguments that differ only in their values."""

    def __init__(self) -> None:
        self._calls = 0
        self._replay: Callable[..., Any] | None = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._replay is not None:
            return self._replay(*arguments)
        self._calls += 1
        if self._calls < WORTH_RECORDING:
            return function(*arguments)
        recorder = _thread.recorder = _Recorder(arguments)
        try:
            with recorder:
                result = function(*arguments)
        finally:
            _thread.recorder = None
        self._replay = recorder.compile(result)
        return result


@dataclass(frozen=True)
class _Variable:
    """An argument or a call's result, which differs from one replay to the next."""

    name: str
    geometry: tuple[Any, ...]


@dataclass
class _Line:
    text: str = ""
    names: set[str] = field(default_factory=set)  # the variables that it reads or sets


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        # By the id of each variable, and of each view of one. A new tensor may take a freed one's id.
        self._variables: dict[int, _Variable | None] = {}
        self._arguments, self._numbers = set(map(id, arguments)), itertools.count()
        self._constants: dict[str, Any] = {}
        self._lines: list[_Line] = []
        self._signature = [self._define(argument, _Line()) for argument in arguments]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _thread.recorder is None:  # inside `as_one_call`
            return result
        tensors, first = leaves(result, Tensor), args[0] if args else None
        if result is first:
            if func.__name__ not in _MAY_DO_NOTHING:
                self.note(func, args, kwargs or {}, None)
        elif tensors and all(_is_view(tensor, first) for tensor in tensors) and not _writes(kwargs or {}):
            self._variables.update(dict.fromkeys(map(id, tensors), self._variable(first)))
        elif tensors or result is None:  # anything else is a question, such as for a shape
            self.note(func, args, kwargs or {}, None if _writes(kwargs or {}) else result)
        return result

    def note(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        line = _Line()
        given = [self._spell(each, line) for each in args]
        given += [f"{key}={self._spell(each, line)}" for key, each in kwargs.items()]
        line.text = f"{self._constant(function)}({', '.join(given)})"
        if leaves(result, Tensor):
            line.text = f"{self._targets(result, line)} = {line.text}"
        self._lines.append(line)

    def compile(self, result: Any) -> Callable[..., Any]:
        last = _Line()
        body, later = [f"return {self._spell(result, last)}"], last.names
        for line in reversed(self._lines):
            # Memory that is freed early is still in the cache when the next tensor takes it.
            body += [*(f"del {name}" for name in sorted(line.names - later)), line.text]
            later |= line.names
        source = "\n    ".join([f"def replay({', '.join(self._signature)}):", *reversed(body)])
        exec(source, self._constants)
        replay: Callable[..., Any] = self._constants.pop("replay")
        return replay

    def _define(self, item: object, line: _Line) -> str:
        name = f"v{next(self._numbers)}"
        line.names.add(name)
        if item is not None:
            self._variables[id(item)] = _Variable(name, _geometry(item))
        return name

    def _variable(self, item: object) -> _Variable | None:
        may_be_one = isinstance(item, Tensor) or id(item) in self._arguments
        return self._variables.get(id(item)) if may_be_one else None

    def _targets(self, result: Any, line: _Line) -> str:
        if isinstance(result, tuple | list):
            return f"[{', '.join(self._targets(each, line) for each in result)}]"
        return self._define(result, line)

    def _constant(self, item: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = item
        return name

    def _spell(self, item: Any, line: _Line) -> str:
        if (variable := self._variable(item)) is None:
            if type(item) not in (tuple, list) or not self._varies(item):
                return self._constant(item)
            items = "".join(f"{self._spell(each, line)}, " for each in item)
            return f"[{items}]" if type(item) is list else f"({items})"
        line.names.add(name := variable.name)
        if (geometry := _geometry(item)) == variable.geometry:
            return name
        shape, strides, offset = geometry
        shift = offset - variable.geometry[2]
        start = f", {name}.storage_offset() + {shift}" if shift else ""
        return f"{name}.as_strided({shape}, {strides}{start})"

    def _varies(self, item: Any) -> bool:
        return any(map(self._varies, item)) if type(item) in (tuple, list) else bool(self._variable(item))


def _geometry(item: object) -> tuple[Any, ...]:
    if not isinstance(item, Tensor) or item.layout != torch.strided:
        return ()
    return tuple(item.shape), item.stride(), item.storage_offset()


def _is_view(tensor: Tensor, of: object) -> bool:
    if not (isinstance(of, Tensor) and tensor.layout == of.layout == torch.strided):
        return False
    return tensor.dtype == of.dtype and tensor.untyped_storage() is of.untyped_storage()


def _writes(kwargs: dict[str, Any]) -> bool:
    return "out" in kwargs or "grad_input" in kwargs
