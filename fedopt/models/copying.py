"""Copies of a module that behave as it does, where `copy.deepcopy` alone would not."""

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fedopt.core.torch_internals import gradient_hooks

_originals: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
_changing_frozen: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def adopt(module: nn.Module, share_frozen: bool = False) -> nn.Module:
    """`clone` for a user's module, so that theirs stays unchanged. `original_of` leads back to it."""
    twin = clone(module, share_frozen)
    _originals[twin] = module
    return twin


def original_of(module: nn.Module) -> nn.Module:
    """What `adopt` made it from; otherwise itself."""
    return _originals.get(module, module)


def stop_sharing_frozen(model: nn.Module) -> None:
    """Have `clone` copy the frozen parameters of a `model` that changes them, such as an EMA teacher."""
    _changing_frozen.add(model)


def clone(model: nn.Module, share_frozen: bool = False) -> nn.Module:
    """A copy of `model` with its hooks. With `share_frozen`, frozen parameters are shared and not copied."""
    share_frozen = share_frozen and model not in _changing_frozen
    memo: dict[int, Any] = {id(p): p for p in model.parameters() if share_frozen and not p.requires_grad}
    members = list(_members(model))
    # Hooks such as weight_norm's leave computed tensors on a module, which deepcopy refuses.
    memo.update((id(t), t.detach().clone()) for t in members if isinstance(t, Tensor) and not t.is_leaf)
    variables = _copy_closures(members, memo)
    twin = copy.deepcopy(model, memo)
    for original, variable in variables:
        variable.cell_contents = memo.get(id(original), original)
    if isinstance(model, torch.jit.ScriptModule):  # whose deepcopy gives parameters that are no leaves
        for own, original in zip(twin.parameters(), model.parameters(), strict=True):
            own.detach_().requires_grad_(original.requires_grad)
    for own, copied in zip(model.parameters(), twin.parameters(), strict=True):
        if copied is not own:  # deepcopy drops gradient hooks, such as pruning masks
            hooks = [[_copy_hook(hook, memo) for hook in kind] for kind in hooks_of(own)]
            add_hooks(copied, hooks)
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # or cuDNN packs the weights anew at each call
    return twin


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)` that keeps tied weights and gradient hooks.

    For an accelerator from outside torch, `to` makes new parameters, which are untied and have no hooks.
    """
    before, moved = dict(model.named_parameters(remove_duplicate=False)), dict[int, nn.Parameter]()
    for name, new in dict(model.to(device).named_parameters(remove_duplicate=False)).items():
        if new is not (old := before[name]):
            add_hooks(new, hooks_of(old))
            holder, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(holder), attribute, moved.setdefault(id(old), new))
    return model


def hooks_of(parameter: Tensor) -> list[list[Any]]:
    """Its gradient hooks, in the form that `add_hooks` takes. Copying and pickling both drop them."""
    return [list(kind.values()) for kind in gradient_hooks(parameter)]


def add_hooks(parameter: Tensor, hooks: Sequence[Sequence[Any]]) -> None:
    """Register on `parameter` the `hooks` that `hooks_of` gave for another."""
    on_gradient, after_accumulation = hooks
    for hook in on_gradient:
        parameter.register_hook(hook)
    for hook in after_accumulation:
        parameter.register_post_accumulate_grad_hook(hook)


def _copy_hook(hook: Any, memo: dict[int, Any]) -> Any:
    """The hook for the copy: one that is a method of the model is bound to the copy instead."""
    return copy.deepcopy(hook, memo) if id(getattr(hook, "__self__", hook)) in memo else hook


def _members(model: nn.Module) -> Iterator[Any]:
    """The modules, their attributes, what those hold directly, and the parameters' hooks."""
    for module in model.modules():
        yield module
        for value in vars(module).values():
            yield value
            if isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value
    for parameter in model.parameters():
        yield from chain(*hooks_of(parameter))


def _copy_closures(members: list[Any], memo: dict[int, Any]) -> list[tuple[Any, CellType]]:
    """deepcopy shares functions, so a hook such as `lambda *_: self.f()` would act on the original module.

    Adds a copy of each such function to `memo`. Returns its variables, each with what it held.
    """
    owned = {id(member) for member in members if isinstance(member, nn.Module | Tensor | list | dict)}
    variables: list[tuple[Any, CellType]] = []
    for function in members:
        if isinstance(function, FunctionType) and id(function) not in memo:
            cells, before = list(function.__closure__ or ()), len(variables)
            for place, cell in enumerate(cells):
                with suppress(ValueError):  # it is empty
                    if id(cell.cell_contents) in owned:
                        cells[place] = CellType()
                        variables.append((cell.cell_contents, cells[place]))
            if len(variables) > before:
                code, defaults = function.__code__, function.__defaults__
                twin = memo[id(function)] = FunctionType(
                    code, function.__globals__, None, defaults, tuple(cells)
                )
                twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(function.__dict__)
    return variables
