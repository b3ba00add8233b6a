"""A study that does not train: one request, and one answer from each site."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from fedopt.config.schema import Config
from fedopt.core.files import claim
from fedopt.transport.credentials import Credentials
from fedopt.transport.queries import Query, QueryAnswer
from fedopt_server.clients import RunEnd
from fedopt_server.connections import Connections
from fedopt_server.gathering import gather_answers
from fedopt_server.registry import ClientRegistry
from fedopt_server.roster import Roster
from fedopt_server.status import STOP
from fedopt_server.study import open_study


def ask_sites(
    config: Config, query: Query, listen: str, credentials: Credentials | None, out: Path | None
) -> dict[str, QueryAnswer | str]:
    """Each site's answer by name, or why it gave none. Raises RunError if no site answers.

    Args:
        config: the settings by which sites read their data. `deployment` says whom to wait for.
        query: what they are asked.
        listen: HOST:PORT.
        credentials: the server's. Without them it speaks plaintext, and admits anyone.
        out: the folder of the audit log and the status.
    """
    roster = None if credentials is None else Roster(credentials.folder)
    connections = Connections(config, ClientRegistry(), roster, out, query)
    with ExitStack() as stack:
        if out is not None:
            stack.callback(claim(out, "a study").release)
            (out / STOP).unlink(missing_ok=True)  # an earlier study's
        network = stack.enter_context(open_study(connections, listen, credentials, out)).network
        replies = network.run(gather_answers(connections))
        network.run(connections.finish(RunEnd(), (), config.deployment.grace))
    return replies
