"""A sheet's rows as tensors, by the agreed schema."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fedopt.data.description import Description
from fedopt.data.examples import Sample
from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.events import read_events
from fedopt.data.sources.table.normalize import name_key, quoted_list, value_keys
from fedopt.data.sources.table.schema import MOST_CELLS, Feature, Scale, Schema
from fedopt.data.sources.table.sheet import Sheet

BLOCK_ROWS = 16384  # written a column at a time, so they should stay in the cache

log = logging.getLogger(__name__)


def encode(sheet: Sheet, description: Description, parts: Sequence[np.ndarray]) -> list[Sample]:
    """The examples at each of `parts`, which are row numbers."""
    schema = Schema.of(description)
    targets = _targets(sheet, schema, description.classes)
    inputs = encode_features(sheet, schema, parts)
    return [Sample(own, torch.from_numpy(targets[rows])) for own, rows in zip(inputs, parts, strict=True)]


def encode_weights(column: Column, description: Description, rows: np.ndarray) -> torch.Tensor:
    schema = Schema.of(description)
    _require_float32(column, scale := Scale(std=schema.mean_weight))
    return torch.from_numpy(_scaled(column.weights()[rows], scale).astype(schema.dtype))


def encode_features(sheet: Sheet, schema: Schema, parts: Sequence[np.ndarray]) -> list[torch.Tensor]:
    if len(sheet) * schema.width > MOST_CELLS:
        raise sheet.request.error(
            f"{len(sheet):,} rows of {schema.width:,} inputs are over the limit of {MOST_CELLS:,} cells"
        )
    columns = []
    for feature in schema.features:
        column = sheet.column(feature.name)
        if feature.categories:
            columns.append(_categories(sheet, column, feature))
        else:
            _require_float32(column, feature)
            columns.append(column.numbers)
    encoded = [np.zeros((len(rows), schema.width), schema.dtype) for rows in parts]
    blocks = [
        (inputs[first : first + BLOCK_ROWS], rows[first : first + BLOCK_ROWS])
        for inputs, rows in zip(encoded, parts, strict=True)
        for first in range(0, len(rows), BLOCK_ROWS)
    ]
    sheet.map(lambda block: _fill(*block, schema.features, columns), blocks)
    return list(map(torch.from_numpy, encoded))


def _fill(
    inputs: np.ndarray, rows: np.ndarray, features: Sequence[Feature], columns: Iterable[np.ndarray]
) -> None:
    start = 0
    for feature, whole in zip(features, columns, strict=True):
        values = whole.take(rows)
        if feature.categories:
            known = np.flatnonzero(values >= 0)
            inputs.reshape(-1)[known * inputs.shape[1] + start + values[known]] = 1
        else:
            values[np.isnan(values)] = feature.fill
            inputs[:, start] = _scaled(values, feature)
        start += feature.width


def _scaled(values: np.ndarray, scale: Scale) -> np.ndarray:
    return (values - scale.mean) / scale.std


def _require_float32(column: Column, scale: Scale) -> None:
    column.require_within(scale.mean, scale.std * float(np.finfo(np.float32).max))


def _categories(sheet: Sheet, column: Column, feature: Feature) -> np.ndarray:
    keys = value_keys(feature.categories)
    indices, others = column.lookup({keys[value]: n for n, value in enumerate(feature.categories)})
    if others.any():
        known = quoted_list(list(feature.categories))
        if sheet.request.settings.declared_categories(name_key(feature.name)):
            raise column.error(int(others.argmax()), "is not a declared category", f"They are {known}")
        log.warning(
            "%s: %d row(s) of the column %r hold a rare or new value, such as %.60r: taken as none of %s",
            sheet.request.origin,
            others.sum(),
            column.name,
            str(sheet.cells(name_key(feature.name))[int(others.argmax())]),
            known,
        )
    return indices


def _targets(sheet: Sheet, schema: Schema, classes: tuple[str, ...]) -> np.ndarray:
    column = sheet.column(schema.label.name)
    if not classes:
        _require_float32(column, schema.label)
        if schema.event is None:
            return _scaled(column.numbers, schema.label).astype(schema.dtype)
        if (negative := column.numbers < 0).any():
            raise column.error(int(negative.argmax()), "is a negative time", "Correct it, or empty the cell")
        return np.stack([column.numbers, read_events(sheet, schema.event)], 1).astype(schema.dtype)
    indices, others = column.lookup(sheet.request.settings.class_indices(classes))
    if others.any():
        advice = (
            f"They are {quoted_list(list(classes))}. Correct it, or list every class under data.classes. "
            "Settings are public: they go to every site and into the run folder"
        )
        raise column.error(int(others.argmax()), "is not one of the classes", advice)
    return indices
