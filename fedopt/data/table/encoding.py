"""A sheet's rows as tensors, by the agreed schema."""

import logging

import numpy as np
import torch

from fedopt.data.description import Description
from fedopt.data.examples import Sample
from fedopt.data.table.column import Column
from fedopt.data.table.schema import MOST_CELLS, Feature, Scale, Schema
from fedopt.data.table.sheet import Sheet
from fedopt.data.table.words import listed, name_key, value_key

log = logging.getLogger(__name__)


def encode(sheet: Sheet, description: Description, weighted: bool) -> Sample:
    schema, settings = Schema.of(description), sheet.request.settings
    weights = None
    if weighted and settings.weight is not None:
        column = sheet.column(settings.weight)
        weights = torch.from_numpy(_scaled(column, column.weights(), Scale(std=schema.mean_weight)))
    return Sample(encode_features(sheet, schema), _targets(sheet, schema, description.classes), weights)


def encode_features(sheet: Sheet, schema: Schema) -> torch.Tensor:
    if len(sheet) * schema.width > MOST_CELLS:
        raise sheet.request.refusal(
            f"{len(sheet):,} rows of {schema.width:,} inputs are over the limit of {MOST_CELLS:,} cells"
        )
    inputs, start = np.zeros((len(sheet), schema.width), np.float32), 0
    for feature in schema.features:
        column = sheet.column(feature.name)
        if feature.categories:
            places = _categories(sheet, column, feature)
            rows = np.flatnonzero(places >= 0)
            inputs[rows, start + places[rows]] = 1
        else:
            filled = np.where(np.isnan(column.numbers), feature.fill, column.numbers)
            inputs[:, start] = _scaled(column, filled, feature)
        start += feature.width
    return torch.from_numpy(inputs)


def _scaled(column: Column, values: np.ndarray, scale: Scale) -> np.ndarray:
    with np.errstate(over="ignore"):
        scaled = ((values - scale.mean) / scale.std).astype(np.float32)
    if (beyond := np.isinf(scaled)).any():
        raise column.refusal(int(beyond.argmax()), "is too large", "Correct it, or empty the cell")
    return scaled


def _categories(sheet: Sheet, column: Column, feature: Feature) -> np.ndarray:
    places, others = column.lookup({value_key(value): n for n, value in enumerate(feature.categories)})
    if others.any():
        known = listed(list(feature.categories))
        if sheet.request.settings.declared_categories(name_key(feature.name)):
            raise column.refusal(int(others.argmax()), "is not a declared category", f"They are {known}")
        log.warning(
            "%s: %d row(s) of the column %r hold a rare or new value, such as %.60r: taken as none of %s",
            sheet.request.origin,
            others.sum(),
            column.name,
            column.coded.spellings[column.coded.codes[others.argmax()]],
            known,
        )
    return places


def _targets(sheet: Sheet, schema: Schema, classes: tuple[str, ...]) -> torch.Tensor:
    column = sheet.column(schema.label.name)
    if not classes:
        return torch.from_numpy(_scaled(column, column.numbers, schema.label))
    places, others = column.lookup(sheet.request.settings.class_places(classes))
    if others.any():
        advice = f"They are {listed(list(classes))}. Correct it, or list every class under data.classes"
        raise column.refusal(int(others.argmax()), "is not one of the classes", advice)
    return torch.from_numpy(places)
