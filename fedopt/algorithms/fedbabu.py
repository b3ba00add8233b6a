"""A body that is trained under a fixed head."""

from collections.abc import Mapping
from typing import Any

from fedopt.algorithms.head import WithHead
from fedopt.training.spec import Upload
from fedopt.training.work import LocalWork


class FedBABU(WithHead, name="fedbabu", replaceable=True):
    """The head stays as it was initialised. Each client then fine-tunes the whole model (Oh et al. 2022)."""

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        own = given.get("finetune")
        return {} if isinstance(own, Mapping) and "steps" in own else {"finetune": {"epochs": 5}}

    def lazy_update(self, work: LocalWork) -> dict[str, Upload]:
        work.run_steps(frozen=self.head_names(work.problem.layout))
        return {"delta": work.delta}
