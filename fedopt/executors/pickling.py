"""Packs Python objects for workers that start afresh, and the user's own modules that they refer to."""

from __future__ import annotations

import importlib.abc
import importlib.util
import inspect
import io
import pickle
import sys
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from fedopt.core.errors import is_users
from fedopt.core.usercode import PREFIX


@dataclass(frozen=True)
class Parcel:
    """Ray keeps `buffers` in shared memory, once on a node however many workers read them."""

    pickled: bytes
    buffers: list[np.ndarray]

    def open(self, shared: bool = False) -> Any:
        """The object. If `shared`, its tensors on the CPU are not copies, so never write."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return pickle.loads(self.pickled, buffers=[b if shared else b.copy() for b in self.buffers])


def pack(value: Any, on_cpu: bool = True) -> Parcel:
    """Unless `on_cpu`, what lies on an accelerator arrives on the reader's own of that kind."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.on_cpu = on_cpu
    pickler.dump(value)
    return Parcel(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


class _Pickler(cloudpickle.CloudPickler):
    """torch's own pickling copies a tensor's whole storage twice, and ties it to the sender's device.

    It also drops gradient hooks, and refuses parametrized and scripted modules.
    """

    on_cpu: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device, ("cpu" if self.on_cpu else value.type,)
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            dense = value.detach().cpu().resolve_conj().contiguous()
            raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            return _tensor, (raw, value.dtype, tuple(value.shape), value.device, value.requires_grad)
        if type(value) is nn.Parameter and value._backward_hooks:
            return _hooked, (value.data, list(value._backward_hooks.values()))
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, stream := io.BytesIO())
            return _scripted, (stream.getvalue(),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _hooked(data: torch.Tensor, hooks: list[Any]) -> nn.Parameter:
    parameter = nn.Parameter(data)
    for hook in hooks:
        parameter.register_hook(hook)
    return parameter


def _scripted(saved: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def _tensor(
    raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device, trains: bool
) -> torch.Tensor:
    tensor = torch.from_numpy(raw).view(dtype).view(shape) if raw.size else torch.empty(shape, dtype=dtype)
    return tensor.to(device).requires_grad_(trains)


class Source(NamedTuple):
    file: str | None  # None for a namespace package
    text: bytes
    folders: list[str] | None  # a package's


class UserModules(importlib.abc.MetaPathFinder):
    """The source of every module that this process imported from outside its installed packages.

    That covers model files, plugins and whatever they import. A worker that calls `install` runs this
    very text, whether or not it can see the files.
    """

    def __init__(self) -> None:
        # Importing its module is what makes an accelerator from outside torch known.
        backend = inspect.getmodule(torch.get_device_module(torch.accelerator.current_accelerator() or "cpu"))
        self._backend = (backend or torch).__name__
        self._sources: dict[str, Source] = {}
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if not isinstance(spec, ModuleSpec) or spec.name != name:
                continue
            locations = spec.submodule_search_locations
            folders = None if locations is None else list(locations)
            if spec.origin is None:
                if folders and all(_is_users(name, folder) for folder in folders):
                    self._sources[name] = Source(None, b"", folders)
            elif spec.origin.endswith(".py") and _is_users(name, spec.origin):
                self._sources[name] = Source(spec.origin, Path(spec.origin).read_bytes(), folders)

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        importlib.import_module(self._backend)
        # Files named in settings run even if nothing refers to them: a plugin may only register things.
        for name, source in self._sources.items():
            if name.startswith(PREFIX) and source.file:
                sys.path.append(str(Path(source.file).parent))
                importlib.import_module(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        if source.file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = source.folders
            return spec
        loader = _TextLoader(name, source.file, source.text)
        return importlib.util.spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=source.folders
        )


class _TextLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Any:
        raise OSError  # so that no cached bytecode is read or written


def _is_users(module: str, location: str) -> bool:
    return is_users(module, location) and Path(location).exists()
