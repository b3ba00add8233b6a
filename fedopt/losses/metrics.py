"""Metric sums: named float64 tensors that merge exactly across batches and clients.

examples        how many there were
loss, weight    the total loss, and the number of examples or labels that it is the total of
hits            correct predictions, and labels
classes         for each class: correct predictions, labels, predictions
labels          the same for each label, where an example has several
ranks           with two classes, a row for each distinct score, in rising order: score, negatives, positives
errors          the sum of squared errors, and their count
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedopt.core.messages import Tensors
from fedopt.data.examples import IGNORED
from fedopt.data.source import Source
from fedopt.losses.outputs import best_classes, by_label, hits  # noqa: F401

MAX_CLASSES = 1000  # beyond it, as with a vocabulary, only accuracy is reported
MIN_COUNT = 3  # for data that has no `min_count` setting
SHAPES = {"examples": (), "loss": (), "weight": (), "hits": (2,), "errors": (2,)}
MAX_ROWS = {"classes": MAX_CLASSES, "labels": MAX_CLASSES, "ranks": 2**16}  # scores are rounded to float16


def class_sums(scores: Tensor, labels: Tensor) -> Tensors:
    """The metric sums of a batch of class `scores` against its `labels`."""
    sums, width = {}, labels.shape[1] if labels.ndim == 2 and scores.shape == labels.shape else 1
    if 1 < width <= MAX_CLASSES:
        present, guessed = labels > 0, (scores > 0) & (labels.long() != IGNORED)
        sums["labels"] = torch.stack([present & guessed, present, guessed], -1).sum(0)
    scores, labels = by_label(scores, labels), labels.flatten().long()
    if labels.min() < 0:
        known = labels != IGNORED
        scores, labels = scores[known], labels[known].clamp(min=0)  # -1 is the SVMs' name for class 0
    guesses, count = best_classes(scores), max(2, scores.shape[1])
    right = labels[guesses == labels]
    sums["hits"] = torch.tensor([len(right), len(labels)])
    if max(count, width) <= MAX_CLASSES:
        counts = [torch.bincount(part, minlength=count)[:count] for part in (right, labels, guesses)]
        sums["classes"] = torch.stack(counts, 1)
    if count == 2:
        margins = scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]
        rows = torch.stack([margins.half().nan_to_num().float(), labels == 0, labels > 0], 1)
        sums["ranks"] = _ranked(rows.cpu())
    return sums


def error_sums(errors: Tensor) -> Tensors:
    """The metric sums of a batch of predictions minus targets."""
    squares = float(errors.cpu().double().square().sum())
    return {"errors": torch.tensor([squares, errors.numel()], dtype=torch.float64)}


def merge(all_sums: Iterable[Tensors]) -> Tensors:
    """The metric sums of several batches or clients together. Tables of classes may differ in length."""
    total: Tensors = {}
    ranks = []
    for sums in all_sums:
        for name, value in sums.items():
            if name == "ranks":
                ranks.append(value)
            elif name not in total:
                total[name] = value
            elif total[name].shape == value.shape:
                total[name] = total[name] + value
            else:
                total[name] = torch.nn.utils.rnn.pad_sequence([total[name], value]).sum(1)
    if ranks:
        total["ranks"] = _ranked(torch.cat(ranks)) if len(ranks) > 1 else ranks[0]
    return total


def summarize(sums: Tensors) -> dict[str, float]:
    """Whichever metrics the sums define. AUC needs both classes to be present."""
    metrics = {"loss": float(sums["loss"]) / max(1, float(sums["weight"]))}
    if "hits" in sums:
        right, labels = sums["hits"].tolist()
        if labels:
            metrics["accuracy"] = right / labels
    if "classes" in sums:
        metrics |= _by_class(*sums["classes"].numpy().T)
    if "labels" in sums:
        right, present, guessed = sums["labels"].numpy().T
        metrics["f1"] = float((2 * right / np.maximum(1, present + guessed)).mean())
    if "ranks" in sums:
        _, negatives, positives = sums["ranks"].numpy().T
        if pairs := negatives.sum() * positives.sum():
            metrics["auc"] = float(positives @ (negatives.cumsum() - negatives / 2) / pairs)
    if "errors" in sums:
        squares, count = sums["errors"].tolist()
        metrics["rmse"] = (squares / max(1, count)) ** 0.5
    return metrics


def without_small_counts(sums: Tensors, data: Source) -> Tensors:
    """The `sums` that may leave a site: no count below `data.min_count`, and nothing for fewer examples.

    Totals over all examples stay exact. Small counts of hits, misses and false alarms by class are rounded
    to 0 or `min_count`, and each class's scores are averaged in groups of that many (microaggregation).
    """
    least = getattr(data, "min_count", MIN_COUNT)
    if sums["examples"] < least:
        return {}
    sums = dict(sums)
    for name in sums.keys() & {"classes", "labels"}:
        cells = sums[name].numpy().copy()
        cells[:, 1:] -= cells[:, :1]
        cells = np.where(cells < least, least * (2 * cells >= least), cells)
        cells[:, 1:] += cells[:, :1]
        sums[name] = torch.from_numpy(cells)
    if "ranks" in sums:
        table, groups = sums["ranks"].numpy(), []
        for column in (1, 2):
            ordered = table[:, 0].repeat(table[:, column].astype(np.int64))
            starts = np.arange(len(ordered) // least) * least  # the last group takes the remainder
            rows = np.zeros((len(starts), 3))
            rows[:, column] = np.diff(starts, append=len(ordered))
            rows[:, 0] = (np.add.reduceat(ordered, starts) / rows[:, column]).astype(np.float16)
            groups.append(rows)
        sums["ranks"] = _ranked(torch.from_numpy(np.concatenate(groups)))
    return sums


def check(sums: Tensors) -> None:
    """Raise ValueError unless sums from another machine are safe to merge and summarize."""
    if missing := {"examples", "loss", "weight"} - sums.keys():
        raise ValueError(f"its metrics lack {sorted(missing)}")
    for name, value in sums.items():
        table = value.shape[1:] == (3,) and len(value) <= MAX_ROWS.get(name, -1)
        if value.dtype != torch.float64 or not (table or value.shape == SHAPES.get(name)):
            raise ValueError(f"its metric '{name:.40}' is {list(value.shape)} {value.dtype}")
        counts = value[:, 1:] if name == "ranks" else value
        if not value.isfinite().all() or (name != "loss" and (counts < 0).any()):
            raise ValueError(f"its metric '{name}' is negative or not finite")


def _by_class(right: np.ndarray, labels: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """As scikit-learn has them: F1 is that of class 1 where there are two, else the mean over classes."""
    present, seen = labels > 0, labels + guesses > 0
    if not present.any():
        return {}
    f1 = 2 * right / np.maximum(1, labels + guesses)
    return {
        "balanced_accuracy": float((right[present] / labels[present]).mean()),
        "f1": float(f1[1] if len(f1) == 2 else f1[seen].mean()),
    }


def _ranked(rows: Tensor) -> Tensor:
    """Rows of (score, negatives, positives), sorted by score and with equal scores added up."""
    table = rows.numpy()
    distinct, places = np.unique(table[:, 0], return_inverse=True)
    counts = [np.bincount(places, table[:, column], len(distinct)) for column in (1, 2)]
    return torch.from_numpy(np.stack([distinct, *counts], 1, dtype=np.float64))
