"""Records a pass as a flat list of torch calls, and replays that in place of the Python code.

A sixth of a small step goes to Python that makes the same decisions and the same views every time.
A recording keeps only the calls that compute, with the same strides, so a replay gives the same bits.

Outside `as_one_call`, recorded code must follow three rules:
1. It reads no tensor's values in Python.
2. It passes on arguments that are not tensors unchanged, and computes nothing from them.
3. Each tensor is an argument, the result of a torch call, or outlives the recording, as a parameter does.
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

from fedopt.core.trees import leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

RECORD_AT_PASS = 8  # rarer kinds of pass would not repay their recording
_MAY_DO_NOTHING = {"contiguous", "to", "flatten", "reshape"}  # no-ops if they return their input


class _RecordingThread(threading.local):
    recorder: _CallRecorder | None = None


_thread = _RecordingThread()


def as_one_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Record `function` as a single call, so that every replay runs its Python code.

    The tensors that it returns must have the same strides each time.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (recorder := _thread.recorder) is None:
            return function(*args, **kwargs)
        _thread.recorder = None
        try:
            result = function(*args, **kwargs)
            recorder.record(function, args, kwargs, result)
            return result
        finally:
            _thread.recorder = recorder

    return call


class Replayed:
    """Runs one kind of pass, which makes the same calls each time on arguments of the same shapes."""

    def __init__(self) -> None:
        self._calls = 0
        self._replay: Callable[..., Any] | None = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, or its recording once there is one."""
        if self._replay is not None:
            return self._replay(*arguments)
        self._calls += 1
        if self._calls < RECORD_AT_PASS:
            return function(*arguments)
        recorder = _thread.recorder = _CallRecorder(arguments)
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
    geometry: tuple[Any, ...]  # shape, strides and storage offset


@dataclass
class _Line:
    text: str = ""
    names: set[str] = field(default_factory=set)  # the variables that it reads or sets


class _CallRecorder(TorchFunctionMode):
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
                self.record(func, args, kwargs or {}, None)
        elif tensors and all(_is_view(tensor, first) for tensor in tensors) and not _writes(kwargs or {}):
            self._variables.update(dict.fromkeys(map(id, tensors), self._variable(first)))
        elif tensors or result is None:  # other calls only query a tensor, as for its shape
            self.record(func, args, kwargs or {}, None if _writes(kwargs or {}) else result)
        return result

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        line = _Line()
        given = [self._expression(each, line) for each in args]
        given += [f"{key}={self._expression(each, line)}" for key, each in kwargs.items()]
        line.text = f"{self._constant(function)}({', '.join(given)})"
        if leaves(result, Tensor):
            line.text = f"{self._targets(result, line)} = {line.text}"
        self._lines.append(line)

    def compile(self, result: Any) -> Callable[..., Any]:
        last = _Line()
        body, later = [f"return {self._expression(result, last)}"], last.names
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

    def _expression(self, item: Any, line: _Line) -> str:
        """Python source for `item`: a constant, a variable, a view of one, or a container of those."""
        if (variable := self._variable(item)) is None:
            if type(item) not in (tuple, list) or not self._varies(item):
                return self._constant(item)
            items = "".join(f"{self._expression(each, line)}, " for each in item)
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
