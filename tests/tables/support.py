"""A small made-up clinic, and short ways to load it."""

import numpy as np
import pandas as pd
import torch

from fedopt.core.validation import validate
from fedopt.data.source import Source


def clinic(rows=40, seed=0, wards=("East", "None", "West")):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, rows),
            "bmi": rng.normal(27, 4, rows).round(1),
            "cost": rng.uniform(500, 9000, rows).round(2),
            "ward": np.resize(list(wards), rows),
        }
    )
    frame["outcome"] = np.where(frame.age + 3 * frame.bmi > 136, "Ill", "Well")
    frame.loc[3:3, "bmi"] = np.nan
    return frame


def table(path=None, **settings):
    return validate(
        Source, {"name": "table", "path": path, "label": "outcome", "test_fraction": 0, **settings}
    )


def save(path, content):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def sites(folder, **frames):
    for name, frame in frames.items():
        save(folder / f"{name}.csv", frame)
    return folder


def tensors(examples):
    return examples.take(torch.arange(len(examples)))


def feature(corpus, name):
    return next((each for each in corpus.description.encoding["features"] if each["name"] == name), None)
