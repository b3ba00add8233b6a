"""What every contender shares: the plain training epoch, the clock, and the line that it reports."""

import json
import os
import resource
import statistics
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import Workload

WARM_UP = 2  # rounds

if os.environ.get("THROUGH_ONEDNN"):  # see fedopt.backends.kernels.products.can_batch
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"


def make_optimizer(work: Workload, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    settings = dict(work.optimizer)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[settings.pop("name")]
    stateful = kind is torch.optim.Adam or settings.get("momentum")
    return kind(parameters, fused=True if stateful else None, **settings)


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor, batch: int) -> None:
    optimizer.state.clear()
    for start in range(0, len(y), batch):
        optimizer.zero_grad()
        F.cross_entropy(model(x[start : start + batch]), y[start : start + batch]).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
    """Accuracy and loss."""
    scores = torch.cat([model.eval()(batch) for batch in x.split(500)])
    model.train()
    return float((scores.argmax(1) == y).float().mean()), float(F.cross_entropy(scores, y))


class Clock:
    def __init__(self, work: Workload) -> None:
        self._work, self._ends, self._mib = work, [], 0.0

    def tick(self, *_: object) -> None:
        self._ends.append(time.time())
        if len(self._ends) == self._work.rounds:
            # This process at its peak, and what its children hold beyond the pages that they share.
            private = sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))
            self._mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10 + private / 2**20

    def report(self, model: nn.Module, settings: Sequence[object] = (None,)) -> None:
        """A contender that took turns among `settings` is credited with its best."""
        steady = [end - start for start, end in pairwise(self._ends)][WARM_UP - 1 :]
        line = {
            "seconds": min(statistics.median(steady[turn :: len(settings)]) for turn in range(len(settings))),
            "first_round_end": self._ends[0],
            "mib": self._mib,
            "accuracy": evaluate(model, *self._work.test)[0],
        }
        print(json.dumps(line), flush=True)
