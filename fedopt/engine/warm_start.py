"""Starting from a saved model."""

from pathlib import Path

import torch

from fedopt.errors import InputError, SettingsError
from fedopt.layout import Weights, named_tensors
from fedopt.messages import Tensors, is_finite
from fedopt.problem import Problem
from fedopt.runs.files import read_tensors
from fedopt.runs.folder import MODEL, read_manifest


def read_weights(path: Path, problem: Problem) -> Weights:
    """From a .safetensors file of the model's `state_dict`, or a run folder."""
    try:
        path = path.expanduser()
        if path.is_dir():
            _check_classes(path, problem)
            path /= MODEL
        saved, _ = read_tensors(path)
        _check_tensors(saved, path, problem)
        weights = problem.layout.flatten(saved, problem.device)
        if not is_finite(weights.parameters):
            raise InputError(f"{path} holds infinite or NaN weights")
    except InputError as error:
        raise SettingsError(f"server.warm_start: {error}") from None
    return weights


def _check_classes(folder: Path, problem: Problem) -> None:
    before, now = read_manifest(folder)["description"]["classes"], list(problem.description.classes)
    if before != now:
        raise InputError(f"the run in {folder} has the classes {before!r:.80}, and this one {now!r:.80}")


def _check_tensors(saved: Tensors, path: Path, problem: Problem) -> None:
    own, stored = named_tensors(problem.model), problem.model.state_dict().keys()
    trained = {slot.name for group in problem.layout.groups for slot in group}
    if extra := sorted(saved.keys() - stored):
        raise InputError(f"{path} has a tensor {extra[0]!r:.80}, and the model has none")
    for name in (name for name in own if name in stored):
        if name not in saved:
            if name in trained:
                raise InputError(f"{path} lacks the model's tensor '{name}'")
        elif saved[name].shape != own[name].shape:
            raise InputError(
                f"'{name}' is {list(saved[name].shape)} in {path}, and {list(own[name].shape)} in the model"
            )
        elif name not in trained and not torch.equal(saved[name].to(own[name]), own[name]):
            raise InputError(
                f"the frozen tensor '{name}' differs in {path}. Frozen tensors are never sent to clients, "
                "so load them in the function that builds the model."
            )
