"""Any class of torch.optim, by name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field, StrictBool, StrictInt, TypeAdapter
from torch import Tensor

from fedopt.core.errors import describe, suggest
from fedopt.core.layout import Layout
from fedopt.core.messages import Tensors
from fedopt.optim.base import Optimizer, Step

PREFIX = "torch.optim."
# Numbers come before text, because YAML reads 1e-3 as text.
Option = Annotated[
    StrictBool | StrictInt | float | list[float | None] | str | None, Field(union_mode="left_to_right")
]
NOT_OPTIONS = ("params", "capturable", "differentiable")


def _classes() -> dict[str, type[torch.optim.Optimizer]]:
    return {
        name.lower(): value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    }


def expand_torch_name(given: Any, registered: Collection[str]) -> Any:
    """`torch.optim.NAdam` names torch's class. So does `nadam`, as no optimizer of ours has that name."""
    name = str(given.get("name")).strip().lower() if isinstance(given, Mapping) else ""
    if name.startswith(PREFIX) or (name in _classes() and name not in registered):
        return {**given, "name": "torch", "type": name.removeprefix(PREFIX)}
    return given


class TorchOptimizer(Optimizer, name="torch"):
    """A class of torch.optim with its own keywords, such as {name: torch.optim.NAdam, lr: 0.002}.

    It is built anew for each step around the explicit state, so a checkpoint needs no pickle.
    """

    model_config = ConfigDict(extra="allow")

    type: str

    @classmethod
    def _build(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        options, classes = dict(given), _classes()
        name = options.pop("type", None)
        if (chosen := classes.get(str(name).lower())) is None:
            raise ValueError(f"torch.optim has no optimizer '{name}'. {suggest(name, classes)}")
        if chosen is torch.optim.LBFGS:
            raise ValueError("torch's LBFGS takes many gradients in one step. Use server.optimizer=lbfgs.")
        keywords = inspect.signature(chosen).parameters
        valid = [key for key in keywords if key not in NOT_OPTIONS]
        for key in options:
            if key not in valid:
                raise ValueError(f"{PREFIX}{chosen.__name__} has no setting '{key}'. {suggest(key, valid)}")
        options = TypeAdapter(dict[str, Option]).validate_python({"lr": keywords["lr"].default, **options})
        built = validate({"type": chosen.__name__, **options})
        built._try_on([(2, 2)])
        return built

    def check_model(self, layout: Layout) -> None:
        self._try_on([(2,) * axes for axes in {len(slot.shape) for slot in layout.parameters}])

    def step(self, x: Tensor, gradient: Tensor, state: Tensors, step: Step) -> None:
        for index, slot in enumerate(step.layout.parameters):
            if slot in step.unused:
                continue
            # Each row's tensor is a parameter of its own, so rules that take norms do not mix clients.
            rows, prefix = slot.view(x).unbind(), f"{index}/"
            optimizer = self._make(rows, step.lr)
            kept = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
            for row, (parameter, slope) in enumerate(zip(rows, slot.view(gradient), strict=True)):
                parameter.grad = slope
                if kept:
                    optimizer.state[parameter] = {name: tensor[row] for name, tensor in kept.items()}
            optimizer.step()
            for name in optimizer.state[rows[0]]:
                state[prefix + name] = torch.stack([optimizer.state[parameter][name] for parameter in rows])

    def _make(self, parameters: Collection[Tensor], lr: float) -> torch.optim.Optimizer:
        build: Callable[..., torch.optim.Optimizer] = getattr(torch.optim, self.type)
        return build(parameters, lr=lr, **(self.model_extra or {}))

    def _try_on(self, shapes: list[tuple[int, ...]]) -> None:
        parameters = [torch.ones(shape) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        try:
            self._make(parameters, self.lr).step()
        except Exception as error:
            raise ValueError(f"{PREFIX}{self.type} cannot take a step: {describe(error)}") from None
