"""The study that a client has accepted, by which it tells a resumed server from another one."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import BaseModel

from fedopt.config.schema import Config
from fedopt.core.text import printable
from fedopt.data.sites import Misfit
from fedopt.transport.contents import read_object
from fedopt.transport.policy import StudyKind
from fedopt.transport.settings import ClientOptions, client_config


class StudyMismatch(Misfit):
    def __init__(self, difference: str) -> None:
        super().__init__(printable(difference), "it has accepted another study")


class Study(BaseModel):
    format: Literal[1] = 1
    run: str
    kind: StudyKind = "train"
    settings: dict[str, Any]  # the server's, less those that may change when it resumes

    def require_run(self, run: str) -> None:
        if run != self.run:
            raise StudyMismatch(
                f"the server now runs study {run:.8}, and this client serves study {self.run:.8}"
            )


def read_study(
    run: str, text: str, options: ClientOptions, accepted: Study | None, kind: StudyKind = "train"
) -> tuple[Config, Study]:
    """The config and study in the server's settings, `text`.

    It raises for any other than the `accepted` study, and for one that the site's policy forbids.
    """
    if accepted is not None:
        accepted.require_run(run)
        if accepted.kind != kind:
            raise StudyMismatch(f"study {run:.8} was to {accepted.kind}, and the server now asks to {kind}")
    options.policy.check_kind(kind)
    config = options.policy.protected(client_config(text, options), kind)
    settings = {key: value for key, value in read_object(text).items() if key not in Config.incidental()}
    # A resumed server has these two sections filled in from its config.yaml, so they may differ.
    settings.pop("server", None)
    partition = settings.pop("partition", None)
    settings["partition.local_test"] = (isinstance(partition, dict) and partition.get("local_test")) or None
    if isinstance(data := settings.get("data"), dict):
        data.pop("validation", None)  # likewise; it is fixed by the description that the server sends
    before = accepted.settings if accepted else settings
    for key in before | settings:
        if before.get(key) != settings.get(key):
            raise StudyMismatch(
                f"the server has changed `{key:.80}` since this client accepted study {run:.8}"
            )
    return config, Study(run=run, kind=kind, settings=settings)


def describe_study(config: Config, kind: StudyKind = "train") -> str:
    """What a study asks of a site, for its log."""
    fields = type(config.data).model_fields
    data = {
        k: v
        for k, v in config.data.dump().items()
        if k not in fields or getattr(config.data, k) != fields[k].default
    }
    protections = {"privacy": "none"} | {
        k: v for each in config.extensions for k, v in each.summary().items()
    }
    work = {
        "train": f"{config.rounds} rounds of {config.algorithm.name}, model {config.model.name}, "
        + ", ".join(map(" ".join, protections.items())),
        "describe": "statistics",
        "evaluate": f"an evaluation of model {config.model.name}",
    }
    return printable(f"{work[kind]}, data {json.dumps(data, ensure_ascii=False)}", longest=20_000)
