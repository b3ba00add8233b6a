import numpy as np
import torch
from PIL import Image

from fedopt.config.resolve import resolve
from fedopt.data.description import Description
from fedopt.data.examples import Sample, TensorExamples
from fedopt.data.federation import federate
from fedopt.data.source import DataSplits

COLOURS = {"cat": (200, 30, 30), "dog": (30, 200, 30), "fox": (30, 30, 200)}


def load(**settings):
    config = resolve(settings)
    return federate(config.data, config.partition, config.seed)


def everything(examples, index=None, seed=None):
    return examples.take(torch.arange(len(examples)) if index is None else torch.as_tensor(index), seed)


def numbered_corpus(labels):
    """Each example's input is its own number."""
    classes = tuple(map(str, range(labels.max() + 1)))
    examples = TensorExamples(Sample(torch.arange(len(labels)), torch.from_numpy(labels)))
    return DataSplits(examples, None, Description(classes=classes, outputs=len(classes)), labels)


def write_pictures(root, classes, count=6, size=(12, 12), seed=0):
    """Noisy pictures whose colour tells their class."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(-25, 25, (*size, 3)) + COLOURS[name.strip().lower()]
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root
