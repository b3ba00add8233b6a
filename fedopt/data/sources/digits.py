"""scikit-learn's handwritten digits."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedopt.data.description import Description
from fedopt.data.examples import Sample, TensorExamples
from fedopt.data.inputs import Inputs
from fedopt.data.source import DataSplits, Source
from fedopt.data.sources.picture_source import picture_inputs


class Digits(Source, name="digits"):
    """1,797 images of 8 x 8 pixels, available offline. Every fifth is for testing."""

    seeded = False

    def load(self, seed: int) -> DataSplits:
        # Importing scikit-learn for its loader would take longer than a whole run.
        spec = find_spec("sklearn")
        assert spec is not None and spec.origin is not None
        table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
        images = torch.from_numpy(table[:, :-1] / 16).float().view(-1, 1, 8, 8)
        labels = torch.from_numpy(table[:, -1]).long()
        held = torch.arange(len(labels)) % 5 == 0
        train, test = (TensorExamples(Sample(images[rows], labels[rows])) for rows in (~held, held))
        description = Description(input_shape=(1, 8, 8), classes=tuple("0123456789"), outputs=10)
        return DataSplits(train, test, description, labels[~held].numpy())

    def read_inputs(self, given: Any, description: Description) -> Inputs:
        return picture_inputs(given, description)
