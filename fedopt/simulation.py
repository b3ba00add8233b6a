"""A whole federation in one call."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fedopt.config.files import read_file
from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.data.federation import Federation, federate
from fedopt.data.holdings import holdings
from fedopt.data.source import Source
from fedopt.engine.rounds import Engine
from fedopt.errors import SettingsError
from fedopt.problem import prepare
from fedopt.runs.files import write_text
from fedopt.runs.folder import PARTITION, RunFolder
from fedopt.runs.session import Result, Session
from fedopt.trackers.base import Callback


def simulate(
    config: str | os.PathLike[str] | None = None,
    *,
    clients: Any = None,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Train a model over simulated clients. Other keywords are the keys of a config file.

    Args:
        config: a YAML file, whose top-level keys the keywords replace.
        clients: each client's data, as `(inputs, targets)` or a torch Dataset, in place of `data=`.
        test: test data in the same form.
        out: the run folder. Without it nothing is written.
        resume: carry on with the run in `out`, or start it if there is none.
        callbacks: functions that get each round's row of the history.
        progress: show the start-up summary and a progress bar on standard error.
    """
    if config is not None:
        settings = {**read_file(Path(config)), **settings}
    data = Source.expand(settings.get("data", {}))
    if clients is not None:
        if not isinstance(data, Mapping) or "name" in data:
            if config is None:
                raise SettingsError("data: give `clients` or `data`, not both")
            data = {}
        settings["data"] = {**data, "name": "python", "clients": clients, "test": test}
    elif test is not None:
        if not isinstance(data, Mapping) or data.get("name") != "python":
            raise SettingsError("test: it goes with data from Python; a named data set brings its own")
        settings["data"] = {**data, "test": test}
    if resume and out is None:
        raise SettingsError("resume: name the run's folder with `out`")
    folder = None if out is None else Path(out)
    return run(resolve(settings, folder if resume else None), folder, resume, callbacks, progress)


def run(
    config: Config,
    out: Path | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    federation: Federation | None = None,
) -> Result:
    """Simulate a resolved config. Runs with the same data, partition and seed can share a `federation`."""
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(closing(RunFolder(out, resume)))
        federation = federation or federate(config.data, config.partition, config.seed)
        server = config.server.model_copy(
            update={"clients_per_round": config.server.cohort_size(len(federation.train))}
        )
        config = config.model_copy(update={"partition": federation.partition, "server": server})
        if config.privacy:
            config.privacy.check_partition(config)
        problem = prepare(config, federation.description, federation.train.examples)
        placed = federation.to(problem.device, problem.input_dtype)
        executor = stack.enter_context(closing(config.executor.open(problem, placed)))
        engine = Engine(problem, executor, placed.test, placed.validation, placed.train.examples)
        # How much clients hold, and of which classes, comes from their data.
        facts = {"examples": len(federation.train.order), "class_counts": problem.description.class_counts}
        session = Session(engine, folder, {} if config.privacy else facts)
        if folder is not None and not config.privacy:
            write_text(folder.path / PARTITION, json.dumps(holdings(federation)))
        return session.run(callbacks, progress)
