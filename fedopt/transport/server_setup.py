"""What a server needs before round 1, whatever carries its messages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fedopt.backends.problem import Problem
from fedopt.config.builder import Experiment, build, load_federation, with_validation
from fedopt.config.schema import Config
from fedopt.core.errors import SettingsError
from fedopt.core.run_files import CLIENTS, read_rows
from fedopt.data.description import Description
from fedopt.data.examples import Examples, Sample, TensorExamples
from fedopt.data.federation import limit_test
from fedopt.data.partition import Natural
from fedopt.data.sites import Misfit, SiteSource, Summary
from fedopt.engine.rounds import Engine
from fedopt.executors.base import Executor
from fedopt.transport.addresses import listed


class Introduction(NamedTuple):
    """What a site says of its data before round 1, as far as it is asked."""

    summary: Summary
    examples: int


@dataclass(frozen=True)
class ServerSetup:
    experiment: Experiment
    population: int
    test: Examples | None
    validation: Examples | None = None

    def engine(self, executor: Executor) -> Engine:
        return self.experiment.engine(executor, self.test, self.validation)


def site_source(config: Config) -> SiteSource | None:
    """The source, if sites bring their own data. Otherwise clients take shares of one data set."""
    source = config.data
    if not isinstance(source, SiteSource) or (config.partition and not config.partition.keeps_clients):
        return None
    pooled = {
        "validation": source.validate_at == "server" and source.validation,
        "train_examples": source.train_examples,
    }
    for key in filter(pooled.__getitem__, pooled):
        raise SettingsError(f"data.{key}: it draws from pooled data, and deployed sites keep their own")
    return source


def wants_summaries(config: Config) -> bool:
    source = site_source(config)
    return source is not None and source.declared() is None


def wants_counts(config: Config) -> bool:
    """Whether the share that sites hold back for validation depends on how many examples they have."""
    open_share = config.data.validation is None and config.algorithm.hook("validation_share") is not None
    return open_share and site_source(config) is not None and not config.hides_clients


def agree(config: Config, sites: Mapping[str, Introduction]) -> Description:
    source = site_source(config)
    assert source is not None
    description = source.declared() or source.agree({name: sites[name].summary for name in sorted(sites)})
    examples = sum(site.examples for site in sites.values()) if wants_counts(config) else None
    return with_validation(config, description, examples)


def set_up_partitions(config: Config, admitted: int | None = None) -> ServerSetup:
    """For clients that take shares of one data set. `admitted` is the length of the roster, if any."""
    config, federation = load_federation(config)
    population = len(federation.train)
    experiment = build(
        _with_cohort_and_quorum(config, population, admitted),
        federation.description,
        federation.train.examples,
    )
    held = (_on_device(examples, experiment.problem) for examples in (federation.test, federation.validation))
    return ServerSetup(experiment, population, *held)


def set_up_sites(
    config: Config, description: Description, population: int, admitted: int | None = None
) -> ServerSetup:
    """For `population` sites that bring their own data, and have agreed on its `description`."""
    source = site_source(config)
    assert source is not None
    test = limit_test(source.server_test(description), source, config.seed)
    blank = TensorExamples(Sample(torch.zeros(1, *description.input_shape), torch.zeros(1)))
    data = config.data.model_copy(update={"validation": description.validation})
    config = config.model_copy(update={"partition": config.partition or Natural(), "data": data})
    experiment = build(_with_cohort_and_quorum(config, population, admitted), description, test or blank)
    return ServerSetup(experiment, population, _on_device(test, experiment.problem))


def absence_warning(
    config: Config, folder: Path, connected: Collection[str], absent: Callable[[Collection[str]], list[str]]
) -> str:
    """Names who did not take part, if anyone. A run that hides its clients tells only who did not connect."""
    if config.hides_clients:
        words, names = "Not connected since the server started", absent(connected)
    else:
        counted = {name for row in read_rows(folder / CLIENTS) for name in row["clients"]}
        words, names = "Never counted, so not in the model", absent(counted)
    return f"{words}: {listed(names)}" if names else ""


def public_failure(site: str, error: BaseException) -> str:
    """What a site is told of the server's failure, whose own text can quote any site's data."""
    if not (isinstance(error, Misfit) and error.sites):
        return "see the server's log"
    if site in error.sites:
        return f"this site does not fit the others: {error.public}"
    return f"the data of site {listed(error.sites)} does not fit the others; see the server's log"


def _with_cohort_and_quorum(config: Config, population: int, admitted: int | None) -> Config:
    trainers = population - len(config.unseen(population))
    expected = min(filter(None, (trainers, admitted, config.deployment.clients)))
    sizes = {
        "clients_per_round": config.cohort_size(population),
        "quorum": config.server.deployed_quorum(expected),
    }
    return config.model_copy(update={"server": config.server.model_copy(update=sizes)})


def _on_device(examples: Examples | None, problem: Problem) -> Examples | None:
    return None if examples is None else examples.to(problem.device, problem.input_dtype)
