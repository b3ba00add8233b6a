"""Packs Python objects for Ray's object store, and the user's own modules that they refer to."""

from __future__ import annotations

import importlib.abc
import importlib.util
import io
import pickle
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ray import cloudpickle
from torch import nn
from torch.nn.utils import parametrize

OUR_PACKAGES = ("fedopt", "fedopt_server", "fedopt_client")


@dataclass(frozen=True)
class Parcel:
    """Ray keeps `buffers` in shared memory, once on a node however many workers read them."""

    pickled: bytes
    buffers: list[np.ndarray]

    def open(self, shared: bool = False) -> Any:
        """The object, with all its tensors on the CPU. If `shared` they are not copies, so never write."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return pickle.loads(self.pickled, buffers=[b if shared else b.copy() for b in self.buffers])


def pack(value: Any) -> Parcel:
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    return Parcel(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


class _Pickler(cloudpickle.CloudPickler):
    """torch's own pickling copies a tensor's whole storage twice, and ties it to the sender's device.

    It also drops gradient hooks, and refuses parametrized and scripted modules.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device, ("cpu",)
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            dense = value.detach().cpu().resolve_conj().contiguous()
            raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            return _tensor, (raw, value.dtype, tuple(value.shape), value.requires_grad)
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


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], trains: bool) -> torch.Tensor:
    tensor = torch.from_numpy(raw).view(dtype).view(shape) if raw.size else torch.empty(shape, dtype=dtype)
    return tensor.requires_grad_(trains)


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
        self._sources: dict[str, Source] = {}
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if not isinstance(spec, ModuleSpec) or spec.name != name or name.split(".")[0] in OUR_PACKAGES:
                continue
            locations = spec.submodule_search_locations
            folders = None if locations is None else list(locations)
            if spec.origin is None:
                if folders and all(map(_is_users, folders)):
                    self._sources[name] = Source(None, b"", folders)
            elif spec.origin.endswith(".py") and _is_users(spec.origin):
                self._sources[name] = Source(spec.origin, Path(spec.origin).read_bytes(), folders)

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        # Files named in settings run even if nothing refers to them: a plugin may only register things.
        for name, source in self._sources.items():
            if name.startswith("fedopt_user_") and source.file:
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


def _is_users(location: str) -> bool:
    installed = "site-packages" in location or "dist-packages" in location
    return not (installed or location.startswith(sysconfig.get_path("stdlib"))) and Path(location).exists()
