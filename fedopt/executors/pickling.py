"""Packs Python objects for workers that start afresh, and the user's own modules that they refer to."""

from __future__ import annotations

import importlib.abc
import inspect
import io
import pickle
import sys
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from fedopt.core.errors import InputError, describe, is_users
from fedopt.core.usercode import PREFIX
from fedopt.models.copying import add_hooks, hooks_of


@dataclass(frozen=True)
class Packed:
    """A pickle with its arrays apart, which Ray keeps once on a node however many workers read them."""

    pickled: bytes
    buffers: list[np.ndarray]

    def open(self, shared: bool = False) -> Any:
        """The object. If `shared`, its CPU tensors are views of the buffers, and must not be written."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return pickle.loads(self.pickled, buffers=[b if shared else b.copy() for b in self.buffers])


def pack(value: Any, on_cpu: bool = True) -> Packed:
    """Pickle `value`. Its tensors arrive on the CPU, or unless `on_cpu` on the same kind of device."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.on_cpu = on_cpu
    pickler.dump(value)
    return Packed(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


def pack_input(value: Any, on_cpu: bool = True) -> Packed:
    """`pack` for what holds the user's objects, so that a failure is an InputError."""
    try:
        return pack(value, on_cpu)
    except Exception as error:
        raise InputError(f"the model, loss or data cannot be sent to workers: {describe(error)}") from error


class _Pickler(cloudpickle.CloudPickler):
    """cloudpickle, with its own rules for torch's objects.

    torch's pickling copies a tensor's whole storage twice, ties it to the sender's device, drops gradient
    hooks, and refuses parametrized and scripted modules.
    """

    on_cpu: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device, ("cpu" if self.on_cpu else value.type,)
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            dense = value.detach().cpu().resolve_conj().contiguous()
            raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            return _tensor, (raw, value.dtype, tuple(value.shape), value.device, value.requires_grad)
        if type(value) is nn.Parameter and any(hooks := hooks_of(value)):
            return _hooked, (value.data, hooks)
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, stream := io.BytesIO())
            return _scripted, (stream.getvalue(),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _hooked(data: torch.Tensor, hooks: list[Any]) -> nn.Parameter:
    parameter = nn.Parameter(data)
    add_hooks(parameter, hooks)
    return parameter


def _scripted(saved: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def _tensor(
    raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device, trains: bool
) -> torch.Tensor:
    tensor = torch.from_numpy(raw).view(dtype).view(shape) if raw.size else torch.empty(shape, dtype=dtype)
    return tensor.to(device).requires_grad_(trains)


class UserModules(importlib.abc.MetaPathFinder):
    """The source of every module that this process imported from outside its installed packages.

    That covers model files, plugins and whatever they import. A worker that calls `install` runs this same
    text, whether or not it can see the files. Ray's `runtime_env` cannot do that: it uploads local files
    only in `ray.init`, which the user may have called already.
    """

    def __init__(self) -> None:
        # An accelerator from outside torch exists only once its module is imported.
        backend = inspect.getmodule(torch.get_device_module(torch.accelerator.current_accelerator() or "cpu"))
        self._backend = (backend or torch).__name__
        self._specs: dict[str, ModuleSpec] = {}
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if isinstance(spec, ModuleSpec) and spec.name == name and (portable := _with_source(spec)):
                self._specs[name] = portable

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        importlib.import_module(self._backend)
        # Files named in settings run even if nothing refers to them: a plugin may only register things.
        for name, spec in self._specs.items():
            if name.startswith(PREFIX) and spec.origin:
                sys.path.append(str(Path(spec.origin).parent))
                importlib.import_module(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return self._specs.get(name)


def _with_source(spec: ModuleSpec) -> ModuleSpec | None:
    """A spec that imports the same module without its file. None if the module is not the user's."""
    name, file, locations = spec.name, spec.origin, spec.submodule_search_locations
    folders = None if locations is None else list(locations)
    if file is None and folders and all(_is_users(name, folder) for folder in folders):
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = folders
        return namespace
    if file and file.endswith(".py") and _is_users(name, file):
        return spec_from_file_location(
            name, file, loader=_TextLoader(name, file), submodule_search_locations=folders
        )
    return None


class _TextLoader(SourceFileLoader):
    def __init__(self, name: str, file: str) -> None:
        super().__init__(name, file)
        self._text = Path(file).read_bytes()

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Any:
        raise OSError  # so that no cached bytecode is read or written


def _is_users(module: str, location: str) -> bool:
    return is_users(module, location) and Path(location).exists()
