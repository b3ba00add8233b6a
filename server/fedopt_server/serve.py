"""A deployed run from start to end."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fedopt.config.schema import Config
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Task
from fedopt.core.run_files import METRICS, read_rows
from fedopt.runs.folder import RunFolder
from fedopt.runs.session import Result, Session
from fedopt.transport import contents
from fedopt.transport.credentials import Credentials
from fedopt.transport.host import Hosted, absentees, host_partitions, host_sites, site_source
from fedopt.transport.stream import Parcel
from fedopt_server.executor import DeployedExecutor
from fedopt_server.hub import LEAST_PATIENCE, Hub
from fedopt_server.members import Ending, Terms
from fedopt_server.network import Network
from fedopt_server.roster import Roster
from fedopt_server.seating import Record, Seating

log = logging.getLogger(__name__)


def serve(config: Config, listen: str, credentials: Credentials | None, out: Path, resume: bool) -> Result:
    """Without credentials it speaks plaintext, and admits anyone."""
    roster = None if credentials is None else Roster(credentials.folder)
    if roster is not None and (config.server.quorum or 1) > len(roster.entries):
        raise SettingsError(
            f"server.quorum: {config.server.quorum} is more than the {len(roster.entries)} on the roster"
        )
    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(out, resume)))
        record = Record.read(folder.path) if resume else Record()
        if record.description is not None:
            config = config.model_copy(update={"data": config.data.following(record.description)})
        record.write(folder.path)  # clients know the study by its id from their first call
        hub = Hub(config, record, roster)
        network = stack.enter_context(closing(Network(hub, listen, credentials)))
        security = "mutual TLS" if credentials else "plaintext, open to anyone who can reach it"
        log.info("listening on %s (%s), for study %.8s", network.address, security, record.run)
        stack.enter_context(_telling_of_failure(hub, network))

        at_sites = site_source(config) is not None
        hosted = (
            _host_sites(hub, network, folder.path) if at_sites else host_partitions(config, _admitted(hub))
        )
        experiment, record.population = hosted.experiment, hosted.population
        summary = f"gRPC on {network.address}"
        executor = stack.enter_context(
            closing(DeployedExecutor(experiment, hub, network, folder.path, summary))
        )
        engine = experiment.engine(executor, hosted.test, hosted.validation)
        session = Session(
            experiment, engine, folder, {"clients": hosted.population, "examples": "at the clients"}
        )
        record.write(folder.path)

        counts_clients = bool(config.algorithm.server_init(experiment.problem) or config.hides_clients)
        expected = executor.connected or len(hub.waiting) or _expected(hub) or hosted.population
        terms = _terms(hosted, Seating(record, may_grow=not counts_clients))
        network.run(hub.open(terms, experiment.config.server.deployed_quorum(hosted.population)))
        result = _play(session, executor, hub, network, min(expected, executor.population))
        if line := absentees(config, folder.path, set(hub.joined), hub.all_but):
            log.warning("%s", line)
        return result


@contextmanager
def _telling_of_failure(hub: Hub, network: Network) -> Iterator[None]:
    """Not of a stop by a signal, after which clients wait for the run to resume."""
    try:
        yield
    except Exception as error:
        if hub.welcoming and hub.ending is None:
            network.run(hub.finish(Ending(error), (), hub.config.deployment.grace))
        raise


def _play(session: Session, executor: DeployedExecutor, hub: Hub, network: Network, expected: int) -> Result:
    engine, grace = session.engine, hub.config.deployment.grace
    # If the run was over before this start, its clients may not have heard so.
    absent, linger = (list(hub.record.numbers), LEAST_PATIENCE) if engine.finished else ([], grace)
    if not engine.finished:
        log.info("waiting for %d client(s)", expected)
        network.run(
            hub.gather_members(expected, 1 if engine.round else min(expected, engine.strategy.cohort_size))
        )
    result = session.run(progress=True)
    model = Parcel(contents.task_tensors(Task(engine.round, engine.model.published)))
    network.run(hub.finish(Ending(model=model, counted=executor.counted), absent, linger))
    return result


def _expected(hub: Hub) -> int | None:
    return hub.config.deployment.clients or _admitted(hub)


def _admitted(hub: Hub) -> int | None:
    return len(hub.roster.entries) if hub.roster else None


def _host_sites(hub: Hub, network: Network, folder: Path) -> Hosted:
    """Agree on a description with the sites that come, unless an earlier start has done so."""
    config, record, source = hub.config, hub.record, site_source(hub.config)
    assert source is not None
    if record.description is None:
        log.info("waiting for %s site(s)", _expected(hub) or "the")
        summaries = dict(sorted(network.run(hub.gather_sites(_expected(hub))).items()))
        names = sorted(hub.roster.entries if hub.roster else summaries)
        record.description = source.declared() or source.agree(summaries)
        record.numbers = {name: number for number, name in enumerate(names)}
        record.population = max(len(names), config.deployment.clients or 0)
        if hub.roster is None:
            record.population = max(record.population, config.server.clients_per_round or 0)
    elif source.declared() is None and len(read_rows(folder / METRICS)) < config.rounds:
        # Its rows were held out by position, so this raises if they have changed.
        source.agree(dict(sorted(network.run(hub.gather_sites(len(record.numbers))).items())))
    return host_sites(config, record.description, record.population, _admitted(hub))


def _terms(hosted: Hosted, seating: Seating) -> Terms:
    problem = hosted.experiment.problem
    return Terms(
        json.dumps(problem.description.dump()),
        contents.signature(problem),
        Parcel(contents.frozen_tensors(problem)),
        contents.frozen_digest(problem),
        max(contents.largest_update(hosted.experiment.server), contents.TALLY_BYTES),
        seating,
    )
