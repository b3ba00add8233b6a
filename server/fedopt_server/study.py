"""What every study has, whether it trains or not: a port, an audit log, a status and an end."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fedopt.core.errors import describe
from fedopt.transport import logs
from fedopt.transport.credentials import Credentials
from fedopt_server.clients import RunEnd, StudyStopped
from fedopt_server.connections import LEAST_PATIENCE, Connections
from fedopt_server.monitor import Monitor
from fedopt_server.network import GrpcServer

log = logging.getLogger(__name__)


class OpenStudy(NamedTuple):
    connections: Connections
    network: GrpcServer
    monitor: Monitor


@contextmanager
def open_study(
    connections: Connections,
    listen: str,
    credentials: Credentials | None,
    folder: Path | None,
    prometheus: str | None = None,
) -> Iterator[OpenStudy]:
    """Clients are told of an error in the block. After a signal they hear nothing, and wait for a resume."""
    if credentials is not None:
        credentials.require_purpose("server")
    config, audit, study = connections.config, connections.audit, connections.registry.run
    logs.context.study, logs.context.timed = study, True
    audit.begin(study, connections.kind, connections.settings)
    audit.timed = not config.hides_clients
    with ExitStack() as stack:
        network = stack.enter_context(closing(GrpcServer(connections, listen, credentials)))
        monitor = stack.enter_context(closing(Monitor(connections, network, folder, credentials)))
        security = "mutual TLS" if credentials else "plaintext, open to anyone who can reach it"
        log.info("listening on %s (%s), for study %.8s", network.address, security, study)
        details: dict[str, str] = {}
        try:
            if prometheus is not None:
                from fedopt_server.prometheus import endpoint

                address = stack.enter_context(endpoint(prometheus, lambda: monitor.status))
                log.info("Prometheus can read http://%s/metrics", address)
            audit.record("started", settings=json.loads(connections.settings))
            yield OpenStudy(connections, network, monitor)
            monitor.stage = "finished"
        except Exception as error:
            stopped = isinstance(error, StudyStopped)
            details = {} if stopped or config.hides_clients else {"reason": describe(error)}
            if connections.end is None and (connections.accepting or stopped):
                # The clients of a study that was stopped while its server was away are still to call.
                absent = set(connections.registry.numbers) - connections.attendance.called if stopped else ()
                linger = LEAST_PATIENCE if absent else config.deployment.grace
                network.run(connections.finish(RunEnd(error), absent, linger))
            monitor.stage = "stopped" if stopped else "failed"
            raise
        except BaseException:
            monitor.stage = "interrupted"
            raise
        finally:
            audit.record("ended", outcome=monitor.stage, **details)
