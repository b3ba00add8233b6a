"""Data passed in from Python."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from fedopt.core.errors import InputError, SettingsError, suggest
from fedopt.data.description import Description
from fedopt.data.examples import Examples, Sample, TensorExamples, tensors_in
from fedopt.data.inputs import Inputs
from fedopt.data.joined import concatenate, join, join_arrays, signature
from fedopt.data.population import Numbered, Population, offsets_of
from fedopt.data.reading.arrays import as_tensors, common_length, unpack
from fedopt.data.reading.datasets import DatasetExamples, is_dataset, repeats_tokens, shifted
from fedopt.data.reading.records import Records, infer_schema, read_targets
from fedopt.data.reading.site_schema import Task, describe_targets
from fedopt.data.source import DataSplits
from fedopt.data.sources.labelled import CLASSES, COLUMNS, SHAPES, TOKENS, LabelledSource
from fedopt.data.sources.picture_settings import PictureSettings


class Given(LabelledSource, PictureSettings, name="python"):
    """The `clients=` or `data=`, `test=` and `local_test=` of `fedopt.simulate`."""

    clients: Any = Field(default=None, exclude=True)
    pooled: Any = Field(default=None, exclude=True)
    test: Any = Field(default=None, exclude=True)
    local_test: Any = Field(default=None, exclude=True)
    tokens: PositiveInt | None = None  # the vocabulary's size; by default one more than the largest input

    seeded = False

    def load(self, seed: int) -> DataSplits:
        names, parties = self._parties()
        columns = _first_columns(parties.values())
        held = [self._open(given, party, columns) for party, given in parties.items()]
        train = self._records({party: each for party, each in zip(parties, held, strict=True) if len(each)})
        if not train:
            raise InputError("no client has any training examples")
        test = [] if self.test is None else self._records({"test": self._open_test(columns)})
        tests = {
            party: self._open(given, party, columns) for party, given in self._local_tests(names).items()
        }
        local = self._records(
            {party: each for party, each in tests.items() if len(each)}, "the clients' test data"
        )
        every = train + local + test
        description = self._describe(every)
        _check_inputs(every)
        parts, labels = zip(*(records.encode(description) for records in train), strict=True)
        shapes = {records.schema.input_shape: records.party for records in reversed(every)}
        if len(shapes) > 1:  # noted, since a built-in model refuses this and the user's own may not
            seen = [f"{party} has {list(shape)}" for shape, party in list(shapes.items())[:2]]
            description = _with_encoding(description, shapes=" and ".join(seen))
        if columns is not None:
            description = _with_encoding(description, columns=columns)
            if any(
                len(each) and _first_columns([parties[p]]) != columns
                for p, each in zip(parties, held, strict=True)
            ):
                description = description.model_copy(
                    update={"undeclared": (*description.undeclared, COLUMNS)}
                )
        local_test = None
        if local:
            examples = join([records.encode(description)[0] for records in local])
            offsets = offsets_of(np.array([len(each) for each in tests.values()]))
            local_test = Population(examples, np.arange(len(examples)), offsets, names)
        data = DataSplits(
            join(parts),
            test[0].encode(description)[0] if test else None,
            description,
            join_arrays(labels),
            None if names is None else np.repeat(np.arange(len(held)), [len(each) for each in held]),
            names,
            local_test,
        )
        return self.transform_all(data)

    def names_test(self) -> bool:
        return self.test is not None

    def read_inputs(self, given: Any, description: Description) -> Inputs:
        columns = description.encoding.get("columns")
        # A frame that shares no name with the training data's, such as a wrapped array, goes by position.
        if columns and hasattr(given, "columns") and set(_column_names(given)) & set(columns):
            given = _aligned(given, columns, "the input")
        if getattr(given, "ndim", 0) == 1 and not description.input_shape and self.task != "raw":
            given = np.asarray(given)[:, None]  # as in training; under privacy the shape is not stored
        return super().read_inputs(given, description)

    def _describe(self, every: Sequence[Records]) -> Description:
        schemas = {records.party: records.schema for records in every}
        description = describe_targets(schemas, self.classes)
        if self.tokens and description.tokens > self.tokens:
            raise InputError(
                f"data.tokens: it is {self.tokens:,}, and an input is {description.tokens - 1:,}"
            )
        if self.classes and description.classes and isinstance(every[0].schema.labels[0], int):
            # Decided by `classes` alone, so that no client's labels change how the others' are read.
            numbers = all(name.removeprefix("-").isdecimal() for name in self.classes)
            named = numbers and self.classes != tuple(Numbered(len(self.classes)))
            description = _with_encoding(description, labels="names" if named else "indices")
        read = {
            CLASSES: description.classes and not self.classes,
            TOKENS: description.tokens and not self.tokens,
            SHAPES: len({(each.input_shape, each.target_shape) for each in schemas.values()}) > 1,
        }
        undeclared = tuple(what for what, found in read.items() if found)
        tokens = description.tokens and (self.tokens or description.tokens)
        return description.model_copy(update={"tokens": tokens, "undeclared": undeclared})

    def _parties(self) -> tuple[Sequence[str] | None, dict[str, Any]]:
        if self.clients is None and self.pooled is None:
            raise SettingsError(
                "data: `python` stands for data that was passed in Python, which a config file cannot hold. "
                "Pass it again as `clients=` or `data=`, or name files, as in data=npz data.path=FILE."
            )
        if self.clients is None:
            return None, {"data": self.pooled}
        if isinstance(self.clients, Mapping):
            names: Sequence[str] = list(map(str, self.clients))
            clients = list(self.clients.values())
        elif isinstance(self.clients, Iterable) and not isinstance(
            self.clients, str | np.ndarray | torch.Tensor
        ):
            clients = list(self.clients)
            names = Numbered(len(clients))
        else:
            clients = []
        if not clients or (self.task != "raw" and hasattr(clients[0], "ndim")):
            raise SettingsError(
                "clients: expected a list with an (inputs, targets) pair or a Dataset for each client. "
                "To have one data set split, pass it as `data=`, with `partition=`."
            )
        return names, {f"client {name}": client for name, client in zip(names, clients, strict=True)}

    def _local_tests(self, names: Sequence[str] | None) -> dict[str, Any]:
        """What `local_test` gives each client, in their order. It is empty for a client that has none."""
        if (given := self.local_test) is None:
            return {}
        if names is None:
            raise SettingsError(
                "local_test: it goes with `clients=`. With `data=`, set partition.local_test."
            )
        if isinstance(given, Mapping):
            given = {str(name): own for name, own in given.items()}
            if unknown := sorted(given.keys() - set(names)):
                raise SettingsError(
                    f"local_test: there is no client '{unknown[0]}'. {suggest(unknown[0], names)}"
                )
            given = [given.get(name) for name in names]
        given = list(given) if isinstance(given, Iterable) and not hasattr(given, "ndim") else []
        if len(given) != len(names) or (self.task != "raw" and hasattr(given[0], "ndim")):
            raise SettingsError(
                f"local_test: expected an (inputs, targets) pair, a Dataset or None for each of the "
                f"{len(names):,} clients, as a list or a dict by name. For one test set, use `test=`."
            )
        return {
            f"client {name}'s test data": () if own is None else own
            for name, own in zip(names, given, strict=True)
        }

    def _open_test(self, columns: list[str] | None) -> Arrays | DatasetExamples:
        if not len(test := self._open(self.test, "test", columns)):
            raise InputError("test: it has no examples")
        return test

    def _open(self, given: Any, party: str, columns: list[str] | None) -> Arrays | DatasetExamples:
        if isinstance(given, list | tuple) and not given:
            return DatasetExamples.of(given, party)
        if not is_dataset(given):
            inputs, targets, weights = unpack(given, party)
            return Arrays(Sample(_aligned(inputs, columns, party), targets, weights), self.task, party)
        lazy = DatasetExamples.of(given, party)
        if (tensors := lazy.tensors()) is not None:
            return Arrays(tensors, self.task, party)
        if len(lazy) and lazy.read(np.zeros(1, np.int64)).targets is None:
            _require_own_loss(self.task, party)
        return lazy

    def _records(
        self, held: Mapping[str, Arrays | DatasetExamples], together: str = "the clients' data"
    ) -> list[Records]:
        arrays = [each for each in held.values() if isinstance(each, Arrays)]
        if len(arrays) == len(held) > 1 and all(
            a == b for a, b in pairwise(each.signature for each in arrays)
        ):
            # One schema for all, which matters with many thousands of clients.
            return [Arrays.pool(arrays, together).records(self.task)]
        return [each.records(self.task) for each in held.values()]


class Arrays:
    """One party's examples in memory."""

    def __init__(self, given: Sample, task: Task, party: str) -> None:
        inputs, targets, weights = as_tensors(given.inputs, party), given.targets, given.weights
        if isinstance(inputs, torch.Tensor) and inputs.ndim == 1 and task != "raw":
            inputs = inputs.unsqueeze(1) if inputs.is_floating_point() else inputs
        self.party, self.targets, self._size = party, None, common_length(inputs, party)
        if targets is None:
            _require_own_loss(task, party)
            targets = torch.zeros(self._size)
        if isinstance(targets, Mapping) or (isinstance(targets, tuple) and np.ndim(targets[0])):
            if task != "raw":
                raise InputError(f"{party}: several targets need your own loss function, as `loss=`")
            targets = as_tensors(targets, party)
        elif self._size or len(targets):
            self.targets, targets = read_targets(targets, task, party), None
        else:
            targets = None
        if weights is not None:
            weights = as_tensors(weights, party)
            if not (weights.is_floating_point() and weights.ndim == 1 and (weights >= 0).all()):
                raise InputError(
                    f"{party}: a third item is a weight for each example, as floats from 0. "
                    "Several inputs go in a tuple or dict of their own: ((a, b), targets)."
                )
        self.sample = Sample(inputs, targets, weights)
        common_length(self.sample, party, self._size if self.targets is None else len(self.targets))

    def __len__(self) -> int:
        return self._size

    @property
    def signature(self) -> Any:
        targets = None if self.targets is None else (self.targets.dtype.kind, self.targets.shape[1:])
        return signature(self.sample), targets, self._repeats_tokens()

    def _repeats_tokens(self) -> bool:
        targets = self.targets
        if targets is None or targets.ndim < 2 or targets.dtype.kind != "i":
            return False
        return repeats_tokens(self.sample.inputs, torch.from_numpy(targets))

    @staticmethod
    def pool(parts: Sequence[Arrays], party: str) -> Arrays:
        pooled = copy.copy(parts[0])
        pooled.party, pooled._size = party, sum(map(len, parts))
        pooled.sample = concatenate([part.sample for part in parts])
        if pooled.targets is not None:
            pooled.targets = np.concatenate([part.targets for part in parts if part.targets is not None])
        return pooled

    def records(self, task: Task) -> Records:
        targets = self.targets
        schema = infer_schema(targets, task, self.party, self.sample.inputs)
        records = Records(self.party, TensorExamples(self.sample), schema, targets)
        if task == "classification" and self._repeats_tokens():
            return replace(records, targets=shifted(torch.from_numpy(targets)).numpy())
        return records


def _with_encoding(description: Description, **notes: Any) -> Description:
    return description.model_copy(update={"encoding": {**description.encoding, **notes}})


def _require_own_loss(task: Task, party: str) -> None:
    if task != "raw":
        raise InputError(
            f"{party} has no targets. Give (inputs, targets), or a dict with `labels`; "
            "only one-class and your own loss do without."
        )


def _column_names(frame: Any) -> list[str]:
    return list(map(str, frame.columns))


def _first_columns(parties: Iterable[Any]) -> list[str] | None:
    frames = (given[0] for given in parties if isinstance(given, tuple | list) and given)
    return next((_column_names(frame) for frame in frames if hasattr(frame, "columns")), None)


def _aligned(inputs: Any, columns: list[str] | None, party: str) -> Any:
    """A DataFrame's columns in the order of the first client's."""
    if columns is None or not hasattr(inputs, "columns") or (names := _column_names(inputs)) == columns:
        return inputs
    if odd := set(names) ^ set(columns):
        raise InputError(f"{party}: its columns differ from the first client's in {sorted(odd)}")
    return inputs.set_axis(names, axis=1)[columns]


def _check_inputs(every: Sequence[Records]) -> None:
    """Parties may differ in an input's length, but not in how many inputs there are or in their axes."""

    def axes(examples: Examples) -> list[int]:
        return sorted(t.ndim - 1 for t in tensors_in(examples.take(torch.zeros(1, dtype=torch.int64)).inputs))

    expected = axes(every[0].examples)
    for records in every[1:]:
        if (found := axes(records.examples)) != expected:
            raise InputError(
                f"{records.party}: the inputs of an example have {found} axes, "
                f"but {expected} in {every[0].party}"
            )
