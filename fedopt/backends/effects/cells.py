"""One mutable object each: how it is compared with what it held, and written back."""

from __future__ import annotations

import pickle
import random
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.core.torch_internals import tensor_version

ABSENT = ...  # the value of a key that has been deleted
SCALARS = (type(None), bool, int, float, complex, str, bytes)
COMPARED_WHOLE, SAMPLED = 1 << 16, 1 << 10  # numbers of a tensor
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.RandomState: (lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: (lambda rng: rng.state, lambda rng, state: setattr(rng, "state", state)),
}


class Cell:
    """An object without parts of its own has one key, None. This one can be compared, and no more."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self._target = name, target
        self._mark = self._fingerprint()

    def changed_keys(self) -> Collection[Any]:
        return () if self._fingerprint() == self._mark else (None,)

    def get(self, key: Any) -> Any:
        raise self._cannot_keep()

    def set(self, key: Any, value: Any) -> None:
        raise self._cannot_keep()

    def restore(self, key: Any) -> None:
        raise self._cannot_keep()

    def title(self, key: Any) -> str:
        return self.name

    def _fingerprint(self) -> object:
        return pickle.dumps(self._target)

    def _cannot_keep(self) -> InputError:
        return InputError(
            f"training changes '{self.name}', a {type(self._target).__name__} whose state cannot be kept. "
            "Hold that state in numbers, lists, dicts, tensors or random generators of the module."
        )


class Entries(Cell):
    """A dict's items, or the attributes in `view`, which `assign` and `delete` change."""

    def __init__(
        self,
        name: str,
        view: Callable[[], Mapping[Any, Any]],
        assign: Callable[[Any, Any], object],
        delete: Callable[[Any], object],
        template: str = "{}.{}",
    ) -> None:
        self.name, self.saved = name, dict(view())
        self._view, self._assign, self._delete, self._template = view, assign, delete, template

    def changed_keys(self) -> Collection[Any]:
        now, saved = self._view(), self.saved
        if (
            len(now) == len(saved)
            and all(map(is_, now.values(), saved.values()))
            and list(now) == list(saved)
        ):
            return ()
        return [key for key in {**saved, **now} if not _same(saved.get(key, ABSENT), now.get(key, ABSENT))]

    def get(self, key: Any) -> Any:
        return self._view().get(key, ABSENT)

    def set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self._assign(key, value)
        elif key in self._view():
            self._delete(key)

    def restore(self, key: Any) -> None:
        self.set(key, self.saved.get(key, ABSENT))

    def title(self, key: Any) -> str:
        return self._template.format(self.name, key)


class Items(Cell):
    def __init__(self, name: str, target: list[Any] | deque[Any] | set[Any]) -> None:
        self.name, self._target, self.saved = name, target, list(target)

    def changed_keys(self) -> Collection[Any]:
        if isinstance(self._target, set):
            return () if self._target == set(self.saved) else (None,)
        now = list(self._target)
        return () if len(now) == len(self.saved) and all(map(_same, now, self.saved)) else (None,)

    def get(self, key: Any) -> Any:
        return list(self._target)

    def set(self, key: Any, value: Any) -> None:
        self._target.clear()
        (self._target.update if isinstance(self._target, set) else self._target.extend)(value)

    def restore(self, key: Any) -> None:
        self.set(key, self.saved)


class Generator(Cell):
    def __init__(self, name: str, target: Any) -> None:
        self._read, self._write = next(pair for kind, pair in GENERATORS.items() if isinstance(target, kind))
        super().__init__(name, target)
        self._saved = self.get(None)

    def get(self, key: Any) -> Any:
        return self._read(self._target)

    def set(self, key: Any, value: Any) -> None:
        self._write(self._target, value)

    def restore(self, key: Any) -> None:
        self.set(key, self._saved)

    def _fingerprint(self) -> object:
        state = self.get(None)
        return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state)


class Numbers(Cell):
    """A tensor or an array. It can be restored only if `keep` is set."""

    def __init__(self, name: str, target: Tensor | np.ndarray, keep: bool) -> None:
        super().__init__(name, target)
        self._saved = None
        if keep:
            self._saved = (
                target.detach().to("cpu", copy=True) if isinstance(target, Tensor) else target.copy()
            )

    def get(self, key: Any) -> Any:
        return self._target.detach().clone() if isinstance(self._target, Tensor) else self._target.copy()

    def set(self, key: Any, value: Any) -> None:
        if isinstance(self._target, Tensor):
            self._target.data = value.to(self._target.device, copy=True)
        else:
            self._target[...] = value

    def restore(self, key: Any) -> None:
        if self._saved is None:
            raise InputError(
                f"training has begun to change '{self.name}', which is too large to have been kept. "
                "Change it from the first step on, or make it a buffer of the module."
            )
        self.set(key, self._saved)
        self._mark = self._fingerprint()

    def _fingerprint(self) -> object:
        target = self._target
        if isinstance(target, np.ndarray):
            return target.shape, zlib.crc32(np.ascontiguousarray(target).reshape(-1).view(np.uint8).data)
        version = None if target.is_inference() else tensor_version(target)
        if target.layout != torch.strided or target.is_quantized or target.is_meta:
            return version
        large = target.numel() > COMPARED_WHOLE
        # A write through `.data` leaves the version as it is, so some of the numbers are compared too.
        numbers = target.detach().reshape(-1)[:: target.numel() // SAMPLED | 1 if large else 1]
        raw = numbers.resolve_conj().clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8)
        return target.shape, large and version, raw.numpy().tobytes()


def _same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if isinstance(now, tuple):
        return len(before) == len(now) and all(map(_same, before, now))
    return isinstance(now, SCALARS) and bool(before == now)
