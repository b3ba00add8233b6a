"""Which of a federation's nodes is which client."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedopt.config.schema import Config
from fedopt.core.errors import RunError
from fedopt.flower.records import content, field
from fedopt.transport.addresses import listed
from fedopt.transport.contents import read_object
from fedopt.transport.server_setup import (
    Introduction,
    public_failure,
    site_source,
    wants_counts,
    wants_summaries,
)
from fedopt.transport.settings import shared_settings

log = logging.getLogger("flwr")

POLL_SECONDS = 0.2
NOTICE_SECONDS = 30
PATIENCE, GATHER = 600, 120  # the defaults of the `deployment` settings, in seconds


class NodeRegistry:
    """Greets each node as it appears. A restarted SuperNode is a new node with the old name."""

    def __init__(self, grid: Grid, config: Config) -> None:
        self._grid, self._config = grid, config
        self.settings = shared_settings(config)
        self.names: list[str] | None = None  # by client number; once set, no other name is admitted
        self.introductions: dict[int, Introduction] = {}  # by node
        self._greetings: dict[str, int] = {}  # unanswered: the node, by message
        self._greeted: set[int] = set()
        self._claims: dict[int, str] = {}  # in the order in which they came
        self._refused: dict[int, str] = {}
        self._uninvited: set[int] = set()  # among the refused

    def wait(self, needed: int, expected: int, first: bool) -> dict[str, int]:
        """The node of each name that is online, once there are `needed`. The `first` wait is for all."""
        deployment = self._config.deployment
        patience, gather = deployment.patience or PATIENCE, deployment.gather
        gather = 0 if not first else GATHER if gather is None else gather
        started, enough_since = time.monotonic(), None
        # Every node that is already there is heard first, so that timing does not choose among them.
        while len(online := self._refresh()) < expected or (first and self._greetings):
            now = time.monotonic()
            heard = len(online) + len(self._refused) - len(self._uninvited)
            all_heard = first and not self._greetings and heard >= expected
            if len(online) >= needed:
                enough_since = enough_since or now
                if all_heard or now - enough_since >= gather:
                    break
            elif all_heard or now - started >= patience:
                reasons = "".join(f"; node {node}: {why}" for node, why in list(self._refused.items())[:5])
                missing = f"; missing: {listed(absent)}" if (absent := self.absent(online)) else ""
                raise RunError(
                    f"only {len(online)} of the {needed} nodes needed have joined{missing}{reasons}"
                )
            time.sleep(POLL_SECONDS)
        return online

    def absent(self, present: Collection[str]) -> list[str]:
        return [name for name in self.names or () if name not in present]

    def report_failure(self, error: BaseException) -> None:
        """Have the nodes log that the run has failed."""
        online = set(self._grid.get_node_ids())
        notices = [
            Message(content(notice=public_failure(name, error)), node, MessageType.QUERY)
            for node, name in self._claims.items()
            if node in online
        ]
        if notices:
            self._grid.send_and_receive(notices, timeout=NOTICE_SECONDS)

    def _refresh(self) -> dict[str, int]:
        nodes = set(self._grid.get_node_ids())
        for node in self._refused.keys() - nodes:  # it gets another chance if it comes back
            del self._refused[node]
            self._greeted.remove(node)
            self._uninvited.discard(node)
        for node in sorted(nodes - self._greeted):
            greeting = content(
                settings=self.settings,
                summary=wants_summaries(self._config),
                count=wants_counts(self._config),
            )
            sent = self._grid.push_messages([Message(greeting, node, MessageType.QUERY)])
            self._greetings.update(dict.fromkeys(filter(None, sent), node))
            self._greeted.add(node)
        for reply in self._grid.pull_messages(list(self._greetings)) if self._greetings else ():
            node = self._greetings.pop(reply.metadata.reply_to_message_id)
            try:
                self._claims[node] = self._admit(node, reply)
                log.info("node %d joined as client %s", node, self._claims[node])
            except ValueError as error:
                self._refused[node] = str(error)
                log.warning("node %d cannot take part: %s", node, error)
        # Of two nodes with one name, the first holds it for as long as it is online.
        return {name: node for node, name in reversed(self._claims.items()) if node in nodes}

    def _admit(self, node: int, reply: Message) -> str:
        name, source = field(reply, "name", str), site_source(self._config)
        if not (name.isprintable() and 0 < len(name) <= 200) or (self.names and name not in self.names):
            raise ValueError(f"the run has no client {name!r:.80}")
        if name not in (self._config.deployment.sites or [name]):
            self._uninvited.add(node)
            raise ValueError(f"this study does not invite {name!r:.80} (deployment.sites)")
        if source is not None and self.names is None:
            summary = read_object(field(reply, "summary", str))
            if wants_summaries(self._config):
                source.check_summary(name, summary)
            self.introductions[node] = Introduction(summary, max(field(reply, "examples", int), 0))
        return name
