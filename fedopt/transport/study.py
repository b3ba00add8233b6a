"""The study that a client has accepted, by which it tells a resumed server from another one."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import BaseModel

from fedopt.config.schema import Config
from fedopt.core.text import printable
from fedopt.data.sites import Misfit
from fedopt.transport.contents import read_object


class OtherStudy(Misfit):
    def __init__(self, difference: str) -> None:
        super().__init__(printable(difference), "it has accepted another study")


class Study(BaseModel):
    format: Literal[1] = 1
    run: str
    settings: dict[str, Any]  # the server's, less those that may change when it resumes

    @classmethod
    def offered(cls, run: str, text: str) -> Study:
        """`text` has passed `client_config`."""
        settings = {key: value for key, value in read_object(text).items() if key not in Config.incidental()}
        # A run's config.yaml fills in the rest of these two sections.
        for section, key in (("server", "aggregator"), ("partition", "local_test")):
            given = settings.pop(section, None)
            settings[f"{section}.{key}"] = (given.get(key) or None) if isinstance(given, dict) else None
        return cls(run=run, settings=settings)

    def require_run(self, run: str) -> None:
        if run != self.run:
            raise OtherStudy(
                f"the server now runs study {run:.8}, and this client serves study {self.run:.8}"
            )

    def require_same(self, other: Study) -> None:
        self.require_run(other.run)
        for key in self.settings | other.settings:
            if self.settings.get(key) != other.settings.get(key):
                raise OtherStudy(
                    f"the server has changed `{key:.80}` since this client accepted study {self.run:.8}"
                )


def demands(config: Config) -> str:
    """What a study asks of a site, for its log."""
    fields = type(config.data).model_fields
    data = {
        k: v
        for k, v in config.data.dump().items()
        if k not in fields or getattr(config.data, k) != fields[k].default
    }
    guards = {"privacy": "none"} | {k: v for each in config.extensions for k, v in each.summary().items()}
    return printable(
        f"{config.rounds} rounds of {config.algorithm.name}, model {config.model.name}, "
        f"{', '.join(map(' '.join, guards.items()))}, data {json.dumps(data, ensure_ascii=False)}",
        longest=20_000,
    )
