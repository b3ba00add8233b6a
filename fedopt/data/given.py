"""Data passed in from Python."""

from typing import Any

import numpy as np
import torch
from pydantic import Field

from fedopt.data.description import Description
from fedopt.data.examples import Sample, TensorExamples
from fedopt.data.source import Corpus, Source


class Given(Source, name="python"):
    """The `clients=` and `test=` of `fedopt.simulate`."""

    clients: Any = Field(exclude=True)
    test: Any = Field(default=None, exclude=True)

    def load(self, seed: int) -> Corpus:
        x, y = (torch.cat([torch.as_tensor(client[part]) for client in self.clients]) for part in (0, 1))
        test = self.test and TensorExamples(Sample(*map(torch.as_tensor, self.test)))
        classes = () if y.is_floating_point() else tuple(map(str, range(int(y.max()) + 1)))
        description = Description(
            input_shape=x.shape[1:], classes=classes, outputs=len(classes) or y[0].numel()
        )
        owners = np.repeat(np.arange(len(self.clients)), [len(client[1]) for client in self.clients])
        names = [str(client) for client in range(len(self.clients))]
        return Corpus(TensorExamples(Sample(x, y)), test, description, None, owners, names)
