"""A deployed run from start to end."""

from __future__ import annotations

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
from fedopt.transport.server_setup import (
    ServerSetup,
    absence_warning,
    set_up_partitions,
    set_up_sites,
    site_source,
)
from fedopt.transport.stream import Payload
from fedopt_server.clients import JobSpec, RunEnd
from fedopt_server.connections import LEAST_PATIENCE, Connections
from fedopt_server.executor import DeployedExecutor
from fedopt_server.network import GrpcServer
from fedopt_server.registry import ClientRegistry
from fedopt_server.roster import Roster

log = logging.getLogger(__name__)


def serve(config: Config, listen: str, credentials: Credentials | None, out: Path, resume: bool) -> Result:
    """Train with the clients that connect.

    Args:
        config: the run's settings.
        listen: HOST:PORT. Port 0 picks a free one.
        credentials: the server's. Without them it speaks plaintext, and admits anyone.
        out: the run folder.
        resume: whether to carry on with the run in `out`, if there is one.
    """
    roster = None if credentials is None else Roster(credentials.folder)
    if roster is not None and (config.server.quorum or 1) > len(roster.entries):
        raise SettingsError(
            f"server.quorum: {config.server.quorum} is more than the {len(roster.entries)} on the roster"
        )
    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(out, resume)))
        registry = ClientRegistry.read(folder.path) if resume else ClientRegistry()
        if registry.description is not None:
            config = config.model_copy(update={"data": config.data.following(registry.description)})
        registry.write(folder.path)  # clients know the study by its id from their first call
        connections = Connections(config, registry, roster)
        network = stack.enter_context(closing(GrpcServer(connections, listen, credentials)))
        security = "mutual TLS" if credentials else "plaintext, open to anyone who can reach it"
        log.info("listening on %s (%s), for study %.8s", network.address, security, registry.run)
        stack.enter_context(_reporting_failure(connections, network))

        if site_source(config) is None:
            setup = set_up_partitions(config, connections.admitted)
        else:
            setup = _set_up_sites(connections, network, folder.path)
        experiment, registry.population = setup.experiment, setup.population
        executor = DeployedExecutor(experiment, connections, network, folder.path)
        stack.callback(executor.close)
        facts = {"clients": setup.population, "examples": "at the clients"}
        session = Session(experiment, setup.engine(executor), folder, facts)
        registry.write(folder.path)

        expected = executor.connected or len(connections.waiting) or connections.expected or setup.population
        quorum = experiment.config.server.deployed_quorum(setup.population)
        network.run(connections.open(JobSpec(experiment), quorum))
        result = _run_rounds(session, executor, connections, network, min(expected, executor.population))
        if line := absence_warning(config, folder.path, set(connections.joined), connections.absent):
            log.warning("%s", line)
        return result


@contextmanager
def _reporting_failure(connections: Connections, network: GrpcServer) -> Iterator[None]:
    """Tell clients of an error. After a signal they hear nothing, and wait for the run to resume."""
    try:
        yield
    except Exception as error:
        if connections.accepting and connections.end is None:
            network.run(connections.finish(RunEnd(error), (), connections.config.deployment.grace))
        raise


def _run_rounds(
    session: Session, executor: DeployedExecutor, connections: Connections, network: GrpcServer, expected: int
) -> Result:
    engine, grace = session.engine, connections.config.deployment.grace
    # If the run was over before this start, its clients may not have heard so.
    absent, linger = (list(connections.registry.numbers), LEAST_PATIENCE) if engine.finished else ([], grace)
    if not engine.finished:
        log.info("waiting for %d client(s)", expected)
        enough = 1 if engine.round else min(expected, engine.strategy.cohort_size)
        network.run(connections.gather_clients(expected, enough))
    result = session.run(progress=True)
    model = Payload(contents.task_tensors(Task(engine.round, engine.model.published)))
    network.run(connections.finish(RunEnd(None, model, executor.accepted_rounds), absent, linger))
    return result


def _set_up_sites(connections: Connections, network: GrpcServer, folder: Path) -> ServerSetup:
    """Agree on a description with the sites that come, unless an earlier start has done so."""
    config, registry, source = connections.config, connections.registry, site_source(connections.config)
    assert source is not None
    if registry.description is None:
        log.info("waiting for %s site(s)", connections.expected or "the")
        summaries = dict(sorted(network.run(connections.gather_sites(connections.expected)).items()))
        names = sorted(connections.roster.entries if connections.roster else summaries)
        registry.description = source.declared() or source.agree(summaries)
        registry.numbers = {name: number for number, name in enumerate(names)}
        registry.population = max(len(names), config.deployment.clients or 0)
        if connections.roster is None:
            registry.population = max(registry.population, config.server.clients_per_round or 0)
    elif source.declared() is None and len(read_rows(folder / METRICS)) < config.rounds:
        # A resumed run that held out its rows by position needs the same rows, and this checks them.
        source.agree(dict(sorted(network.run(connections.gather_sites(len(registry.numbers))).items())))
    return set_up_sites(config, registry.description, registry.population, connections.admitted)
