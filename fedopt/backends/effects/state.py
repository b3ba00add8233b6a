"""Whose state is whose.

What a module holds outside its weights belongs to one client. What its code, the loss and users' parts reach
beyond that (globals, closures, class attributes) is shared, as it would be in a plain loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedopt.backends.effects import storage
from fedopt.backends.effects.calls import outside_calls
from fedopt.backends.effects.cells import SCALARS
from fedopt.backends.effects.snapshot import KEPT_BYTES, Place, Snapshot
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.errors import InputError
from fedopt.core.layout import named_tensors
from fedopt.core.messages import Tensors
from fedopt.core.torch_internals import NormBase
from fedopt.models.copying import clone, original_of, stop_sharing_frozen


class UnexpectedEffectError(Exception):
    """Users' code did something that its trial did not."""

    def __init__(self, reason: str, shared: str | None = None) -> None:
        super().__init__(reason, shared)
        self.reason, self.shared = shared or reason, shared


@dataclass(frozen=True)
class Effects:
    """What a trial showed. Each text ends the phrase "because ..."."""

    has_code: bool = False  # whether any code runs beside torch's and our own
    draws: bool = False  # from the global generators
    own: str | None = None  # the module changes its own state
    lasting: str | None = None  # and goes on doing so, unlike a cache
    shared: str | None = None
    doubt: str | None = None  # it may have effects that cannot be seen
    scratch: Collection[Place] = ()  # the module's own state that each pass sets before it reads it


class ModuleState:
    """What one copy of the model holds outside the weights, so that clients can take turns with it."""

    def __init__(self, model: nn.Module, problem: Problem, scratch: Collection[Place] = ()) -> None:
        frozen = set(map(id, problem.model.parameters()))
        skip = [*_weights(model, problem), *(p for p in model.parameters() if id(p) in frozen)]
        self.snapshot = Snapshot({"model": model}, code=False, skip=skip, keep=math.inf)
        self._device, self._scratch = problem.device, scratch
        self._loaded: list[Place] = []

    def places(self) -> list[Place]:
        return list(dict.fromkeys([*self._loaded, *self.snapshot.changed()]))

    def load(self, dumped: Tensor | None) -> None:
        """None gives the state that the model was built with."""
        for name, key in self.places():
            self.snapshot.cells[name].restore(key)
        self._loaded = [] if dumped is None else storage.load(self.snapshot, dumped, self._device)

    def dump(self) -> Tensor | None:
        return storage.dump(self.snapshot, places, self._scratch) if (places := self.places()) else None


class SharedState:
    """How the shared state has changed since the run began, for checkpoints."""

    def __init__(self, problem: Problem) -> None:
        self._initial, self._device = shared_state(problem, keep=0), problem.device
        self._places: dict[Place, None] = {}
        self._state: Tensors = {}

    def record(self) -> None:
        """Between rounds, since a checkpoint may be asked for in the middle of one."""
        self._places |= dict.fromkeys(self._initial.changed())
        if self._places:
            self._state = {"shared": storage.dump(self._initial, self._places)}

    def state(self) -> Tensors:
        return self._state

    def restore(self, state: Tensors) -> None:
        if "shared" in state:
            self._places = dict.fromkeys(storage.load(self._initial, state["shared"], self._device))
            self.record()


class Original:
    """Passes what a callback sets on a user's own module to the copy that is used in its place."""

    def __init__(self, name: str, copy: nn.Module, problem: Problem) -> None:
        self._name, self._copy, self._problem = name, copy, problem
        self._source = original_of(copy)
        self._trainable, self._before = self._flags(), self._snapshot(self._source)
        layout = problem.layout
        slots = (*layout.buffers, *layout.counters) if name == "model" and self._source is not copy else ()
        self._buffers = [slot.name for slot in slots if not issubclass(layout.layers[slot.name], NormBase)]
        self._remember_weights()

    @classmethod
    def all_in(cls, problem: Problem) -> list[Original]:
        copies = {"model": problem.model, "loss": problem.loss.user_code()}
        return [cls(name, each, problem) for name, each in copies.items() if isinstance(each, nn.Module)]

    def follow(self) -> None:
        if self._flags() != self._trainable:
            raise InputError(
                f"{self._name}: which parameters train (requires_grad) cannot change during a run"
            )
        if changed := self._before.changed():
            # Its owner may well switch it to evaluation for a look at the results.
            dumped = storage.dump(self._before, [place for place in changed if place[1] != "training"])
            storage.load(self._snapshot(self._copy), dumped, self._problem.device)
            self._before = self._snapshot(self._source)
        if self._buffers:
            self._refuse_changed_buffers()

    def _refuse_changed_buffers(self) -> None:
        tensors = named_tensors(self._source)
        for name, before in self._buffer_values.items():
            if not torch.equal(tensors[name].nan_to_num(), before):
                if self._parameters.changed():  # its owner has loaded a model into it, for a look
                    self._remember_weights()
                    return
                raise InputError(
                    f"model: the buffer '{name}' was changed between rounds, but saved buffers are trained "
                    "and averaged like weights. Register it with persistent=False to set it from a callback."
                )

    def _remember_weights(self) -> None:
        if self._buffers:
            tensors = named_tensors(self._source)
            self._buffer_values = {name: tensors[name].nan_to_num() for name in self._buffers}
            self._parameters = Snapshot(dict(self._source.named_parameters()), code=False, keep=0)

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._source.parameters()]

    def _snapshot(self, module: nn.Module) -> Snapshot:
        weights = _weights(module, self._problem) if self._name == "model" else ()
        return Snapshot({self._name: module}, code=False, skip=weights, keep=0)


def shared_state(problem: Problem, keep: float = KEPT_BYTES) -> Snapshot:
    """It covers the model that all copies are made from."""
    roots = {"model": problem.model, "loss": problem.loss.user_code(), **problem.plugins}
    return Snapshot(roots, skip=_weights(problem.model, problem), keep=keep)


def shared_changes(problem: Problem, shared: Snapshot) -> str | None:
    """Other than to frozen weights, which each client can have a copy of."""
    frozen = {shared.names.get(id(parameter)) for parameter in problem.model.parameters()}
    return _changes(shared, [place for place in shared.changed() if place[0] not in frozen])


@contextmanager
def trial(problem: Problem) -> Iterator[Snapshot]:
    """Users' code may run in here, and leaves no trace."""
    shared = shared_state(problem, keep=math.inf)
    try:
        yield shared
    finally:
        shared.restore()


def observe(problem: Problem, shared: Snapshot, step: Callable[[nn.Module], object]) -> Effects:
    """Within a `trial`, call `step` on copies of the model."""
    with seeds.seeded(0, problem.device):
        before = seeds.global_state(problem.device)
        step(_moved(problem.model))  # which also gets libraries' own set-up done
        draws = seeds.global_state(problem.device) != before
        if not shared.has_code:
            return Effects(draws=draws)
        if (changes := shared_changes(problem, shared)) or shared.changed():
            stop_sharing_frozen(problem.model)
        shared.restore()
        model = _moved(problem.model)
        state = ModuleState(model, problem)
        with outside_calls() as calls:
            step(model)
        doubt = (
            f"it calls {calls[0]}"
            if calls
            else shared.unseen and f"changes to '{shared.unseen}' cannot be seen"
        )
        if not (own := state.places()):
            return Effects(True, draws, shared=changes, doubt=doubt)
        stop_sharing_frozen(problem.model)  # a model with state may get round to changing them
        scratch = _scratch(state, own, lambda: step(model))
        # As in a client's next round. Whatever cannot be kept is refused here.
        model = _moved(problem.model)
        state = ModuleState(model, problem, scratch)
        step(model)
        state.load(state.dump())
        later = ModuleState(model, problem)
        step(model)
        lasting = _changes(later.snapshot, [place for place in later.places() if place not in scratch])
        return Effects(True, draws, _changes(state.snapshot, own), lasting, changes, doubt, scratch)


def _moved(model: nn.Module) -> nn.Module:
    """A copy with other weights, since a moving average of the initial ones would stand still."""
    moved = clone(model, share_frozen=True)
    for parameter in moved.parameters():
        if parameter.requires_grad:
            parameter.detach().mul_(0.9)
    return moved


def _scratch(state: ModuleState, changed: list[Place], step: Callable[[], object]) -> set[Place]:
    """Such as an activation that is kept for a look. Storing it for each client would only fill the disk."""
    cells = state.snapshot.cells
    rebound = [
        (n, key) for n, key in changed if key is not None and not isinstance(cells[n].get(key), SCALARS)
    ]
    for name, key in rebound:
        cells[name].set(key, storage.NotKept(name))
    try:
        step()
    except Exception:  # it reads one of them
        return set()
    return {(name, key) for name, key in rebound if not isinstance(cells[name].get(key), storage.NotKept)}


def _changes(snapshot: Snapshot, places: list[Place]) -> str | None:
    return f"it changes '{snapshot.title(places[0])}'" if places else None


def _weights(model: nn.Module, problem: Problem) -> list[torch.Tensor]:
    tensors = named_tensors(model)
    return [tensors[slot.name] for slots in problem.layout.groups for slot in slots if slot.name in tensors]
