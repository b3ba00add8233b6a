"""Starting from a saved model."""

from pathlib import Path
from typing import Any

import torch

from fedopt.backends.problem import Problem
from fedopt.config.files import read_file
from fedopt.config.schema import Config
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.files import read_tensors
from fedopt.core.layout import Weights, named_tensors
from fedopt.core.messages import Tensors, is_finite
from fedopt.core.run_files import CONFIG, MANIFEST, MODEL, read_manifest
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.data.holdout import MOVED_ROWS
from fedopt.data.sites import SiteSource
from fedopt.data.source import Source

# Settings of the data that shape its encoding. Unless they are given, they stay as they were.
ENCODING = ("features", "categorical", "missing", "group", "white", "length")


def continued(config: Config) -> Config:
    """`config` with the earlier run's encoding and split, so that it tests on nothing that trained there."""
    if (folder := _run_folder(config)) is None or (path := config.server.warm_start) is None:
        return config
    try:
        description = validate(Description, read_manifest(folder).get("description"), "description")
        stored, source = read_file(folder / CONFIG), config.data
        data = {"holdout": "by-position", **stored.get("data", {})}
        if data.get("name") != source.name:
            return config
        earlier = validate(Source, data, "data")
        unset = type(source).model_fields.keys() - source.model_fields_set
        kept = {key: data[key] for key in (*ENCODING, "classes") if key in unset and key in data}
        if source.validation is None and source.name != "python":  # it must not validate on what has trained
            kept["validation"] = earlier.validation or description.validation
        if "dates" in unset:
            kept["dates"] = data.get("dates", "text")
        if source.seed is None:
            if source.name != "python":  # data passed in Python may be entirely new
                _check_held_out(config, earlier, stored.get("partition") or {}, description)
            by_position = earlier.holdout == "by-position" or data.get("split_seed") is not None
            kept["holdout"] = "by-position" if by_position else earlier.holdout
            kept["seed"] = earlier.seed_or(stored.get("seed", 0))
            if "find_people" in unset:
                kept["find_people"] = data.get("find_people", "by-name")
        if path.name == MODEL and source.name != "table":  # a bare model may be trained on new classes
            kept.pop("classes", None)
            description = description.model_copy(update={"classes": ()})
        given = {key: getattr(source, key) for key in source.model_fields_set}
        source = validate(type(source), given | kept, "data").fitted_to(description)
    except InputError as error:
        raise SettingsError(f"server.warm_start: {error}") from None
    return config.model_copy(update={"data": source})


def _run_folder(config: Config) -> Path | None:
    """The earlier run's folder, if any. A stored run without `data.seed` took only the weights from it."""
    path, source = config.server.warm_start, config.data
    if path is None or (source.holdout == "by-position" and source.seed is None):
        return None
    folder = path.expanduser().parent if path.name == MODEL else path.expanduser()
    return folder if (folder / MANIFEST).exists() and (folder / CONFIG).exists() else None


def _check_held_out(
    config: Config, earlier: Source, partition: dict[str, Any], description: Description
) -> None:
    source, keyed = config.data, isinstance(earlier, SiteSource) and earlier.holdout == "by-identity"
    shares = {
        "data.test_fraction": (earlier.held_fraction, source.held_fraction),
        "data.validation": (earlier.validation or description.validation, source.validation or 0),
        **{
            f"partition.{key}": (partition.get(key, 0), getattr(config.partition, key, 0))
            for key in ("local_test", "unseen")
        },
    }
    # A smaller held-out set is a subset of a larger one only if both are drawn by key.
    changed: list[tuple[str, object, object]] = [
        (key, old, new) for key, (old, new) in shares.items() if new > old or (0 < new < old and not keyed)
    ]
    if any(new for _, new in shares.values()):
        regrouped = keyed and "group" in source.model_fields_set
        for key in ("split_seed", *(["group"] if regrouped else [])):
            if (old := getattr(earlier, key, None)) != (new := getattr(source, key, None)):
                changed.append((f"data.{key}", old, new))
    if changed:
        key, old, new = changed[0]
        raise InputError(
            f"{key} was {old} in the earlier run. With {new}, examples that it trained on would be "
            f"tested on. Set it as it was; or if all the examples are new, set data.seed={config.seed}"
        )


def read_weights(config: Config, problem: Problem) -> Weights:
    """From a .safetensors file of the model's `state_dict`, or a run folder."""
    try:
        assert config.server.warm_start is not None
        path = config.server.warm_start.expanduser()
        if path.is_dir():
            _check_classes(path, problem)
            path /= MODEL
        _check_data(config, problem)
        saved, _ = read_tensors(path)
        _check_tensors(saved, path, problem)
        weights = problem.layout.flatten(saved, problem.device)
        if not is_finite(weights.parameters):
            raise InputError(f"{path} holds infinite or NaN weights")
    except InputError as error:
        raise SettingsError(f"server.warm_start: {error}") from None
    return weights


def _check_data(config: Config, problem: Problem) -> None:
    source = config.data
    if (folder := _run_folder(config)) is None:
        return
    manifest = read_manifest(folder)
    before, now = manifest["description"]["encoding"], problem.description.dump()["encoding"]
    for key in {"columns", "tokenizer"} & before.keys() & now.keys():
        if before[key] != now[key]:
            raise InputError(f"the run in {folder} has the {key} {before[key]!r:.80}, not {now[key]!r:.80}")
    counts = manifest.get("class_counts"), list(problem.description.class_counts)
    if source.holdout == "by-position" and source.held_fraction and all(counts) and counts[0] != counts[1]:
        raise InputError(f"the data is not that of the run in {folder}. {MOVED_ROWS}")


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
